"""Recomputing blocks in the backward pass. Modules are not wrapped, so parameter names stay."""

from collections import Counter
from collections.abc import Callable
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


def apply_activation_checkpointing(blocks: list[nn.Module], mode: str, option: str = "2") -> None:
    """`mode` is "none", "full" or "selective". For the last, `option` is "op" or every how many blocks."""
    if mode not in ("none", "full", "selective"):
        raise UserError(f"activation_checkpoint.mode must be none, full or selective, not {mode!r}.")
    if mode == "none":
        return
    every, per_op = 1, mode == "selective" and option == "op"
    if mode == "selective" and not per_op:
        if not option.isdecimal():
            raise UserError(
                f"activation_checkpoint.selective_ac_option must be 'op' or a number, not {option!r}."
            )
        every = max(int(option), 1)
    for block in blocks[every - 1 :: every]:
        block.forward = _checkpointed(block.forward, per_op)


def _checkpointed(forward: Callable[..., Any], per_op: bool) -> Callable[..., Any]:
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        # The generators' state is kept, so that dropout draws the same again.
        options: dict[str, Any] = {"context_fn": _per_op_contexts} if per_op else {}
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    return checkpointed


def _per_op_contexts() -> Any:
    """Keeps the results of attention, communication and every other matrix product, and recomputes the rest."""
    kept = compat.costly_operators() | {torch.ops.torchtitan_packing.varlen_cpu.default}
    products: Counter[bool] = Counter()

    def policy(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keep = op in kept
        if op == torch.ops.aten.mm.default:
            products[ctx.is_recompute] += 1
            keep = products[ctx.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
