"""LoRA, through peft."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.spec import LoRASettings
from torchtitan_packing.model.transformers import parts
from torchtitan_packing.model.transformers.config import refusing

_ROUTERS = {"gate", "router"}


def add_adapters(lm: Any, settings: LoRASettings) -> Any:
    """Puts adapters into `lm`, and freezes the rest. Gives peft's wrapper, which merges and saves them."""
    targets = _targets(lm, settings.targets)
    with refusing("peft cannot add the adapters of [lora]"):
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.rank,
            lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
            lora_dropout=settings.dropout,
            target_modules=list(targets),
            fan_in_fan_out=not any(isinstance(layer, nn.Linear) for layer in targets.values()),
        )
        return get_peft_model(lm, config)


def _targets(lm: Any, endings: tuple[str, ...]) -> dict[str, nn.Module]:
    """By their whole names, since a vision tower has layers of the same short ones."""
    from transformers.pytorch_utils import Conv1D

    inside = {module for block in parts.blocks(lm) for module in block.modules()}
    linear = {
        name: layer
        for name, layer in lm.named_modules()
        if layer in inside and isinstance(layer, nn.Linear | Conv1D) and layer.weight.requires_grad
    }
    if not endings:
        return {name: layer for name, layer in linear.items() if not _ROUTERS & set(name.split("."))}
    targets: dict[str, nn.Module] = {}
    for ending in endings:
        found = {name: layer for name, layer in linear.items() if f".{name}".endswith(f".{ending}")}
        if not found:
            names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
            raise UserError(
                f"lora.targets names {ending!r}; the linear layers in this model's blocks are {names}."
            )
        targets |= found
    return targets


def reset(modules: Iterable[nn.Module]) -> None:
    """Gives adapters peft's first weights, with which they change nothing."""
    for module in modules:
        if hasattr(module, "reset_lora_parameters"):
            module.reset_lora_parameters("default", True)  # type: ignore[operator]


def plain_name(name: str) -> str:
    """What a weight is called in the model without adapters."""
    return name.replace(".base_layer.", ".")
