"""Activation checkpointing and compiling, which are applied to a model's blocks from outside."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.spec import ModelSpec

logger = logging.getLogger(__name__)


def wrap_blocks(
    spec: ModelSpec, model: nn.Module, ac_mode: str, ac_option: str, compile_backend: str | None
) -> None:
    blocks = spec.blocks(model)
    if compile_backend is None:
        apply_activation_checkpointing(blocks, ac_mode, ac_option)
    elif spec.compiles_whole(model):
        apply_activation_checkpointing(blocks, ac_mode, ac_option)
        compile_blocks(blocks, compile_backend)
    else:  # One graph break inside a checkpoint would leave all of its block uncompiled.
        compile_blocks(blocks, compile_backend, fullgraph=False)
        apply_activation_checkpointing(blocks, ac_mode, ac_option)


def apply_activation_checkpointing(blocks: list[nn.Module], mode: str, option: str = "2") -> None:
    """`mode` is "none", "full" or "selective". For the last, `option` is "op" or every how many blocks."""
    if mode not in ("none", "full", "selective"):
        raise UserError(f"activation_checkpoint.mode must be none, full or selective, not {mode!r}.")
    if mode == "none":
        return
    every = 1
    per_op = mode == "selective" and option == "op"
    if mode == "selective" and not per_op:
        if not option.isdecimal():
            raise UserError(
                f"activation_checkpoint.selective_ac_option must be 'op' or a number, not {option!r}."
            )
        every = max(int(option), 1)
    for block in blocks[every - 1 :: every]:
        block.forward = _checkpointed(block.forward, per_op)


def _checkpointed(forward: Callable[..., Any], per_op: bool) -> Callable[..., Any]:
    @wraps(forward, assigned=(), updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        # The generators' state is kept, so that dropout draws the same again.
        options: dict[str, Any] = {"context_fn": _per_op_contexts} if per_op else {}
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    return checkpointed


def _per_op_contexts() -> Any:
    """Keeps the results of attention, communication and every other matrix product, and recomputes the rest."""
    ours = torch.ops.torchtitan_packing
    kept = compat.costly_operators() | {ours.varlen_cpu.default, ours.varlen_gathered.default}
    products: Counter[bool] = Counter()

    def policy(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keep = op in kept
        # A product of two weights, as in LoRA, is cheap, and peft may change its result in place.
        if op == torch.ops.aten.mm.default and not isinstance(args[0], nn.Parameter):
            products[ctx.is_recompute] += 1
            keep = products[ctx.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def check_compile_backend(backend: str) -> None:
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise UserError(f"compile.backend = {backend!r} is not a backend of torch.compile. Try 'inductor'.")


def compile_blocks(blocks: list[nn.Module], backend: str, fullgraph: bool = True) -> None:
    """Compiles each block, or the parts of one that is marked as eager. Shapes are static, bar the segments."""
    check_compile_backend(backend)
    parts = [
        part for block in blocks for part in (block.children() if compat.is_eager(block.forward) else [block])
    ]
    traceable = [part for part in parts if not compat.is_eager(part.forward)]
    if not traceable:
        logger.info("The model's blocks stay uncompiled, as their shapes change from batch to batch.")
    for part in traceable:
        part.forward = compat.compile_for_each_shape(part.forward, backend=backend, fullgraph=fullgraph)
