"""What a checkpoint takes from the running trainer, on an ordinary step and when an error ends the run."""

import logging
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.rounding import rounded
from torchtitan_packing.model.shards import local_shard
from torchtitan_packing.model.spec import saved_tensors
from torchtitan_packing.training.checkpoint.best import is_best
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.checkpoint.save import saved_once
from torchtitan_packing.training.distributed.ranks import Ranks, SharedError, groups_but, hang_up
from torchtitan_packing.training.job import Parts
from torchtitan_packing.training.optimizer import optimizer_tensors

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """The run after its last whole step. The loader itself is further on, and may be the next stage's."""

    state: RunState
    loader: StepLoader
    """The loader that gave that step its batch."""

    data_state: dict[str, Any]
    """This rank's part of its state after that batch."""


def save(
    parts: Parts,
    progress: Progress,
    is_last: bool = False,
    deletes_old: bool = True,
    best_after: int | None = None,
) -> None:
    """Saves `progress`, unless that has been tried. It uses no process group but the saver's.

    `best_after` is that of `RunState`.
    """
    saver = parts.saver
    state = progress.state
    if saver is None or saver.last_step == state.step:
        return
    saver.wait()
    tensors, _ = saved_tensors(parts.model)
    once = saved_once(parts.model)
    is_model_only = is_last and saver.settings.last_save_model_only
    if is_model_only:
        tensors |= _parameters_in(getattr(torch, saver.settings.export_dtype), parts, state, but=once)
    else:
        tensors |= optimizer_tensors(parts.optimizer, parts.model)
    # A rank that has failed up to here saves again, and the others still wait for it in this first collective.
    _check_sound(parts.model, state.step, saver.ranks)
    data = None
    if not is_model_only:
        data = replace(parts.batch_source, ranks=saver.ranks).whole_state(
            progress.loader, progress.data_state
        )
    saver.save(tensors, replace(state, data=data, best_after=best_after), once, deletes_old)


def is_new_best(parts: Parts, step: int, ranks: Ranks) -> bool:
    """Whether `checkpoint.keep_best` asks for a save of `step`, whose validation has just been reported."""
    saver = parts.saver
    if saver is None or not saver.settings.keep_best:
        return False
    return ranks.from_first(lambda: is_best(saver.metrics_folder, step, saver.steps))


def save_after(error: BaseException, parts: Parts, progress: Progress, is_last: bool) -> None:
    """Saves before `error` ends the run. A failure to do so is only logged, so that `error` is what is raised.

    Ranks that have not seen the error wait for this one in some collective. Hanging up makes that fail, which
    brings them here too.
    """
    saver = parts.saver
    step = progress.state.step
    if saver is None or saver.last_step == step:
        return
    logger.info("The run has failed, and saves step %d before it ends.", step)
    if not isinstance(error, SharedError):
        for group in groups_but([saver.ranks]):
            hang_up(group)
    traceback.clear_frames(error.__traceback__)  # The activations of a pass that ran out of memory.
    parts.optimizer.zero_grad()
    try:
        with suppress(SharedError):  # The save that follows makes up for one that failed in the background.
            saver.wait()
        # The steps before an error may have harmed the weights, so the user may want to go further back.
        save(parts, progress, is_last, deletes_old=False)
        saver.wait()
    except (UserError, OSError, RuntimeError, MemoryError) as failure:
        logger.warning("Step %d was not saved: %s", step, failure)


def _check_sound(model: nn.Module, step: int, ranks: Ranks) -> None:
    """Every save begins with this collective, so a rank that has failed and one that has not save together."""
    # Only trained weights can have been spoilt. A buffer may be an infinite bound, or never have been filled.
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    spoilt = [name for name, weight in trained.items() if not _is_finite(local_shard(weight))]
    steps, names = zip(*ranks.gather((step, min(spoilt, default=None))))
    if min(steps) != max(steps):
        raise SharedError(f"Some ranks have taken step {max(steps)}, and others have not.")
    if name := next(filter(None, names), None):
        raise SharedError(
            f"After step {step}, {name} is not finite, so that step is not saved. Lower optimizer.lr, and resume."
        )


def _is_finite(tensor: torch.Tensor) -> bool:
    """The two extremes show it, and need no memory of the tensor's size."""
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _parameters_in(
    dtype: torch.dtype, parts: Parts, state: RunState, but: set[str]
) -> dict[str, torch.Tensor]:
    """The sharded parameters, rounded as an export rounds them."""
    assert state.computed_in
    computed_in = getattr(torch, state.computed_in)
    _, in_float32 = parts.spec.float32_weights(parts.model)
    result = {}
    for name, weight in parts.model.named_parameters():
        if name in but:
            continue
        result[name] = weight.detach().to(torch.float32 if weight in in_float32 else dtype)
        if result[name].dtype != weight.dtype:
            own_part = rounded(local_shard(weight), result[name].dtype, computed_in)
            local_shard(result[name]).copy_(own_part)
    return result
