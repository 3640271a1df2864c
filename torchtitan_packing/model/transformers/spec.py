"""Any causal language model of transformers, as the trainer sees it."""

import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model import hf_files, unheeded
from torchtitan_packing.model.attention.backends import for_changed_scores
from torchtitan_packing.model.hf_files import CONFIG
from torchtitan_packing.model.spec import AddedTokens, ModelSettings, RowSplit
from torchtitan_packing.model.transformers import anatomy, compiling, export, lora, parts
from torchtitan_packing.model.transformers.adapters import check_adapter
from torchtitan_packing.model.transformers.config import (
    on_meta,
    overridden,
    parse,
    read_files,
)
from torchtitan_packing.model.transformers.described import Described, declared_dtypes
from torchtitan_packing.model.transformers.isolate import isolate
from torchtitan_packing.model.transformers.module import PackedLM, measure_head, router_loss_weight
from torchtitan_packing.model.transformers.weights import (
    draw_weights,
    load_weights,
    needless_keys,
    read_weights,
    sources,
)

logger = logging.getLogger(__name__)


class TransformersSpec(Described):
    def __init__(
        self,
        fields: dict[str, Any],
        *,
        processors: dict[str, Any] | None = None,
        pretrained: str | None = None,
        lora: lora.Adapters | None = None,
        frozen_dtypes: dict[str, str] | None = None,
        attn_type: str = "auto",
        one_document_a_row: bool = False,
    ) -> None:
        self.fields = fields
        self.processors = processors or {}
        self.pretrained = pretrained
        self.lora = lora
        self.frozen_dtypes = frozen_dtypes or {}
        self.attn_type = attn_type
        self.one_document_a_row = one_document_a_row
        self.config = parse(fields)
        lm = on_meta(self.config)
        text = self.config.get_text_config()
        self.head = measure_head(lm)
        self.vocab_size = min(self.head.width, len(lm.get_input_embeddings().weight))
        self.max_seq_len = max(getattr(text, "max_position_embeddings", None) or 0, 0) or None
        self.context_length = self.max_seq_len
        # A known head size lets the trainer replace SDPA's kernel with one that has no dropout.
        if not any(value and re.match(r"(attn|attention)_\w*drop", key) for key, value in vars(text).items()):
            self.head_size = anatomy.widest_head(anatomy.stack_of(lm))
        self.router_weight = router_loss_weight(lm) or None
        self._changes_scores = anatomy.changes_scores(anatomy.stack_of(lm))

    def attn_type_on(self, device_type: str) -> str:
        return for_changed_scores(self.attn_type, device_type) if self._changes_scores else self.attn_type

    @classmethod
    def from_settings(cls, settings: ModelSettings) -> Self:
        start = settings.continued or _describe_start(settings)
        overrides = dict(settings.overrides)
        adapters = start["lora"] and lora.Adapters(**start["lora"])
        if settings.continued and (adapters or settings.lora):
            if not adapters or not (now := lora.adapters_for(settings.lora, adapters.peft)):
                raise UserError(
                    "Of this run and its checkpoint, only one has LoRA. Give both the same lora.rank, or "
                    "export the checkpoint and start from the export."
                )
            adapters = replace(now, experts=adapters.experts, tokens=adapters.tokens)
        attn_type = overrides.pop("attn_type", "auto")
        if "max_seq_len" in overrides:
            overrides["max_position_embeddings"] = overrides.pop("max_seq_len")
        fields = overridden(start["config"], overrides)
        if start["pretrained"] and not settings.continued:
            built = None if "architectures" in overrides else type(on_meta(parse(fields))).__name__
            unheeded.check_config(fields, built, start["pretrained"])
        spec = cls(
            fields,
            processors=start["processors"],
            pretrained=start["pretrained"],
            lora=adapters,
            frozen_dtypes=start.get("frozen_dtypes"),
            attn_type=attn_type,
            one_document_a_row=settings.one_document_a_row,
        )
        # In a config.json this is off for the sake of inference, so only an override is heeded.
        if overrides.get("output_router_logits") is False or overrides.get("router_aux_loss_coef") == 0:
            spec.router_weight = 0.0
        return spec

    def matched_to(self, path: str, added: AddedTokens) -> Self:
        """Unties an LM head that is stored with values of its own. Under LoRA, finds the untrained tokens."""
        spec = copy(self)
        values = self.stored_tables()
        if len(values) == 2 and parts.is_tied(on_meta(self.config)) and not values[0].equal(values[1]):
            plain, _ = self.base_model()
            if not parts.is_tied(plain):
                raise UserError(f"{path} has an LM head of its own, so tie_word_embeddings must be false.")
            spec.fields = overridden(self.fields, {"tie_word_embeddings": False})
            spec.config = parse(spec.fields)
        if values and self.lora:
            spec.lora = lora.with_token_rows(self.lora, values, added, self.vocab_size)
        spec.frozen_dtypes = spec.read_frozen_dtypes(path)
        return spec

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        adapters = description["lora"] and lora.Adapters(**description["lora"])
        rest = {key: value for key, value in description.items() if key not in ("config", "lora")}
        return cls(description["config"], lora=adapters, **rest)

    def build(self) -> PackedLM:
        lm, _ = self.adapted()
        # Padding cannot reach the document before it, unless its positions change RoPE's frequencies.
        alone = self.one_document_a_row and not any(map(anatomy.follows_longest_position, lm.modules()))
        model = PackedLM(lm, None if alone else isolate(lm, self.attn_type), self.head, self.router_weight)
        compiling.keep_eager(lm, model.isolation)
        return model

    def blocks(self, model: Any) -> list[nn.Module]:
        return parts.blocks(model.lm)

    def shard_groups(self, model: Any) -> list[nn.Module]:
        if model.isolation and model.isolation.whole_model_per_segment:
            cause = "runs once for each document (packing.strategy = 'none' avoids that)"
        elif any(getattr(module, "layerdrop", 0) for module in model.modules()):
            cause = "drops layers at random"
        else:
            return parts.units(model.lm)
        # Ranks that call a block unequally often would wait for each other's weights for ever.
        logger.info("%s %s, so a rank gathers all its weights at once.", type(model.lm).__name__, cause)
        return parts.towers(model.lm)

    def float32_weights(self, model: Any) -> tuple[nn.Module, set[nn.Parameter]]:
        lm = model.lm
        return lm, {w for name, w in lm.named_parameters() if parts.stays_float32(lm, name, torch.bfloat16)}

    def init_weights(self, model: Any, seed: int) -> None:
        draw_weights(model.lm, lambda: self.adapted("cpu")[0], seed)

    def load_pretrained(self, model: Any, path: str) -> None:
        plain, stored = self.base_model()
        placed = {key for source in sources(plain, stored) for key in source.patterns}
        unheeded.check_tensors(
            stored, placed | plain.state_dict().keys(), self.pretrained, needless_keys(plain)
        )
        wanted = on_meta(self.config)
        if more := wanted.state_dict().keys() - plain.state_dict().keys():
            raise UserError(f"model.overrides adds weights that {path} lacks, such as {min(more)!r}.")
        unheeded.log_unused(stored, (key for source in sources(wanted, stored) for key in source.patterns))
        new_tokens = range(len(plain.get_input_embeddings().weight), self.vocab_size)
        load_weights(model.lm, read_weights(plain, stored, path), path, new_tokens)
        load_weights(model.lm, self.adapter(path), path, new_tokens)

    @cached_property
    def _cost(self) -> Any:
        return parts.measure_cost(self.adapted()[0])

    def flops(self, seq_lens: Tensor, shared_lens: Tensor | None = None) -> float:
        return self._cost.of(seq_lens, shared_lens)

    def why_no_trees(self) -> str | None:
        if self.one_document_a_row:
            return "each row holds one document"
        return anatomy.why_no_trees(on_meta(self.config), self.attn_type)

    def merges_exactly(self) -> bool:
        """Its labels only show the routers where the padding is, but its RoPE may follow a document's length."""
        return not any(map(anatomy.follows_longest_position, on_meta(self.config).modules()))

    def longest_exact_merge(self) -> int | None:
        return anatomy.longest_with_fixed_frequencies(on_meta(self.config))

    def thresholds(self) -> list[int] | None:
        return list(anatomy.thresholds(self.config).values())

    def position_encoder(self, model: Any) -> nn.Module | None:
        return model.rope_positions

    def compiles_whole(self, model: Any) -> bool:
        return not compiling.has_graph_breaks(model)

    def split_rows(self, model: Any, split: RowSplit) -> None:
        setting = f"parallelism.context_parallel_degree is {split.ranks}"
        name = type(model.lm).__name__
        stack = anatomy.stack_of(model.lm)
        if more := anatomy.beyond_our_attention(stack):
            raise UserError(f"{setting}, which works only with softmax attention, but {name} has {more}.")
        if not anatomy.attends_in_one_call(self.attn_type, stack):
            raise UserError(
                f"{setting}, and {name} has {self._changes_scores}, which model.attn_type = "
                f"{self.attn_type!r} cannot split over ranks. Use 'auto'."
            )
        heads = self.config.get_text_config().num_attention_heads
        if heads % split.ranks:
            raise UserError(f"{setting}, which must divide the model's {heads} attention heads.")
        model.isolation = model.isolation or isolate(model.lm, self.attn_type)
        model.cut = split.cut
        model.isolation.attend = split.over_whole_rows(model.isolation.attend)

    def miniature(self, attn_type: str) -> Self:
        """The fewest first layers that include every kind of layer."""
        kinds = parts.kinds_of_block(on_meta(self.config))
        count = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
        fields = self.config.get_text_config().to_dict()
        fewer = {key: v[:count] for key, v in fields.items() if isinstance(v, list) and len(v) == len(kinds)}
        options: dict[str, Any] = {
            "lora": self.lora and replace(self.lora, tokens=(), peft=None),
            "attn_type": attn_type,
            "one_document_a_row": self.one_document_a_row,
        }
        if count < len(kinds):
            with suppress(UserError):  # Some configs tie their depth to other fields.
                small = type(self)(overridden(self.fields, fewer | {"num_hidden_layers": count}), **options)
                if parts.kinds_of_block(on_meta(small.config)) == kinds[:count]:
                    return small
        return type(self)(self.fields, **options)

    def export(
        self, weights: Mapping[str, Tensor], folder: Path, context_length: int, dtype: torch.dtype
    ) -> None:
        export.write_merged(self, weights, folder, dtype)

    def export_adapter(self, weights: Mapping[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
        if self.lora is None:
            return super().export_adapter(weights, folder, dtype)
        export.write_adapter(self, weights, folder, dtype)


def _describe_start(settings: ModelSettings) -> dict[str, Any]:
    """Describes the pretrained model, or else a fresh one, with a row for each of the tokenizer's ids."""
    if not settings.pretrained and settings.assets == "builtin":
        raise UserError(
            "This model.name needs a model of transformers: a pretrained one in checkpoint.initial_load_path, "
            "or, for fresh weights, a config.json at model.hf_assets_path."
        )
    base = settings.pretrained and hf_files.base_model(settings.pretrained)
    files = read_files(base or settings.assets)
    fields = files.pop(CONFIG)
    text = parse(fields).get_text_config().to_dict()
    peft = hf_files.adapter_config(settings.pretrained) if settings.pretrained else None
    if peft is not None:
        check_adapter(peft, str(settings.pretrained))
    can_grow = settings.new_tokenizer or peft or not base
    if can_grow and text.get("vocab_size", math.inf) < settings.vocab_size:
        # Gemma 4 has a second table of embeddings.
        tables = [key for key in text if key.startswith("vocab_size") and text[key] == text["vocab_size"]]
        fields = overridden(fields, dict.fromkeys(tables, settings.vocab_size))
    adapters = lora.adapters_for(settings.lora, peft)
    return {
        "config": fields,
        "processors": files,
        "pretrained": base,
        "lora": adapters and asdict(adapters),
        "frozen_dtypes": declared_dtypes(base) if base else {},
    }
