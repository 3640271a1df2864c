"""Any causal language model of transformers, as the trainer sees it."""

import json
import logging
import math
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model import hf_files
from torchtitan_packing.model.attention.backends import for_changed_scores
from torchtitan_packing.model.hf_files import CONFIG, StoredTensors
from torchtitan_packing.model.spec import ModelSettings, ModelSpec, RowSplit
from torchtitan_packing.model.transformers import anatomy, lora, parts
from torchtitan_packing.model.transformers.config import language_model, overridden, parse, read_files
from torchtitan_packing.model.transformers.experts import make_biases_buffers
from torchtitan_packing.model.transformers.isolate import isolate
from torchtitan_packing.model.transformers.module import PackedLM, measure_head, router_loss_weight
from torchtitan_packing.model.transformers.weights import (
    draw_weights,
    load_weights,
    read_weights,
    sources,
    stored_form,
)

logger = logging.getLogger(__name__)


class TransformersSpec(ModelSpec):
    def __init__(
        self,
        fields: dict[str, Any],
        *,
        processors: dict[str, Any] | None = None,
        pretrained: str | None = None,
        lora: lora.Adapters | None = None,
        attn_type: str = "auto",
        one_document_a_row: bool = False,
    ) -> None:
        """`fields` are those of a config.json, and `processors` more JSON files that an export keeps."""
        self.fields = fields
        self.processors = processors or {}
        self.pretrained = pretrained
        self.lora = lora
        self.attn_type = attn_type
        self.one_document_a_row = one_document_a_row
        self.config = parse(fields)
        lm = _on_meta(self.config)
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
        spec = cls(
            overridden(start["config"], overrides),
            processors=start["processors"],
            pretrained=start["pretrained"],
            lora=adapters,
            attn_type=attn_type,
            one_document_a_row=settings.one_document_a_row,
        )
        # In a config.json this is off for the sake of inference, so only an override is heeded.
        if overrides.get("output_router_logits") is False or overrides.get("router_aux_loss_coef") == 0:
            spec.router_weight = 0.0
        return spec

    def matched_to(self, path: str, special_ids: set[int]) -> Self:
        """Unties an LM head that is stored with values of its own. Under LoRA, finds the untrained tokens."""
        spec = copy(self)
        (plain, stored) = self._base()
        found = {source.name: source for source in sources(plain, stored)}
        values = [found[name].read(plain, stored)[name] for name in _tables(plain) if name in found]
        if len(values) == 2 and _is_tied(_on_meta(self.config)) and not values[0].equal(values[1]):
            if not _is_tied(plain):
                raise UserError(f"{path} has an LM head of its own, so tie_word_embeddings must be false.")
            spec.fields = overridden(self.fields, {"tie_word_embeddings": False})
            spec.config = parse(spec.fields)
        peft = (self.lora and self.lora.peft) or {}
        if values and self.lora and not (peft.get("trainable_token_indices") or peft.get("modules_to_save")):
            tokens = lora.untrained_tokens(values[-1], special_ids)
            tokens.update(range(len(values[0]), self.vocab_size))
            spec.lora = replace(self.lora, tokens=tuple(sorted(tokens)))
            if tokens:
                logger.info("LoRA also trains the rows of %d tokens that %s never learnt.", len(tokens), path)
        return spec

    def describe(self) -> dict[str, Any]:
        return {
            "config": self.fields,
            "processors": self.processors,
            "pretrained": self.pretrained,
            "lora": self.lora and self.lora.describe(),
        }

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        adapters = description["lora"] and lora.Adapters(**description["lora"])
        rest = {key: value for key, value in description.items() if key not in ("config", "lora")}
        return cls(description["config"], lora=adapters, **rest)

    def _base(self) -> tuple[Any, StoredTensors]:
        """The base model on the meta device, with no overrides, and its stored tensors."""
        assert self.pretrained
        return _on_meta(parse(read_files(self.pretrained)[CONFIG])), StoredTensors(self.pretrained)

    def _adapted(self, device: str = "meta") -> tuple[Any, Any]:
        """The model as it is trained, and peft's wrapper of it if it has adapters."""
        with torch.device(device):
            lm = language_model(self.config)
            make_biases_buffers(lm)
            parts.freeze_what_text_does_not_train(lm)
            return lm, self.lora and lora.add_adapters(lm, self.lora)

    def build(self) -> PackedLM:
        lm, _ = self._adapted()
        # Padding cannot reach the document before it, unless its positions change RoPE's frequencies.
        alone = self.one_document_a_row and not any(map(anatomy.follows_longest_position, lm.modules()))
        return PackedLM(lm, None if alone else isolate(lm, self.attn_type), self.head, self.router_weight)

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
        draw_weights(model.lm, lambda: self._adapted("cpu")[0], seed)

    def load_pretrained(self, model: Any, path: str) -> None:
        plain, stored = self._base()
        wanted = _on_meta(self.config)
        if more := wanted.state_dict().keys() - plain.state_dict().keys():
            raise UserError(f"model.overrides adds weights that {path} lacks, such as {min(more)!r}.")
        stored.log_unused(key for source in sources(wanted, stored) for key in source.patterns)
        new_tokens = range(len(plain.get_input_embeddings().weight), self.vocab_size)
        load_weights(model.lm, read_weights(plain, stored, path), path, new_tokens)
        if self.lora and self.lora.peft:
            with torch.device("meta"):
                adapted = lora.add_adapters(language_model(self.config), replace(self.lora, tokens=()))
            load_weights(model.lm, lora.read_adapter(adapted, path), path, new_tokens)

    @cached_property
    def _cost(self) -> Any:
        return parts.measure_cost(self._adapted()[0])

    def flops(self, seq_lens: Tensor) -> float:
        return self._cost.of(seq_lens)

    def position_encoder(self, model: Any) -> nn.Module | None:
        return model.rope_positions

    def compiles_whole(self, model: Any) -> bool:
        self._require_plain_attention(model, "compile.components has 'model'")
        # The hooks that record a router's choices break the graph, and so do peft's adapters of experts.
        adapts_experts = any(hasattr(module, "parameter_name") for module in model.modules())
        return not (model.routers.learned or adapts_experts)

    def split_rows(self, model: Any, split: RowSplit) -> None:
        setting = f"parallelism.context_parallel_degree is {split.ranks}"
        self._require_plain_attention(model, setting)
        heads = self.config.get_text_config().num_attention_heads
        if heads % split.ranks:
            raise UserError(f"{setting}, which must divide the model's {heads} attention heads.")
        model.isolation = model.isolation or isolate(model.lm, self.attn_type)
        model.cut = split.cut
        model.isolation.attend = split.over_whole_rows(model.isolation.attend)

    def _require_plain_attention(self, model: Any, setting: str) -> None:
        if more := anatomy.beyond_plain_attention(anatomy.stack_of(model.lm)):
            raise UserError(
                f"{setting}, which works only with plain attention, but {type(model.lm).__name__} has {more}."
            )

    def miniature(self, attn_type: str) -> Self:
        """The fewest first layers that include every kind of layer."""
        kinds = parts.kinds_of_block(_on_meta(self.config))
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
                if parts.kinds_of_block(_on_meta(small.config)) == kinds[:count]:
                    return small
        return type(self)(self.fields, **options)

    def export(
        self, weights: Mapping[str, Tensor], folder: Path, context_length: int, dtype: torch.dtype
    ) -> None:
        lm, _ = self._adapted()
        read = partial(lora.merged_weight, lm, value_of=_reader(lm, weights))
        fields = self.fields
        plain = _on_meta(self.config)
        if self.lora and self.lora.peft and _is_tied(plain) and not torch.equal(*map(read, _tables(plain))):
            fields = overridden(fields, {"tie_word_embeddings": False})  # The adapter changed one of the two.
            plain = _on_meta(parse(fields))
        for name, weight in plain.named_parameters():  # Buffers, such as a balancing bias, keep their dtype.
            weight.data = weight.data.to(torch.float32 if parts.stays_float32(plain, name, dtype) else dtype)
        base = None
        untrained = set()
        if self.pretrained:
            base_plain, base = self._base()
            untrained = set(base) - {key for source in sources(base_plain, base) for key in source.patterns}
        else:
            fields = _completed(fields, plain)
        layout, values = stored_form(plain, base.on_meta if base else {}, read)
        hf_files.write_model(folder, fields, dtype, layout, values, base, untrained)
        for name, content in self.processors.items():
            hf_files.write_json(folder / name, content)

    def export_adapter(self, weights: Mapping[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
        if self.lora is None:
            return super().export_adapter(weights, folder, dtype)
        lm, adapted = self._adapted()
        value_of = _reader(lm, weights)
        adapted.peft_config["default"].base_model_name_or_path = self.pretrained
        trained = {name: value_of(w).to(dtype) for name, w in adapted.named_parameters() if w.requires_grad}
        adapted.save_pretrained(folder, state_dict=trained, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty form of a model card
        shutil.copymode(folder / hf_files.ADAPTER_CONFIG, folder / "adapter_model.safetensors")


def _on_meta(config: Any) -> Any:
    with torch.device("meta"):
        lm = language_model(config)
    make_biases_buffers(lm)
    return lm


def _tables(plain: Any) -> list[str]:
    """The names of the embedding matrix and of the LM head's."""
    names = {module: f"{name}.weight" for name, module in plain.named_modules()}
    return [names[plain.get_input_embeddings()], names[plain.get_output_embeddings()]]


def _is_tied(plain: Any) -> bool:
    return plain.get_input_embeddings().weight is plain.get_output_embeddings().weight


def _reader(lm: Any, weights: Mapping[str, Tensor]) -> Callable[[Tensor], Tensor]:
    """Returns a function from a tensor of the meta model `lm` to its values in a checkpoint's `weights`."""
    names = {tensor: f"lm.{name}" for name, tensor in reversed(lm.state_dict(keep_vars=True).items())}
    if unfit := set(names.values()) ^ set(weights):
        raise UserError(f"The checkpoint's weights do not fit the model: only one of them has {min(unfit)}.")
    return lambda tensor: weights[names[tensor]]


def _completed(fields: dict[str, Any], plain: Any) -> dict[str, Any]:
    """A config.json for an export with no base model: with its defaults, and with no layers that it lacks."""
    complete = json.loads(plain.config.to_json_string()) | fields | {"architectures": [type(plain).__name__]}
    text = plain.config.get_text_config().to_dict()
    multi_token = [key for key in text if re.fullmatch(r"num_(nextn_predict|mtp)_\w+|mtp_num_\w+", key)]
    return overridden(complete, dict.fromkeys(multi_token, 0))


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
    can_grow = settings.new_tokenizer or peft or not base
    if can_grow and text.get("vocab_size", math.inf) < settings.vocab_size:
        # Gemma 4 has a second table of embeddings.
        tables = [key for key in text if key.startswith("vocab_size") and text[key] == text["vocab_size"]]
        fields = overridden(fields, dict.fromkeys(tables, settings.vocab_size))
    adapters = lora.adapters_for(settings.lora, peft)
    return {"config": fields, "processors": files, "pretrained": base, "lora": adapters and asdict(adapters)}
