"""Train on packed documents with right masks, positions and targets, and resume exactly.

Each name is imported at its first use, so that a command's `--help` need not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchtitan_packing.batch import post_dataloading_process as post_dataloading_process
    from torchtitan_packing.data.dataset import HuggingFaceTextDataset as HuggingFaceTextDataset
    from torchtitan_packing.data.dataset import merge_states as merge_states
    from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer as HuggingFaceTokenizer
    from torchtitan_packing.data.packing.packer import pack as pack
    from torchtitan_packing.data.packing.settings import PackingConfig as PackingConfig
    from torchtitan_packing.data.sources.registry import register_dataset as register_dataset
    from torchtitan_packing.data.sources.registry import register_transform as register_transform
    from torchtitan_packing.data.sources.settings import SourceConfig as SourceConfig
    from torchtitan_packing.errors import UserError as UserError
    from torchtitan_packing.model.attention.backends import attend as attend
    from torchtitan_packing.model.decoder.config import DecoderConfig as DecoderConfig
    from torchtitan_packing.model.decoder.model import Decoder as Decoder
    from torchtitan_packing.model.decoder.spec import DecoderSpec as DecoderSpec
    from torchtitan_packing.model.spec import ModelSettings as ModelSettings
    from torchtitan_packing.model.spec import ModelSpec as ModelSpec
    from torchtitan_packing.model.spec import register_model as register_model
    from torchtitan_packing.segments import VarlenMetadata as VarlenMetadata
    from torchtitan_packing.segments import mask_from_seq_lens as mask_from_seq_lens
    from torchtitan_packing.segments import positions_from_attention_mask as positions_from_attention_mask
    from torchtitan_packing.segments import positions_from_seq_lens as positions_from_seq_lens

__version__ = "0.4.0"

_MODULES = {
    "Decoder": "model.decoder.model",
    "DecoderConfig": "model.decoder.config",
    "DecoderSpec": "model.decoder.spec",
    "HuggingFaceTextDataset": "data.dataset",
    "HuggingFaceTokenizer": "data.documents.tokenizer",
    "ModelSettings": "model.spec",
    "ModelSpec": "model.spec",
    "PackingConfig": "data.packing.settings",
    "SourceConfig": "data.sources.settings",
    "UserError": "errors",
    "VarlenMetadata": "segments",
    "attend": "model.attention.backends",
    "mask_from_seq_lens": "segments",
    "merge_states": "data.dataset",
    "pack": "data.packing.packer",
    "positions_from_attention_mask": "segments",
    "positions_from_seq_lens": "segments",
    "post_dataloading_process": "batch",
    "register_dataset": "data.sources.registry",
    "register_model": "model.spec",
    "register_transform": "data.sources.registry",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
