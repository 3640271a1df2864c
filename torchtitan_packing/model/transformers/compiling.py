"""Which parts of a transformers model stay eager when its blocks are compiled.

Graphs have static shapes. So a layer stays eager if its work follows the documents or the routers' choices.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchtitan_packing import compat
from torchtitan_packing.model.transformers import anatomy, parts
from torchtitan_packing.model.transformers.isolate import Isolation
from torchtitan_packing.model.transformers.module import PackedLM


def keep_eager(lm: Any, isolation: Isolation | None) -> None:
    """Hides from the compiler the layers that it cannot trace once for all batches."""
    modules = [module for block in parts.blocks(lm) for module in _untraceable(block, isolation)]
    for module in dict.fromkeys(modules):
        module.forward = torch.compiler.disable(module.forward)
    for module in lm.modules():
        for name in anatomy.weight_clampers(module):  # Compiled, the change would fail the backward pass.
            setattr(module, name, torch.compiler.disable(getattr(module, name)))


def _untraceable(block: nn.Module, isolation: Isolation | None) -> Iterator[nn.Module]:
    if (isolation and isolation.whole_model_per_segment) or anatomy.sizes_by_values(block):
        yield from (block, *block.children())
    if isolation and isolation.keeps_attention:
        # The boundaries pass through the block to its attention and mixers, in arguments whose sizes change.
        takers = {*anatomy.mixers(block), *filter(anatomy.is_attention, block.modules())}
        yield block
        yield from (child for child in block.children() if not takers.isdisjoint(child.modules()))
    yield from anatomy.mixers(block)
    yield from filter(anatomy.sizes_by_values, block.modules())


def has_graph_breaks(model: PackedLM) -> bool:
    stack = anatomy.stack_of(model.lm)
    modules = list(stack.modules())
    if anatomy.beyond_our_attention(stack) or any(compat.is_eager(module.forward) for module in modules):
        return True
    if anatomy.overlays_mask(model.lm) or any(map(anatomy.weight_clampers, modules)):
        return True
    if model.isolation and not anatomy.attends_in_one_call(model.isolation.attn_type, stack):
        return True
    # The hooks that record a router's choices break the graph, and so do peft's adapters of experts.
    return bool(model.routers.learned) or any(hasattr(module, "parameter_name") for module in modules)
