"""LoRA through peft: choosing the targets, going on from an adapter, and merging a layer at a time."""

import copy
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import StoredTensors, refusing
from torchtitan_packing.model.settings import LoRASettings
from torchtitan_packing.model.spec import AddedTokens
from torchtitan_packing.model.transformers import parts
from torchtitan_packing.model.transformers.merged_stacks import merge_again_in_backward
from torchtitan_packing.model.transformers.token_rows import unlearnt_tokens

logger = logging.getLogger(__name__)

_ROUTERS = {"gate", "router"}


@dataclass(frozen=True, kw_only=True)
class Adapters(LoRASettings):
    """The settings of `[lora]`, and what the run's first start derived from the model."""

    experts: bool = False
    """Whether stacked experts can be targets. Checkpoints that lack this key have no adapters on them."""
    tokens: tuple[int, ...] = ()
    """The tokens whose rows in the embeddings and the LM head are trained."""
    peft: dict[str, Any] | None = None
    """The adapter_config.json of the adapter that the run went on from."""

    def describe(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key in asdict(LoRASettings())}


def adapters_for(settings: LoRASettings | None, peft: dict[str, Any] | None) -> Adapters | None:
    """Combines `[lora]` with the adapter_config.json that the run starts from, if any."""
    if peft is None:
        # peft has no dropout for stacked experts.
        return Adapters(**asdict(settings), experts=not settings.dropout) if settings else None
    settings = settings or LoRASettings(rank=peft["r"])
    if settings.rank != peft["r"] or settings.targets:
        raise UserError(
            f"The adapter has rank {peft['r']} and its own targets. Unset lora.rank and lora.targets."
        )
    given = {"lora_alpha": settings.alpha, "lora_dropout": settings.dropout}
    peft = peft | {key: value for key, value in given.items() if value}
    trainable = {"inference_mode": False, "init_lora_weights": True, "base_model_name_or_path": None}
    return Adapters(**asdict(settings), peft=peft | trainable)


def add_adapters(lm: Any, settings: Adapters) -> Any:
    """Puts adapters into `lm`, freezes the rest, and returns peft's wrapper."""
    with refusing("peft cannot add the adapters of [lora]"):
        from peft import LoraConfig, get_peft_model

        config: Any = LoraConfig.from_peft_type(**settings.peft) if settings.peft else _config(lm, settings)
        if settings.tokens:
            names = _tables_without_adapter(lm, config)
            config.trainable_token_indices = dict.fromkeys(names, list(settings.tokens)) or None
        adapted = get_peft_model(lm, config)
    if hasattr(lm.get_output_embeddings(), "lora_A"):
        raise UserError(
            "An adapter on the LM head cannot be trained. Merge it with peft, and start from that."
        )
    for layer in lm.modules():
        if hasattr(layer, "parameter_name"):  # It changes the experts' class at every call.
            layer.forward = torch.compiler.disable(layer.forward)
    merge_again_in_backward(lm)
    return adapted


def _tables_without_adapter(lm: Any, config: Any) -> list[str]:
    """The embeddings and the LM head. peft cannot also train rows of a matrix that has an adapter."""
    from peft.tuners.tuners_utils import check_target_module_exists

    embedding, head = (name.removesuffix(".weight") for name in parts.token_tables(lm))
    if not check_target_module_exists(config, embedding):
        return [embedding, head]
    return [] if parts.is_tied(lm) else [head]


def _config(lm: Any, settings: Adapters) -> Any:
    """Names the targets in full, since a vision tower has layers of the same short names."""
    from peft import LoraConfig
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
    from transformers.pytorch_utils import Conv1D

    def named(names: list[str], endings: Any) -> list[str]:
        return [name for name in names if f".{name}".endswith(tuple(f".{ending}" for ending in endings))]

    inside = {weight for block in parts.blocks(lm) for weight in block.parameters() if weight.requires_grad}
    layers = {n: m for n, m in lm.named_modules() if isinstance(m, nn.Linear | Conv1D) and m.weight in inside}
    # peft would take DeepSeek-V4's block-diagonal layer for a plain one, and give its adapter the wrong shape.
    linear = [name for name, layer in layers.items() if not type(layer).__name__.endswith("GroupedLinear")]
    stacks = [n for n, w in lm.named_parameters() if w in inside and w.ndim == 3 and "expert" in n]
    stacks = stacks if settings.experts else []
    config: Any = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        target_modules=list(settings.targets) or "all-linear",
        fan_in_fan_out=not any(isinstance(layer, nn.Linear) for layer in layers.values()),
    )
    if stacks:  # peft knows the experts' stored names, such as w1, and doubles the rank of fused ones.
        convert_peft_config_for_transformers(config, lm, None)
    if settings.targets:
        if unknown := [ending for ending in config.target_modules if not named(linear + stacks, [ending])]:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear + stacks))
            raise UserError(
                f"lora.targets names {min(unknown)!r}; the layers that can take an adapter are {known}."
            )
        linear = named(linear, settings.targets)
        stacks = named(stacks, [*settings.targets, *(config.target_parameters or ())])
    else:
        linear = [
            name for name in linear if not _ROUTERS & set(name.split(".")) and _is_allowed(lm, config, name)
        ]
    config.target_modules = set(linear)
    config.target_parameters = stacks or None
    return config


def _is_allowed(lm: Any, config: Any, name: str) -> bool:
    """Asks peft, which forbids the layers whose weights Mamba's kernels read directly."""
    from peft import LoraModel

    try:
        LoraModel._check_target_module_compatiblity(None, config, lm, name.rpartition(".")[2])  # type: ignore[arg-type]
    except ValueError:
        return False
    return True


def with_token_rows(
    settings: Adapters, tables: list[Tensor], added: AddedTokens, vocab_size: int
) -> Adapters:
    """Adds the tokens that the base model never learnt. `tables` are its stored embeddings and LM head."""
    peft = settings.peft or {}
    if peft.get("trainable_token_indices") or peft.get("modules_to_save"):
        return settings
    tokens = unlearnt_tokens(tables[0], tables[-1], added)
    tokens.update(range(len(tables[0]), vocab_size))
    if tokens:
        logger.info("LoRA also trains the rows of %d tokens that the base model never learnt.", len(tokens))
    return replace(settings, tokens=tuple(sorted(tokens)))


def trainable_rows(lm: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """For each matrix that has trainable token rows: the parameter that stands in for them, and their ids."""
    return {
        f"{name.removesuffix('.token_adapter')}.weight": (
            layer.trainable_tokens_delta["default"],
            torch.tensor(layer.token_indices["default"]),
        )
        for name, layer in lm.named_modules()
        if name.endswith(".token_adapter")
    }


def read_adapter(adapted: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights of the adapter at `path`, as peft would load them into `adapted`, a meta model."""
    from peft import set_peft_model_state_dict

    stored = dict(StoredTensors(path, ("adapter_model.safetensors", "adapter_model.bin")))
    loaded: dict[str, Tensor] = {}
    adapted.register_load_state_dict_pre_hook(lambda _, weights, *__: loaded.update(weights))
    trained = {name for name, weight in adapted.named_parameters() if weight.requires_grad}
    with refusing(f"The adapter at {path} does not fit its base model"):
        result: Any = set_peft_model_state_dict(adapted, stored, low_cpu_mem_usage=True)
    if unfit := [*result.unexpected_keys, *sorted(trained - loaded.keys())]:
        raise UserError(f"The adapter at {path} does not fit its base model: only one has {unfit[0]}.")
    # Any embeddings that the adapter holds come first, as they reset the trainable token rows.
    for name in sorted(loaded, key=trained.__contains__):
        yield plain_name(name.removeprefix("base_model.model.")), loaded[name]


def merged_weight(lm: Any, name: str, value_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The weight `name` with its adapter merged in. `value_of` gives the values of a tensor of the meta `lm`."""
    path, _, leaf = name.rpartition(".")
    layer = lm.get_submodule(path)
    if not hasattr(layer, "adapter_layer_names"):
        return value_of(getattr(layer, leaf))
    own = layer.state_dict(keep_vars=True).items()
    layer = copy.deepcopy(layer)
    layer.load_state_dict({key: value_of(t).to(torch.float32, copy=True) for key, t in own}, assign=True)
    with refusing(f"peft cannot merge the adapter of {path}, so export with --adapter"):
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return getattr(layer.unload_and_optionally_merge_module(True, False, None), leaf)
        layer.merge()
    return getattr(layer.get_base_layer(), leaf)


def plain_name(name: str) -> str:
    """What a weight is called in the model without adapters."""
    return re.sub(r"\.original_module|(\.token_adapter)?(\.base_layer)+(?=\.\w+$)", "", name)
