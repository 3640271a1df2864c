"""Keeps the stacks of experts that peft merges with their adapters from outliving their block.

peft computes with `stack + B @ A`, and autograd would hold that copy of every layer's experts until the
backward pass. Here autograd holds a note of which part it needs, and the backward pass merges the stack again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks


def merge_again_in_backward(lm: nn.Module) -> None:
    """Applies to each module of `lm` whose parameters have adapters."""
    adapters: dict[nn.Module, list[Any]] = {}
    layer: Any
    for layer in lm.modules():
        if hasattr(layer, "parameter_name"):
            adapters.setdefault(layer.get_base_layer(), []).append(layer)
    for experts, layers in adapters.items():
        experts.forward = _without_merged_stacks(experts.forward, layers)


@dataclass
class _Stack:
    """One stack in one pass. Its values go with the last node of the graph that needs them."""

    layer: Any

    @cached_property
    @torch.no_grad()
    def values(self) -> Tensor:
        """The same bits as in peft's forward pass. FSDP has gathered the block's weights again by now."""
        layer = self.layer
        (adapter,) = layer.active_adapters
        if layer.num_experts == 1:
            return layer.get_param() + layer.get_delta_weight(adapter)
        left, right, scaling = layer.get_delta_factors(adapter)
        return torch.baddbmm(layer.get_param(), left, right, alpha=scaling)

    def view(self, size: torch.Size, stride: tuple[int, ...], offset: int) -> Tensor:
        return self.values.as_strided(size, stride, offset)


def _without_merged_stacks(forward: Callable[..., Any], layers: list[Any]) -> Callable[..., Any]:
    @wraps(forward)
    def without_merged_stacks(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _is_checkpointed():
            return forward(*args, **kwargs)
        # Within peft's forward pass, the parameter is the merged stack.
        stacks = {layer.get_param().untyped_storage(): _Stack(layer) for layer in layers}

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if stack := stacks.get(tensor.untyped_storage()):
                return partial(stack.view, tensor.size(), tensor.stride(), int(tensor.storage_offset()))
            kept = tensor.detach()
            return lambda: kept

        try:
            with saved_tensors_hooks(pack, lambda unpack: unpack()):
                return forward(*args, **kwargs)
        finally:
            stacks.clear()  # The graph holds `pack`.

    return without_merged_stacks


def _is_checkpointed() -> bool:
    """A checkpoint keeps no stack anyway, and our hooks would displace its own. torch cannot disable those."""
    try:
        with disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
