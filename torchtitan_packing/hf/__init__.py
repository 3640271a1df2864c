"""Packing for transformers models and their Trainer. Needs the `hf` extra."""

from torchtitan_packing.hf.collators import PackedCausalLMCollator, PackedMLMCollator
from torchtitan_packing.hf.dataset import pack_dataset
from torchtitan_packing.hf.positions import derive_positions_from_mask
from torchtitan_packing.hf.probe import check_isolation
from torchtitan_packing.hf.stream import StreamMixin
from torchtitan_packing.model.transformers.isolate import isolate

__all__ = [
    "PackedCausalLMCollator",
    "PackedMLMCollator",
    "StreamMixin",
    "check_isolation",
    "derive_positions_from_mask",
    "isolate",
    "pack_dataset",
]
