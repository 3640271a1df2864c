"""Runs the largest micro-batch before step 1, so that memory runs out then, and not at a late stage."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.distributed.ranks import Ranks
from torchtitan_packing.training.forward import LossFunction
from torchtitan_packing.training.memory import explaining_memory
from torchtitan_packing.training.plan import Plan, StagePlan

logger = logging.getLogger(__name__)

_BRANCHES = 8


def rehearse(plan: Plan, spec: ModelSpec, model: nn.Module, loss_of: LossFunction, ranks: Ranks) -> None:
    """Leaves the weights, the buffers and the gradients as they were. Each step seeds its own dropout."""
    stages = [] if plan.is_finished else [stage for stage in plan.stages if stage.steps]
    with_trees = [stage for stage in stages if stage.data.packing.share_prefixes == "tree"]
    trials = [(stage, False) for stage in _largest(stages)] + [
        (stage, True) for stage in _largest(with_trees)
    ]
    for stage, branches in trials:
        # On a CPU, the first step shows soon enough whether its own stage fits.
        if ranks.device.type == "cpu" and stage is plan.stages[0]:
            continue
        with _keeping_buffers(model), explaining_memory(plan, stage, spec.attn_type):
            _run(stage, branches, spec, model, loss_of)
        model.zero_grad()
        kind = " with branches" if branches else ""
        logger.info("A micro-batch of %d x %d tokens%s fits.", stage.batch.rows, stage.data.seq_len, kind)


@contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Undoes changes in place, and puts back the saved buffers that the model replaces.

    One that is replaced and not saved is a cache, such as dynamic RoPE's, which the model keeps track of.
    """
    buffers = {name: (buffer, buffer.clone()) for name, buffer in model.named_buffers(remove_duplicate=False)}
    yield
    saved = model.state_dict().keys()
    for name, (buffer, value) in buffers.items():
        buffer.detach().copy_(value)
        if name in saved:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)


def _largest(stages: list[StagePlan]) -> list[StagePlan]:
    """The stage with the most tokens in a micro-batch, and the one with the longest rows if that is another."""
    if not stages:
        return []

    def size(stage: StagePlan) -> tuple[int, int, bool]:
        return stage.batch.rows * stage.data.seq_len, stage.data.seq_len, stage.batch.micro_batches > 1

    fullest = max(stages, key=size)
    longest = max(stages, key=lambda stage: (stage.data.seq_len, size(stage)))
    return [fullest] if longest is fullest else [fullest, longest]


def _run(stage: StagePlan, branches: bool, spec: ModelSpec, model: nn.Module, loss_of: LossFunction) -> None:
    """Each row is one document, or one tree, whose tokens are all targets."""
    if stage.batch.micro_batches > 1:  # The gradients of an earlier micro-batch are then in memory too.
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    shape = stage.batch.rows, stage.data.seq_len
    tokens_BT = torch.randint(spec.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    batch = {"input": tokens_BT, "seq_lens": torch.full((shape[0], 1), shape[1])}
    if branches:
        batch |= _trees(*shape)
    loss_of(batch, tokens_BT).total.backward()


def _trees(rows: int, seq_len: int) -> dict[str, Tensor]:
    """Half of each row is a trunk that all its branches share, so attention gathers many keys."""
    branches = min(_BRANCHES, seq_len // 2)
    length = seq_len // 2 // max(branches, 1)
    trunk = seq_len - branches * length
    return {
        "seq_lens": torch.tensor([[trunk] + [length] * branches] * rows),
        "shared_lens": torch.tensor([[0] + [trunk] * branches] * rows),
        "loss_weights": torch.ones(rows, seq_len),
    }
