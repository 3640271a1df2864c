"""`derive`: what the keys that a job leaves unset become. docs/training.md has the table.

It is a pure function. A run's first start derives the values, its checkpoints record them, and a resume keeps
them.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.open import DataSettings
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.data.sources.source import short_digest
from torchtitan_packing.training.plan.forecast import DataFacts, LongestChat, forecast, rows_of_one_pass
from torchtitan_packing.training.plan.kept import (
    COUNTED_STAGES,
    GLOBAL_BATCH,
    WEIGHT_PREFIX,
    Kept,
    config_values,
)
from torchtitan_packing.training.plan.stages import StageRequest, from_step, stage_requests
from torchtitan_packing.training.plan.values import BatchShape, StagePlan

FINE_TUNING_LR = 2e-5
LORA_LR = 2e-4
MOST_WARMUP_STEPS = 200
MICRO_BATCH_TOKENS = 16_384
FINE_TUNING_STEPS = 100
FINE_TUNING_BATCH_TOKENS = 8 * MICRO_BATCH_TOKENS  # one full pass on each GPU of a node
_SEQ_LEN_MULTIPLE = 256

# The demo sets these too. They are recorded, because a resume need not name its model again.
_KEYS_OF_THE_DEMO = (
    "model.flavor",
    "lr_scheduler.decay_ratio",
    "activation_checkpoint.mode",
    "validation.dataset",
    "metrics.log_freq",
)


class ModelFacts(NamedTuple):
    max_seq_len: int | None
    has_lora: bool


@dataclass(frozen=True)
class Derived:
    config: JobConfig
    """With a value in every unset key."""

    values: dict[str, Any]
    """What the checkpoints record."""

    kept: Kept
    stages: tuple[StagePlan, ...]
    steps: int
    step_limit: int | None
    steps_follow_data: bool

    # What `measure_data` should find out, because this result has stand-ins for it.
    stages_with_open_length: int
    """How many of the first stages get their row length from their longest conversation."""

    needs_sizes: bool
    """Whether the length or the weights have yet to be derived from the size of every source."""

    batch_needs_sizes: bool
    """Whether the batch has. Any large source gives the same batch, so only small ones need measuring."""


class _Unset:
    """Gives unset keys their values, in the order in which they depend on each other."""

    def __init__(self, config: JobConfig, kept: Kept) -> None:
        self.config = config
        self.values = dict(kept.values)

    def is_open(self, key: str) -> bool:
        return key not in self.config.given and key not in self.values

    def set(self, key: str, value: Any) -> None:
        if self.is_open(key):
            self.record(key, value)

    def record(self, key: str, value: Any) -> None:
        """Replaces a kept value. A value that the user has set still wins in the config."""
        self.values[key] = value
        self.config = self.config.with_unset(config_values({key: value}))


def is_demo(config: JobConfig) -> bool:
    return not (config.job.config_file or config.names_data or config.is_pretrained)


def with_job_defaults(config: JobConfig) -> JobConfig:
    """Decides the keys that depend on neither the checkpoint, the model nor the data."""
    if is_demo(config):
        return config.with_unset(
            {"checkpoint.enable": any(key.startswith("checkpoint.") for key in config.given)}
        )
    return config.with_unset({"checkpoint.enable": True, "job.description": "Training"})


def derive(config: JobConfig, kept: Kept, model: ModelFacts, facts: DataFacts, dp_size: int) -> Derived:
    """`config` already has the kept values. Where a fact is missing, a key that depends on it gets a stand-in."""
    unset = _Unset(config, kept)
    requests = stage_requests(config)
    is_fine_tune = config.is_pretrained and config.checkpoint.initial_load_model_only
    has_no_length = unset.is_open("training.steps") and config.training.epochs is None
    is_one_pass = has_no_length and _is_weighted_mix(requests[0]) and not _has_demo_length(config, kept)
    if has_no_length and config.is_pretrained and not is_one_pass:
        unset.set("training.epochs", 1)
    if is_fine_tune:
        unset.set("optimizer.lr", LORA_LR if model.has_lora else FINE_TUNING_LR)
    unset.set("optimizer.lr", config.optimizer.lr)
    has_open_length = unset.is_open("training.seq_len")
    _choose_row_length(unset, model, facts)

    upcoming = from_step(requests, kept.step + 1)
    data = [request.data_settings(unset.config) for request in upcoming]
    lacks_weights = _choose_weights(unset, kept, upcoming, data, facts)
    data = [replace(own, mix=_weighted(unset, request)) for request, own in zip(upcoming, data)]

    batch_follows_data = is_fine_tune and GLOBAL_BATCH not in config.given and not kept.global_batch_size
    if batch_follows_data:
        unset_rows = _fine_tuning_batch(upcoming[0], data[0], facts, is_one_pass)
    else:
        lanes = _lanes(data[0], facts)
        one_pass_a_rank = unset.config.training.local_batch_size * dp_size
        unset_rows = kept.global_batch_size or math.ceil(one_pass_a_rank / lanes) * lanes
    stages = _stages(unset.config, upcoming, data, unset_rows, dp_size)
    if not kept.is_of_earlier_release:
        unset.record(GLOBAL_BATCH, stages[0].batch.global_rows)

    follows_data = _steps_follow_data(unset.config, kept)
    must_count = follows_data and not _is_still_counted(requests, kept, facts)
    if is_one_pass and (rows := rows_of_one_pass(data[0], facts)) is not None:
        unset.set("training.steps", max(math.ceil(rows / stages[0].batch.global_rows), 1))
    elif must_count:
        _count_steps(unset, requests, stages, facts, kept.step)
    elif not (is_one_pass or follows_data):
        unset.set("training.steps", config.training.steps)
    steps = unset.config.training.steps
    step_limit = steps if "training.steps" in config.given or not follows_data else None
    if follows_data:
        steps = min(steps, unset.values.get("training.steps", steps))

    _choose_schedule(unset, steps, is_counted=follows_data and step_limit is None)
    if not kept.is_of_earlier_release:
        for key in _KEYS_OF_THE_DEMO:
            unset.set(key, unset.config.value(key))
    stages = [replace(stage, last_step=min(stage.last_step, steps)) for stage in stages[:-1]] + [
        replace(stages[-1], last_step=steps)
    ]
    return Derived(
        config=_with_weights(unset, requests),
        values=unset.values,
        kept=kept,
        stages=tuple(forecast(stages, facts, kept.step)[0]),
        steps=steps,
        step_limit=step_limit,
        steps_follow_data=follows_data,
        stages_with_open_length=sum(not own.seq_len for own in upcoming) if has_open_length else 0,
        needs_sizes=is_one_pass or must_count or lacks_weights,
        batch_needs_sizes=batch_follows_data,
    )


# The rows


def _choose_row_length(unset: _Unset, model: ModelFacts, facts: DataFacts) -> None:
    """Chooses the length and the number of a micro-batch's rows, for the first stage and for validation."""
    default = unset.config.training.seq_len
    seq_len = max((_seq_len_for(chat, default) for chat in facts.longest_chats), default=default)
    unset.set("training.seq_len", min(seq_len, model.max_seq_len or seq_len))

    training = unset.config.training
    unset.set("training.local_batch_size", _fitting_rows(training.local_batch_size, training.seq_len))
    unset.set("validation.seq_len", training.seq_len)
    if unset.is_open("validation.local_batch_size"):  # It is not recorded, so it follows at every start.
        rows = _fitting_rows(unset.config.training.local_batch_size, unset.config.validation.seq_len)
        unset.config = unset.config.with_unset({"validation.local_batch_size": rows})


def _seq_len_for(chat: LongestChat, default: int) -> int:
    if not chat.tokens or (not chat.is_exact and chat.tokens <= default):
        return default
    return math.ceil(chat.tokens / _SEQ_LEN_MULTIPLE) * _SEQ_LEN_MULTIPLE


def _fitting_rows(rows: int, seq_len: int) -> int:
    return min(rows, max(MICRO_BATCH_TOKENS // seq_len, 1))


# The weights


def _is_weighted_mix(request: StageRequest) -> bool:
    return request.has_weights and len(request.mix) > 1


def _has_demo_length(config: JobConfig, kept: Kept) -> bool:
    """Whether `training.steps` has the demo's value, or the fixed default of an earlier release."""
    return kept.is_of_earlier_release or config.training.steps != JobConfig.training.steps


def _weight_key(source: SourceConfig) -> str:
    options = {field.name: getattr(source, field.name) for field in fields(ReadOptions)}
    changed = {key: value for key, value in options.items() if value != getattr(ReadOptions, key)}
    return WEIGHT_PREFIX + short_digest([source.location, changed])


def _choose_weights(
    unset: _Unset, kept: Kept, requests: list[StageRequest], data: list[DataSettings], facts: DataFacts
) -> bool:
    """Weights a mix that runs for epochs by its sources' tokens. Returns whether some size was missing."""
    if kept.is_of_earlier_release or not unset.config.training.epochs:
        return False
    lacks_size = False
    for request, settings in zip(requests, data):
        if request.has_weights or len(request.mix) == 1:
            continue
        for source, size in zip(request.mix, facts.sizes_of(settings)):
            if size:
                unset.set(_weight_key(source), max(round(size.tokens), 1))
            lacks_size |= unset.is_open(_weight_key(source))
    return lacks_size


def _weighted(unset: _Unset, request: StageRequest) -> tuple[SourceConfig, ...]:
    """The stage's mix. If the size of one source is unknown, all keep the same weight."""
    if request.has_weights or len(request.mix) == 1 or not unset.config.training.epochs:
        return request.mix
    weights = [unset.values.get(_weight_key(source), 0) for source in request.mix]
    if not all(weights):
        return request.mix
    return tuple(replace(source, weight=float(weight)) for source, weight in zip(request.mix, weights))


def _with_weights(unset: _Unset, requests: list[StageRequest]) -> JobConfig:
    training = unset.config.training
    stages = tuple(
        replace(stage, mix=stage.mix and _weighted(unset, request))
        for stage, request in zip(training.stages, requests[1:])
    )
    mix = training.mix and _weighted(unset, requests[0])
    return replace(unset.config, training=replace(training, mix=mix, stages=stages))


# The batch


def _fine_tuning_batch(request: StageRequest, data: DataSettings, facts: DataFacts, is_one_pass: bool) -> int:
    """The largest power of two that leaves enough steps. It divides among the usual numbers of ranks."""
    rows: float = FINE_TUNING_BATCH_TOKENS / data.seq_len
    sizes = facts.sizes_of(data)
    if None not in sizes:
        one_pass = rows_of_one_pass(data, facts) if is_one_pass else sum(size.rows for size in sizes if size)
        rows = min(rows, (one_pass or 0) * (data.epochs or 1) / FINE_TUNING_STEPS)
    unit = math.lcm(request.local_batch_size or 1, _lanes(data, facts))
    return unit * 2 ** int(math.log2(max(rows / unit, 1)))


def _lanes(data: DataSettings, facts: DataFacts) -> int:
    """A step takes equally many rows from each lane."""
    return data.packing.lanes if "stream" in facts.orders_of(data) else 1


def batch_shape(global_rows: int, most_rows: int, dp_size: int) -> BatchShape:
    """Shares a step's rows among the ranks, in equal micro-batches of at most `most_rows`."""
    rank_rows = math.ceil(global_rows / dp_size)
    rows = max(rows for rows in range(1, min(most_rows, rank_rows) + 1) if rank_rows % rows == 0)
    return BatchShape(global_rows, rows, rank_rows // rows, dp_size)


def _stages(
    config: JobConfig, requests: list[StageRequest], data: list[DataSettings], unset_rows: int, dp_size: int
) -> list[StagePlan]:
    """The stages without their forecasts. The last one has no steps yet."""
    ends = [request.start_step - 1 for request in requests[1:]] + [0]
    stages = []
    for request, settings, last_step in zip(requests, data, ends):
        most_rows = request.local_batch_size or _fitting_rows(
            config.training.local_batch_size, settings.seq_len
        )
        batch = batch_shape(request.global_batch_size or unset_rows, most_rows, dp_size)
        stages.append(StagePlan(request.start_step, last_step, settings, batch, ()))
    return stages


# The length and the schedule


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
        )
        for own in requests[1:]
    ]
    return short_digest(stages) if stages else None


def _count_steps(
    unset: _Unset, requests: list[StageRequest], stages: list[StagePlan], facts: DataFacts, step: int
) -> None:
    """Records the step in which the epochs end, also if `training.steps` is set and may end the run sooner."""
    _, data_end = forecast(stages, facts, step)
    if data_end is None:
        unset.values.pop("training.steps", None)
        return
    unset.record("training.steps", max(data_end, 1))
    if digest := _stages_digest(requests):
        unset.record(COUNTED_STAGES, digest)
    else:
        unset.values.pop(COUNTED_STAGES, None)


def _choose_schedule(unset: _Unset, steps: int, is_counted: bool) -> None:
    if is_counted:
        unset.set("lr_scheduler.decay_ratio", None)
    schedule = unset.config.lr_scheduler
    if unset.config.training.epochs or not is_demo(unset.config):
        warmup_steps = math.ceil((schedule.total_steps or steps) / 10)
        unset.set("lr_scheduler.warmup_steps", min(warmup_steps, MOST_WARMUP_STEPS))
    unset.set("lr_scheduler.warmup_steps", schedule.warmup_steps)
