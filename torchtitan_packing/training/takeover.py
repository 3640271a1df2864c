"""Takes a run's folders in a bucket over from any job that still has them. Only a job about to train does."""

from pathlib import Path

from torchtitan_packing.storage import claim, is_url
from torchtitan_packing.training.checkpoint.folder import checkpoints
from torchtitan_packing.training.distributed.ranks import Ranks, SharedError
from torchtitan_packing.training.plan import Plan

_GROWING_FILES = ("train.log", "starts.jsonl", "metrics.jsonl", "metrics.superseded.jsonl")


class PlanOutdated(SharedError):
    """The job that had the folder has saved since this one chose its checkpoint, so this one must start anew."""

    def __init__(self, folder: Path) -> None:
        super().__init__(f"Another job has saved a checkpoint in {folder} in the meantime.")


def take_over(plan: Plan, planned_from: tuple[int, ...], ranks: Ranks) -> None:
    """`planned_from` are the steps that were saved when planning began."""
    folders = [plan.dump.folder]
    if plan.checkpoint.enable and not plan.checkpoint.load_only and not plan.is_finished:
        folders.append(plan.checkpoint_folder.resolve())
    remote = list(filter(is_url, folders))
    if not remote:
        return

    def saved_steps() -> tuple[int, ...]:
        return ranks.from_first(lambda: tuple(checkpoints(plan.checkpoint_folder)))

    steps = saved_steps()
    if steps != planned_from and _may_be_refused(plan, planned_from, steps):
        raise PlanOutdated(plan.checkpoint_folder)
    ranks.from_first(lambda: list(map(claim, remote)))
    if saved_steps() != planned_from:
        raise PlanOutdated(plan.checkpoint_folder)
    ranks.from_first(lambda: plan.dump.download(*_GROWING_FILES))


def _may_be_refused(plan: Plan, planned_from: tuple[int, ...], steps: tuple[int, ...]) -> bool:
    """Whether the newest of `steps` may not suit this job, which must then plan again before it claims anything.

    A first checkpoint may hold another model. A later one may have passed a step that this job treats otherwise.
    """
    newest = max(steps, default=0)
    if not planned_from or newest >= plan.steps:
        return True
    turning_points = [*plan.step.skip_data_steps, *(stage.start_step for stage in plan.stages)]
    return any(max(planned_from) < step <= newest for step in turning_points)
