"""The Decoder as the trainer sees it."""

import inspect
from collections.abc import Mapping
from copy import copy
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from pydantic import TypeAdapter
from torch import Tensor

from torchtitan_packing.batch import why_no_shared_lens
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.config import FLAVORS, AttnType, DecoderConfig, RoPEScalingArgs
from torchtitan_packing.model.decoder.flops import training_flops
from torchtitan_packing.model.decoder.hf_config import BeyondDecoder
from torchtitan_packing.model.decoder.hf_weights import (
    export_hf_weights,
    load_hf_weights,
    starting_config,
    tied_as_stored,
)
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.model.hf_files import CONFIG, base_model, model_folder, read_json
from torchtitan_packing.model.spec import AddedTokens, ModelSettings, ModelSpec, RowSplit


class DecoderSpec(ModelSpec):
    """To train a subclass of the Decoder, subclass this too, and return yours from `build`."""

    def __init__(self, config: DecoderConfig, context_length: int | None = None) -> None:
        self.config = config
        self.context_length = context_length
        self.vocab_size = config.vocab_size
        self.max_seq_len = config.max_seq_len
        self.attn_type = config.attn_type
        self.head_size = config.head_size

    @classmethod
    def from_settings(cls, settings: ModelSettings) -> Self:
        """The architecture of the checkpoint, the pretrained model or the flavor, with the overrides on top."""
        if settings.continued:
            base = TypeAdapter(DecoderConfig).validate_python(settings.continued | {"attn_type": "auto"})
        elif settings.pretrained:
            own = {field.name for field in fields(DecoderConfig)}
            if other := [key for key in settings.overrides if key.partition(".")[0] not in own]:
                raise BeyondDecoder(f"model.overrides has {other[0]}, which the Decoder lacks.")
            base = starting_config(settings.pretrained)
            if read_json(model_folder(settings.pretrained) / CONFIG).get("attention_dropout"):
                raise BeyondDecoder(f"{settings.pretrained} has attention_dropout, which the Decoder lacks.")
        elif settings.flavor in FLAVORS:
            base = FLAVORS[settings.flavor]
        else:
            raise UserError(f"model.flavor is {settings.flavor!r}; choose one of {', '.join(FLAVORS)}.")
        if not settings.continued and (settings.new_tokenizer or not settings.pretrained):
            base = replace(base, vocab_size=max(base.vocab_size, settings.vocab_size))
        try:
            config = _overridden(base, settings.overrides)
        except TypeError as error:
            raise UserError(f"model.overrides does not fit the Decoder: {error}.") from None
        # A flavor's max_seq_len is only an upper limit.
        declared = settings.pretrained or "max_seq_len" in settings.overrides
        spec = cls(config, config.max_seq_len if declared else None)
        if settings.continued:
            spec.pretrained = settings.continued.get("pretrained")
        elif settings.pretrained:
            spec.pretrained = base_model(settings.pretrained)
        return spec

    def matched_to(self, path: str, added: AddedTokens) -> Self:
        spec = copy(self)
        spec.config = tied_as_stored(self.config, path)
        return spec

    def describe(self) -> dict[str, Any]:
        return asdict(self.config) | ({"pretrained": self.pretrained} if self.pretrained else {})

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        spec = cls(TypeAdapter(DecoderConfig).validate_python(description))
        spec.pretrained = description.get("pretrained")
        return spec

    def build(self) -> Decoder:
        return Decoder(self.config)

    def blocks(self, model: Any) -> list[Any]:
        return list(model.layers.values())

    def shard_groups(self, model: Any) -> list[Any]:
        return self.blocks(model) + ([] if self.config.enable_weight_tying else [model.tok_embeddings])

    def init_weights(self, model: Any, seed: int) -> None:
        model.init_weights(seed=seed)

    def load_pretrained(self, model: Any, path: str) -> None:
        load_hf_weights(model, path)

    def why_no_trees(self) -> str | None:
        if "shared_lens" not in inspect.signature(self.flops).parameters:
            return f"{type(self).__name__}.flops has no parameter shared_lens"
        with torch.device("meta"):  # A subclass may have masks of its own.
            return why_no_shared_lens(self.build())

    def thresholds(self) -> list[int] | None:
        with torch.device("meta"):
            if type(self.build()) is not Decoder:  # A subclass may have masks of its own.
                return None
        return [length for kind in self.config.layer_kinds for length in self.config.reach(kind) if length]

    def flops(self, seq_lens: Tensor, shared_lens: Tensor | None = None) -> float:
        return training_flops(self.config, seq_lens, shared_lens)

    def position_encoder(self, model: Any) -> Any:
        return model.rope

    def split_rows(self, model: Any, split: RowSplit) -> None:
        if (heads := self.config.n_heads) % split.ranks:
            raise UserError(
                f"parallelism.context_parallel_degree = {split.ranks} must divide model.n_heads = {heads}."
            )
        for entry in (model.tok_embeddings, model.rope):
            entry.register_forward_pre_hook(lambda _, args: (split.cut(args[0]),))
        for block in self.blocks(model):
            inner = block.attention.inner_attention
            inner.forward = split.over_whole_rows(inner.forward)

    def miniature(self, attn_type: str) -> Self:
        # Layers of one kind run the same code, so the first of each stands for all.
        kinds = self.config.kind_of_layer
        layers = min(len(kinds), max(2, *(kinds.index(kind) + 1 for kind in kinds)))
        return type(self)(replace(self.config, n_layers=layers, attn_type=cast(AttnType, attn_type)))

    def export(
        self, weights: Mapping[str, Tensor], folder: Path, context_length: int, dtype: torch.dtype
    ) -> None:
        with torch.device("meta"):
            model = Decoder(self.config)
        export_hf_weights(model, weights, folder, context_length, dtype, self.pretrained, self.computed_in)


def _overridden(base: DecoderConfig, overrides: dict[str, Any]) -> DecoderConfig:
    """A key such as `rope_scaling_args.scaling_factor` changes that part, and leaves the others."""
    decoder = replace(base, **{key: value for key, value in overrides.items() if "." not in key})
    parts = {key.partition(".")[2]: value for key, value in overrides.items() if "." in key}
    if not parts:
        return decoder
    scaling = replace(decoder.rope_scaling_args or RoPEScalingArgs(), **parts)
    return replace(decoder, rope_scaling_args=scaling)
