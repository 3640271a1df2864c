"""What a plan consists of. Everything here is plain data: no open file, tokenizer or model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan_packing.config import sections
from torchtitan_packing.data.open import DataSettings
from torchtitan_packing.data.packing.settings import Order
from torchtitan_packing.model.settings import MoESettings
from torchtitan_packing.storage import Mirror, mirror_of
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.plan.schedule import LearningRate


@dataclass(frozen=True)
class Start:
    """Where a run's weights and state come from. The default is a new run with fresh weights."""

    checkpoint: Path | None = None
    parts: frozenset[str] = frozenset()
    """The parts that are loaded from the checkpoint."""

    state: RunState = RunState()
    """The checkpoint's state, in which the parts that are not loaded are back at their beginning."""

    is_own: bool = False
    """Whether this run saved the checkpoint, as opposed to the run at `checkpoint.initial_load_path`."""

    hf_model: str | None = None

    @property
    def resumes_data(self) -> bool:
        return "dataloader" in self.parts


@dataclass(frozen=True)
class BatchShape:
    global_rows: int
    rows: int
    """Rows in one micro-batch on one rank."""

    micro_batches: int
    dp_size: int

    @property
    def empty_rows(self) -> int:
        """The rows that fill up the ranks' batches if the global batch does not divide among them."""
        return self.rows * self.micro_batches * self.dp_size - self.global_rows


@dataclass(frozen=True)
class SourceForecast:
    """What one source gives in one stage."""

    name: str
    order: Order | None
    """None if the data has not been opened."""

    tokens: float
    """Input tokens. For a source of unknown size, rows are taken to be full."""

    share: float
    """Of the stage's tokens. It differs from the weight's share if `training.epochs` ends some source."""

    epochs: float | None = None
    """The passes over the source, if its size is known."""

    saved: float = 0
    """The share of its documents' tokens that shared prefixes save, if its size is known."""


@dataclass(frozen=True)
class StagePlan:
    start_step: int
    last_step: int
    data: DataSettings
    batch: BatchShape
    sources: tuple[SourceForecast, ...]
    peak_bytes: int | None = None
    """The estimate of one rank's live tensors, if the plan is for a GPU."""

    @property
    def steps(self) -> int:
        return max(self.last_step - self.start_step + 1, 0)

    @property
    def has_trees(self) -> bool:
        return self.data.packing.share_prefixes == "tree"


@dataclass(frozen=True)
class ValidationPlan:
    sets: dict[str, DataSettings]
    """By name. It is empty if the job does not validate."""

    key: str
    """The config key that names the sets, for messages."""

    seq_len: int
    rows: int
    """Rows in one forward pass on one rank."""

    freq: int
    batches: int | None
    """How many batches of each set are scored. None scores whole sets."""

    counts_each_rank: bool
    """Whether `batches` is one rank's share, as in a run that an earlier release began."""

    dataloader: sections.DataLoader

    def most_rows(self, dp_size: int) -> float:
        """How many rows of each set a run on `dp_size` ranks scores."""
        if self.batches is None:
            return float("inf")
        return self.batches * self.rows * (dp_size if self.counts_each_rank else 1)


@dataclass(frozen=True)
class StepSettings:
    max_norm: float
    z_loss: float
    skip_data_steps: tuple[int, ...]
    gc_freq: int
    dataloader: sections.DataLoader


@dataclass(frozen=True)
class Execution:
    """How the model is held and run."""

    dtype: str
    param_dtype: str
    reduce_dtype: str
    cpu_offload: bool
    parallelism: sections.Parallelism
    activation_checkpoint: sections.ActivationCheckpoint
    compile: sections.Compile

    def compute_dtype(self, device_type: str) -> str:
        if self.param_dtype != "auto":
            return self.param_dtype
        return "bfloat16" if device_type == "cuda" else self.dtype

    def compiler_of(self, component: str) -> str | None:
        is_compiled = self.compile.enable and component in self.compile.components
        return self.compile.backend if is_compiled else None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that follows from a job's config, its checkpoint, its model and its data. It never changes."""

    start: Start
    state: RunState
    """The state before the first step. Every checkpoint of this run records it."""

    base_model: str | None
    """The Hugging Face model that the config names as the run's origin."""

    reads_base_model: bool
    """Whether the model's spec comes from the base model's files, and has yet to be matched to its weights."""

    stages: tuple[StagePlan, ...]
    """The stage that trains the next step, and all later ones."""

    steps: int
    """The last step. It is an estimate if a streamed source's epochs end the run."""

    step_limit: int | None
    """The step after which the run ends although data is left. None if only the data ends it."""

    learning_rate: LearningRate
    validation: ValidationPlan
    step: StepSettings
    execution: Execution
    is_finished: bool
    """Whether the run's own checkpoint leaves nothing to train."""

    checkpoint_folder: Path
    export_dtype: str | None
    """None lets an export keep its base model's precision."""

    record: dict[str, Any]
    """Every setting with its derived value, as `job_config.json` and the charts get them."""

    # The sections in which nothing depends on the stage.
    job: sections.Job
    optimizer: sections.Optimizer
    moe: MoESettings
    checkpoint: sections.Checkpoint
    metrics: sections.Metrics
    profiling: sections.Profiling
    comm: sections.Comm
    debug: sections.Debug

    @property
    def has_trees(self) -> bool:
        return any(stage.has_trees for stage in self.stages)

    @property
    def dump(self) -> Mirror:
        """The dump folder. Logs, metrics and profiles are written to its `local` folder."""
        return mirror_of(self.job.dump_folder)
