"""Finds the steps that stand far out from the recent ones, and the documents that are to blame."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtitan_packing.config.sections import Checkpoint
from torchtitan_packing.data.loader import Step
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.packing.rows import Row
from torchtitan_packing.data.sources.records import place
from torchtitan_packing.data.store.origins import Origin, traced
from torchtitan_packing.quoting import shown
from torchtitan_packing.training.distributed.mesh import Mesh, join
from torchtitan_packing.training.distributed.ranks import Ranks
from torchtitan_packing.training.plan import Plan

History = tuple[tuple[float, float], ...]
"""The loss and the gradient norm of the recent steps, oldest first."""

_REMEMBERED_STEPS = 64
_FEWEST_STEPS = 10
_LEVEL_STEPS = 5  # A lasting shift is the new level once it holds most of these.
_DEVIATIONS = 12
# However steady a run is, these factors above the typical figure are no spike.
_HARMLESS_LOSS = 1.05
_HARMLESS_NORM = 2.0
# Turns the median deviation of the difference of two normal values into the standard deviation of one.
_TO_STANDARD = 1.4826 / math.sqrt(2)
_NAMED_DOCUMENTS = 5


class Typical(NamedTuple):
    """What the recent steps let one expect of the next."""

    loss: float
    grad_norm: float


def judge(history: History, loss: float, grad_norm: float) -> tuple[Typical | None, History]:
    """Returns what was expected if the step is a spike, or else None, and the history after the step."""
    if loss <= 0 or grad_norm <= 0:  # It had nothing to learn from.
        return None, history
    after = (*history, (loss, grad_norm))[-_REMEMBERED_STEPS:]
    if len(history) < _FEWEST_STEPS:
        return None, after
    losses, norms = zip(*history)
    typical_loss, highest_loss = _expected(losses, _HARMLESS_LOSS)
    typical_norm, highest_norm = _expected(norms, _HARMLESS_NORM)
    is_spike = loss > highest_loss or grad_norm > highest_norm
    return Typical(typical_loss, typical_norm) if is_spike else None, after


def _expected(values: Sequence[float], harmless: float) -> tuple[float, float]:
    """The typical next value, and the highest that is no spike.

    The noise is measured on the changes from step to step, so that neither a trend nor a shift counts as
    noise. Medians keep earlier spikes out of it, and logarithms make it relative.
    """
    logs = [math.log(value) for value in values]
    changes = [later - earlier for earlier, later in pairwise(logs)]
    trend = median(changes)
    noise = _TO_STANDARD * median(abs(change - trend) for change in changes)
    level = median(log + age * trend for age, log in enumerate(reversed(logs[-_LEVEL_STEPS:]), 1))
    return math.exp(level), math.exp(level + max(_DEVIATIONS * noise, math.log(harmless)))


def worst_documents(
    step: Step,
    by_token: Sequence[torch.Tensor],
    typical_loss: float,
    data: OpenData,
    mesh: Mesh,
    ranks: Ranks,
) -> list[dict[str, Any]]:
    """The documents of all ranks that add most to the step's loss, beyond what typical ones would add.

    Every rank calls this, with its part of the step and each micro-batch's `Loss.by_token`.
    """
    rows_T = [row for losses_BT in by_token for row in join(losses_BT, mesh).cpu().numpy()]
    with ranks.together():
        # The other ranks of a context-parallel group hold the same rows.
        own = list(chain.from_iterable(map(_scores, step.rows, rows_T))) if mesh.cp_rank == 0 else []
    of_all_ranks = ranks.gather_on_first(own)
    return ranks.from_first(lambda: _worst(chain.from_iterable(of_all_ranks), typical_loss, data))


class _Score(NamedTuple):
    origin: Origin
    weighted_loss: float
    weight: float
    targets: int


def _scores(row: Row, losses_T: np.ndarray) -> Iterator[_Score]:
    for piece, columns in zip(row, row.piece_columns()):
        if piece.weight:
            origin = Origin(piece.source, piece.file, piece.record, piece.line)
            yield _Score(origin, float(losses_T[columns] @ piece.weights), piece.weight, piece.targets)


def _worst(pieces: Iterable[_Score], typical_loss: float, data: OpenData) -> list[dict[str, Any]]:
    """The pieces of one record count together, whichever rows and ranks they were in."""
    sums: dict[Origin, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for piece in pieces:
        sums[piece.origin] += piece[1:]
    records = [_Score(origin, *own.tolist()) for origin, own in sums.items()]
    records.sort(key=lambda record: (typical_loss * record.weight - record.weighted_loss, record.origin))
    worst = records[:_NAMED_DOCUMENTS]
    origins = traced([record.origin for record in worst], data.sources)
    return [
        {"place": shown(place(*origin[1:])), "loss": weighted_loss / weight, "targets": int(targets)}
        for origin, (_, weighted_loss, weight, targets) in zip(origins, worst)
    ]


def advice(plan: Plan, step: int, saved_step: int) -> str:
    """How to inspect and skip `step`. `saved_step` is the checkpoint to go back to, or 0 for the run's start."""
    folder = plan.job.dump_folder
    inspect = ["torchtitan-packing", "inspect", "--job.dump_folder", folder, "--step", str(step)]
    skipped = sorted({*plan.step.skip_data_steps, step})
    skip = ["--training.skip_data_steps", ",".join(map(str, skipped))]
    if saved_step:
        skip += ["--checkpoint.load_step", str(saved_step)]
    else:
        skip += ["--debug.seed", str(plan.state.seed)]
        if (
            plan.checkpoint.enable and not plan.checkpoint.load_only
        ):  # Its later checkpoints would be resumed.
            skip += ["--job.dump_folder", f"{folder.rstrip('/')}-skip-{step}"]
            if plan.checkpoint.folder != Checkpoint.folder:
                skip += ["--checkpoint.folder", Checkpoint.folder]
    return f"To inspect it: {shlex.join(inspect)}\n  To skip it, train again with: {shlex.join(skip)}"
