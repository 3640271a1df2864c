"""The values that a resumed run keeps, also if an earlier release began it under other defaults."""

from dataclasses import dataclass, field
from typing import Any

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.training.checkpoint.folder import RunState

GLOBAL_BATCH = "training.global_batch_size"
"""Every run records this key, except those that commit 2f16523 or an earlier release began."""

WEIGHT_PREFIX = "training.mix.weight."
"""With a source's digest, the key of a weight that follows from the source's size."""

COUNTED_STAGES = "training.stages.digest"
"""The key of a digest of the planned stages for which the steps were counted."""

COUNTS_ALL_RANKS = "validation.steps.of_all_ranks"
"""Every run records this key, except those that began when `validation.steps` counted on each rank."""

SHARE_PREFIXES = "packing.share_prefixes"

FRACTION = "validation.fraction"

TOKENS_OF_A_SET = "validation.fraction.tokens"
"""The key of the bound on the set of each source, which stays when sources join the run."""

# The earlier releases gave the demo's values to every job without a config file, and recorded only some.
_EARLIER_DEMO = {
    "model.flavor": "tiny",
    "training.seq_len": 256,
    "training.local_batch_size": 4,
    "training.steps": 60,
    "optimizer.lr": 3e-3,
    "lr_scheduler.warmup_steps": 5,
    "lr_scheduler.decay_ratio": 0.3,
    "activation_checkpoint.mode": "none",
    "validation.dataset": "builtin_validation",
    "validation.seq_len": 256,
    "metrics.log_freq": 1,
}
# Checkpoints of formats 1 and 2 record nothing, because these keys then had fixed defaults.
_ONCE_FIXED = (
    "training.epochs",
    "training.steps",
    "training.seq_len",
    "training.local_batch_size",
    "optimizer.lr",
    "lr_scheduler.warmup_steps",
    "lr_scheduler.decay_ratio",
    "validation.seq_len",
    "validation.local_batch_size",
)


@dataclass(frozen=True)
class Kept:
    """What `derive` needs to know of a run's earlier starts. The default is a run that begins now."""

    values: dict[str, Any] = field(default_factory=dict)
    """What unset keys were given, by dotted key."""

    is_of_earlier_release: bool = False
    step: int = 0
    global_batch_size: int | None = None
    steps_follow_data: bool = False

    @property
    def has_begun(self) -> bool:
        return bool(self.values) or self.is_of_earlier_release


def with_kept_values(config: JobConfig, state: RunState) -> tuple[JobConfig, Kept]:
    """Returns the config in which unset keys have the values that the run began with."""
    has_begun = bool(state.derived or state.step or state.schedule_step)
    values = state.derived or {}
    is_of_earlier_release = has_begun and GLOBAL_BATCH not in values
    if is_of_earlier_release:
        config = config.with_unset({"validation.enable": bool(config.validation.sets)})
        if not config.job.config_file:
            config = config.with_unset(_EARLIER_DEMO)
        if state.derived is None:
            values = {key: config.value(key) for key in _ONCE_FIXED}
    kept = Kept(values, is_of_earlier_release, state.step, state.global_batch_size, state.steps_follow_data)
    # Whether a run keeps its trees depends on its other settings, so `derive` decides that.
    lasting = {key: value for key, value in values.items() if key != SHARE_PREFIXES}
    return _with_fraction(config.with_unset(_config_values(lasting))), kept


def _with_fraction(config: JobConfig) -> JobConfig:
    """A fraction turns validation on, and takes the place of the default set."""
    if not config.validation.fraction:
        return config
    config = config.with_unset({"validation.enable": True})
    return config if config.validation.dataset_path else config.with_unset({"validation.dataset": ""})


def _config_values(values: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the values that belong to a stage or a source, and not to a section."""
    return {key: value for key, value in values.items() if key.count(".") == 1 and key != GLOBAL_BATCH}


class Unset:
    """Gives unset keys their values, in the order in which they depend on each other."""

    def __init__(self, config: JobConfig, kept: Kept) -> None:
        self.config = config
        self.kept = kept
        self.values = dict(kept.values)

    def is_open(self, key: str) -> bool:
        return key not in self.config.given and key not in self.values

    def set(self, key: str, value: Any) -> None:
        if self.is_open(key):
            self.record(key, value)

    def record(self, key: str, value: Any) -> None:
        """Replaces a kept value. A value that the user has set still wins in the config."""
        self.values[key] = value
        self.config = self.config.with_unset(_config_values({key: value}))
