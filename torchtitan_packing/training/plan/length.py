"""How long a run is: a fixed number of steps, one pass's worth of a weighted mix, or as long as its epochs last.

A checkpoint records the result under `training.steps`. For a run that follows its epochs, that is the step in
which the data ends, even if the user has set a limit that comes sooner.
"""

import math
from typing import NamedTuple

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.sources.source import short_digest
from torchtitan_packing.training.plan.forecast import DataFacts, forecast, rows_of_one_pass
from torchtitan_packing.training.plan.kept import COUNTED_STAGES, Kept, Unset
from torchtitan_packing.training.plan.stages import StageRequest, from_step
from torchtitan_packing.training.plan.values import StagePlan


class Length(NamedTuple):
    steps: int
    step_limit: int | None
    follows_data: bool = False
    needs_sizes: bool = False


def choose_epochs(unset: Unset, first: StageRequest) -> bool:
    """Returns whether the run is to take as many tokens as one pass over its mix has."""
    config = unset.config
    if not unset.is_open("training.steps") or config.training.epochs is not None:
        return False
    has_steps_of_demo = config.training.steps != JobConfig.training.steps
    is_weighted_mix = first.has_weights and len(first.mix) > 1
    if is_weighted_mix and not (has_steps_of_demo or unset.kept.is_of_earlier_release):
        return True
    if config.is_pretrained:
        unset.set("training.epochs", 1)
    return False


def choose_length(
    unset: Unset, requests: list[StageRequest], stages: list[StagePlan], facts: DataFacts, is_one_pass: bool
) -> Length:
    if is_one_pass:
        rows = rows_of_one_pass(stages[0].data, facts)
        if rows is not None:
            unset.set("training.steps", max(math.ceil(rows / stages[0].batch.global_rows), 1))
        return Length(unset.config.training.steps, unset.config.training.steps, needs_sizes=True)
    if not _steps_follow_data(unset.config, unset.kept):
        unset.set("training.steps", unset.config.training.steps)
        return Length(unset.config.training.steps, unset.config.training.steps)

    must_count = not _is_still_counted(requests, unset.kept, facts)
    if must_count:
        _count_steps(unset, requests, stages, facts)
    steps = unset.config.training.steps
    limit = steps if "training.steps" in unset.config.given else None
    data_end = unset.values.get("training.steps", steps)
    return Length(min(steps, data_end), limit, follows_data=True, needs_sizes=must_count)


def _steps_follow_data(config: JobConfig, kept: Kept) -> bool:
    if not config.training.epochs:
        return False
    if not kept.is_of_earlier_release:
        return True
    # Earlier releases counted the steps only while training.steps was unset.
    is_fixed = "training.steps" in kept.values and not kept.steps_follow_data
    return not is_fixed and "training.steps" not in config.given


def _is_still_counted(requests: list[StageRequest], kept: Kept, facts: DataFacts) -> bool:
    """Whether an earlier start counted the steps for the data, the batch and the stages that the job still has.

    They are then not counted again, because another estimate would change the schedule.
    """
    if not (kept.steps_follow_data and "training.steps" in kept.values and kept.global_batch_size):
        return False
    in_force = from_step(requests, kept.step)[0]
    return (
        in_force.global_batch_size in (None, kept.global_batch_size)
        and facts.saved_data_stage in (None, in_force.data_stage)
        and kept.values.get(COUNTED_STAGES) == _stages_digest(requests)
    )


def _stages_digest(requests: list[StageRequest]) -> str | None:
    """None if no stage is planned."""
    stages = [
        (
            own.start_step,
            own.seq_len,
            own.global_batch_size,
            [(source.name, source.weight) for source in own.mix],
            *filter(None, [own.share_prefixes]),
        )
        for own in requests[1:]
    ]
    return short_digest(stages) if stages else None


def _count_steps(
    unset: Unset, requests: list[StageRequest], stages: list[StagePlan], facts: DataFacts
) -> None:
    """Records the step in which the epochs end, also if `training.steps` is set and may end the run sooner."""
    _, data_end = forecast(stages, facts, unset.kept.step)
    if data_end is None:
        unset.values.pop("training.steps", None)
        return
    unset.record("training.steps", max(data_end, 1))
    if digest := _stages_digest(requests):
        unset.record(COUNTED_STAGES, digest)
    else:
        unset.values.pop(COUNTED_STAGES, None)
