"""`derive`: what the keys that a job leaves unset become. docs/training.md has the table.

It is a pure function. A run's first start derives the values, its checkpoints record them, and a resume keeps
them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.open import DataSettings
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.data.sources.source import short_digest
from torchtitan_packing.training.plan.forecast import DataFacts, LongestChat, forecast, rows_of_one_pass
from torchtitan_packing.training.plan.fractions import tokens_of_a_set
from torchtitan_packing.training.plan.kept import (
    COUNTS_ALL_RANKS,
    FRACTION,
    GLOBAL_BATCH,
    TOKENS_OF_A_SET,
    WEIGHT_PREFIX,
    Kept,
    Unset,
)
from torchtitan_packing.training.plan.length import Length, choose_epochs, choose_length
from torchtitan_packing.training.plan.sharing import best_trial, choose_sharing
from torchtitan_packing.training.plan.stages import StageRequest, from_step, stage_requests
from torchtitan_packing.training.plan.values import BatchShape, StagePlan

FINE_TUNING_LR = 2e-5
LORA_LR = 2e-4
MOST_WARMUP_STEPS = 200
MICRO_BATCH_TOKENS = 16_384
FINE_TUNING_STEPS = 100
FINE_TUNING_BATCH_TOKENS = 8 * MICRO_BATCH_TOKENS  # one full pass on each GPU of a node
SEQ_LEN_MULTIPLE = 256

# A resume that omits one of these keys must not change the objective, delete the best checkpoint, or train on
# the held-out records.
_KEPT_ONCE_GIVEN = ("training.loss_reduction", "checkpoint.keep_best", FRACTION)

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
    why_no_trees: Callable[[], str | None] = lambda: None
    """It may have to build the model, which a run on plain text is spared."""

    merges_exactly: Callable[[], bool] = lambda: True
    longest_exact_merge: Callable[[], int | None] = lambda: None


@dataclass(frozen=True)
class Derived:
    config: JobConfig
    """With a value in every unset key."""

    values: dict[str, Any]
    """What the checkpoints record."""

    kept: Kept
    model: ModelFacts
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


def is_demo(config: JobConfig) -> bool:
    return not (config.job.config_file or config.names_data or config.is_pretrained)


def with_job_defaults(config: JobConfig) -> JobConfig:
    """Decides the keys that depend on neither the checkpoint, the model nor the data."""
    if is_demo(config):
        names_checkpoints = any(key.startswith("checkpoint.") for key in config.given)
        return config.with_unset({"checkpoint.enable": names_checkpoints})
    return config.with_unset({"checkpoint.enable": True, "job.description": "Training"})


def derive(config: JobConfig, kept: Kept, model: ModelFacts, facts: DataFacts, dp_size: int) -> Derived:
    """`config` already has the kept values. Where a fact is missing, a key that depends on it gets a stand-in."""
    unset = Unset(config, kept)
    requests = stage_requests(config)
    upcoming = from_step(requests, kept.step + 1)
    is_fine_tune = config.is_pretrained and config.checkpoint.initial_load_model_only
    if is_fine_tune:
        unset.set("optimizer.lr", LORA_LR if model.has_lora else FINE_TUNING_LR)
    unset.set("optimizer.lr", config.optimizer.lr)
    for key in _KEPT_ONCE_GIVEN:
        if key in config.given:
            unset.record(key, config.value(key))
    if not kept.has_begun:
        unset.record(COUNTS_ALL_RANKS, True)
    if config.validation.fraction:
        sources = {source.unweighted for request in requests for source in request.mix}
        unset.set(TOKENS_OF_A_SET, tokens_of_a_set(len(sources)))
    is_one_pass = choose_epochs(unset, requests[0])

    open_lengths = sum(not own.seq_len for own in upcoming) if unset.is_open("training.seq_len") else 0
    choose_sharing(unset, facts, model.why_no_trees, model.merges_exactly)
    _choose_row_length(unset, model, facts, upcoming)
    lacks_weights = _choose_weights(unset, upcoming, facts)
    data = [replace(own.data_settings(unset.config), mix=_weighted(unset, own)) for own in upcoming]

    batch_follows_data = is_fine_tune and GLOBAL_BATCH not in config.given and not kept.global_batch_size
    if batch_follows_data:
        unset_rows = _fine_tuning_batch(upcoming[0], data[0], facts, is_one_pass)
    else:
        unset_rows = kept.global_batch_size or unset.config.training.local_batch_size * dp_size
    stages = _stages(unset.config, upcoming, data, unset_rows, dp_size)

    length = choose_length(unset, requests, stages, facts, is_one_pass)
    _choose_schedule(unset, length)
    if not kept.is_of_earlier_release:
        unset.record(GLOBAL_BATCH, stages[0].batch.global_rows)
        for key in _KEYS_OF_THE_DEMO:
            unset.set(key, unset.config.value(key))
    stages, _ = forecast(_ending_at(stages, length.steps), facts, kept.step)
    return Derived(
        config=_with_weights(unset, requests),
        values=unset.values,
        kept=kept,
        model=model,
        stages=tuple(stages),
        steps=length.steps,
        step_limit=length.step_limit,
        steps_follow_data=length.follows_data,
        stages_with_open_length=open_lengths,
        needs_sizes=length.needs_sizes or lacks_weights,
        batch_needs_sizes=batch_follows_data,
    )


# The rows


def _choose_row_length(
    unset: Unset, model: ModelFacts, facts: DataFacts, requests: list[StageRequest]
) -> None:
    """Chooses the length and the number of a micro-batch's rows, for the first stage and for validation."""
    default = unset.config.training.seq_len
    seq_len = max((_seq_len_for(chat, default) for chat in facts.longest_chats), default=default)
    sharing = {own.share_prefixes or unset.config.packing.share_prefixes for own in requests}
    if facts.tree_trials and "tree" in sharing:
        seq_len = best_trial(facts.tree_trials).seq_len
    unset.set("training.seq_len", min(seq_len, model.max_seq_len or seq_len))

    training = unset.config.training
    unset.set("training.local_batch_size", _fitting_rows(training.local_batch_size, training.seq_len))
    unset.set("validation.seq_len", training.seq_len)
    rows = _fitting_rows(unset.config.training.local_batch_size, unset.config.validation.seq_len)
    if unset.config.validation.steps != -1 and COUNTS_ALL_RANKS in unset.values:
        unset.set("validation.local_batch_size", rows)  # It then decides which rows are scored.
    elif unset.is_open("validation.local_batch_size"):  # It is not recorded, so it follows at every start.
        unset.config = unset.config.with_unset({"validation.local_batch_size": rows})


def _seq_len_for(chat: LongestChat, default: int) -> int:
    if not chat.tokens or (not chat.is_exact and chat.tokens <= default):
        return default
    return math.ceil(chat.tokens / SEQ_LEN_MULTIPLE) * SEQ_LEN_MULTIPLE


def _fitting_rows(rows: int, seq_len: int) -> int:
    return min(rows, max(MICRO_BATCH_TOKENS // seq_len, 1))


# The weights


def _weight_key(source: SourceConfig) -> str:
    options = {field.name: getattr(source, field.name) for field in fields(ReadOptions)}
    changed = {key: value for key, value in options.items() if value != getattr(ReadOptions, key)}
    return WEIGHT_PREFIX + short_digest([source.location, changed])


def _choose_weights(unset: Unset, requests: list[StageRequest], facts: DataFacts) -> bool:
    """Weights a mix that runs for epochs by its sources' tokens. Returns whether some size was missing."""
    if unset.kept.is_of_earlier_release or not unset.config.training.epochs:
        return False
    lacks_size = False
    for request in requests:
        if not request.is_unweighted_mix:
            continue
        for source, size in zip(request.mix, facts.sizes_of(request.data_settings(unset.config))):
            if size:
                unset.set(_weight_key(source), max(round(size.tokens), 1))
            lacks_size |= unset.is_open(_weight_key(source))
    return lacks_size


def _weighted(unset: Unset, request: StageRequest) -> tuple[SourceConfig, ...]:
    """The stage's mix. If the size of one source is unknown, all keep the same weight."""
    if not request.is_unweighted_mix or not unset.config.training.epochs:
        return request.mix
    weights = [unset.values.get(_weight_key(source), 0) for source in request.mix]
    if not all(weights):
        return request.mix
    return tuple(replace(source, weight=float(weight)) for source, weight in zip(request.mix, weights))


def _with_weights(unset: Unset, requests: list[StageRequest]) -> JobConfig:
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
    unit = request.local_batch_size or 1
    return unit * 2 ** int(math.log2(max(rows / unit, 1)))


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


def _ending_at(stages: list[StagePlan], steps: int) -> list[StagePlan]:
    *earlier, last = stages
    earlier = [replace(stage, last_step=min(stage.last_step, steps)) for stage in earlier]
    return [*earlier, replace(last, last_step=steps)]


# The schedule


def _choose_schedule(unset: Unset, length: Length) -> None:
    if length.step_limit is None:  # Even the demo's model then decays from the end of the warm-up.
        unset.set("lr_scheduler.decay_ratio", None)
    schedule = unset.config.lr_scheduler
    if unset.config.training.epochs or not is_demo(unset.config):
        warmup_steps = math.ceil((schedule.total_steps or length.steps) / 10)
        unset.set("lr_scheduler.warmup_steps", min(warmup_steps, MOST_WARMUP_STEPS))
    unset.set("lr_scheduler.warmup_steps", schedule.warmup_steps)
