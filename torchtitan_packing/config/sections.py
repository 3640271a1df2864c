"""One dataclass per TOML section. The docstring under a field is its `--help` and its line in the manual."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from torchtitan_packing.data.documents.engine import EngineName
from torchtitan_packing.data.packing.settings import LossReduction, PackingConfig, SharePrefixes
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.model.settings import LoRASettings, MoESettings
from torchtitan_packing.quoting import shown
from torchtitan_packing.storage import Mirror, as_path, is_url, mirror_of


def _positive_or_auto(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError("it should be positive, or -1")
    return value


PositiveOrAuto = Annotated[int, AfterValidator(_positive_or_auto)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
CheckpointPart = Literal["model", "optimizer", "lr_scheduler", "dataloader", "train_state"]


@dataclass(frozen=True, kw_only=True)
class Job:
    """Where a job reads its settings and writes its results."""

    config_file: str | None = None
    """The TOML file that flags override. Without one, the `tiny` flavor gets the demo's settings."""
    dump_folder: str = "./outputs"
    """The folder, or the URL in a bucket, for metrics, checkpoints and traces."""
    description: str = "default job"
    """A line that is logged at the start."""
    print_config: bool = False
    """Log every setting at the start."""
    save_config_file: str | None = None
    """Write every setting as JSON to this file in the dump folder."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """The model and its tokenizer. Any field of `DecoderConfig` overrides the flavor's."""

    name: str = "llama3"
    """`llama3`, `transformers`, another of torchtitan's such as `qwen3`, or a name given to `register_model`."""
    flavor: str = "debugmodel"
    """A named size, such as `tiny`, `debugmodel`, `1B` or `8B`."""
    hf_assets_path: str = "builtin"
    """The tokenizer: a folder, a `tokenizer.json`, a hub id, or `builtin`. Also a fresh model's config.json."""
    tokenizer_path: str | None = None
    """torchtitan's older name for `hf_assets_path`. It wins where both are set."""
    bos_token: str | None = None
    """The token that starts a document, in place of the tokenizer's. `none` means no BOS."""
    eos_token: str | None = None
    """The token that ends a document, in place of the tokenizer's."""
    tokenizer_engine: EngineName = "auto"
    """`auto` is fastokens where it takes the tokenizer; `tokenizers` turns it off. The ids are the same."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """A table of fields for the config of a model that is not the Decoder."""


@dataclass(frozen=True, kw_only=True)
class DataLoader:
    """How rows are prepared ahead of the step. None of this changes the rows."""

    num_workers: NonNegativeInt = 0
    """It has no effect: the loader tokenizes in threads, on all cores."""
    pin_memory: bool = False
    """Put batches in pinned memory, for faster copies to a GPU."""
    prefetch_factor: PositiveInt | None = None
    """Steps that are prepared ahead. Unset means 2."""


@dataclass(frozen=True, kw_only=True)
class TrainingStage:
    """A change of the data or the batch, from one step on. A key that it leaves unset stays as it was."""

    start_step: Annotated[int, Field(ge=2)]
    """The first step of the stage."""
    global_batch_size: PositiveInt | None = None
    """Rows in a step."""
    local_batch_size: PositiveInt | None = None
    """Rows in one forward pass on one rank."""
    seq_len: PositiveInt | None = None
    """Tokens in a row."""
    share_prefixes: SharePrefixes | None = None
    """As `packing.share_prefixes`."""
    mix: tuple[SourceConfig, ...] = ()
    """The stage's sources, as in `training.mix`. One that has been read before goes on where it was."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """What is trained on, for how long, and in which precision."""

    dataset: str = "builtin"
    """A registered name, a file, folder, glob or URL, a token store, or a hub id."""
    dataset_path: str | None = None
    """Where the data lives, in place of the registered name's own path."""
    mix: tuple[SourceConfig, ...] = ()
    """Several sources, as `[[training.mix]]` tables, in place of `dataset`."""
    epochs: PositiveInt | None = None
    """Passes over each source. Unset repeats the data, except that a fine-tune with no `steps` makes one."""
    data_stage: PositiveInt = 1
    """Raise it by one to go on from a checkpoint with other data or another `seq_len`."""
    stages: tuple[TrainingStage, ...] = ()
    """Planned changes of the mix, the batch size, `seq_len` and the sharing, as `[[training.stages]]` tables."""
    skip_data_steps: tuple[PositiveInt, ...] = ()
    """Steps that draw their batch and do not train on it."""
    local_batch_size: PositiveInt = 8
    """The most rows in one forward pass on one rank. Unset, they hold at most 16,384 tokens."""
    global_batch_size: PositiveOrAuto = -1
    """Rows in a step. -1 is one pass a rank, or the checkpoint's size. Unset, a fine-tune's follows its data."""
    seq_len: PositiveInt = 2048
    """Tokens in a row. Unset, it fits the longest conversation, within the model's limit."""
    steps: PositiveInt = 10000
    """The last step, unless `epochs` ends the data sooner. Unset, it is what `epochs` or a weighted mix needs."""
    max_norm: Annotated[float, Field(gt=0)] = 1.0
    """Gradients are scaled down to this global norm. `inf` leaves them as they are."""
    loss_reduction: LossReduction = "token"
    """`token` counts every target equally. `record` divides a record's weight by its number of targets."""
    z_loss: Amount = 0.0
    """The weight of the squared log-sum-exp of the logits, which keeps them from drifting. PaLM used 1e-4."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision in which weights, gradients and the optimizer's state are kept."""
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of the forward and backward passes. `auto` is bfloat16 on CUDA, `dtype` on CPU."""
    mixed_precision_reduce: Literal["float32"] = "float32"
    """The precision in which ranks sum their gradients."""
    enable_cpu_offload: bool = False
    """Keep weights, gradients and the optimizer's state in host memory."""
    gc_freq: PositiveInt = 50
    """Collect Python's garbage only every this many steps, so that all ranks pause at the same time."""
    dataloader: DataLoader = DataLoader()


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The optimizer. A resumed run takes these from the config, not from the checkpoint."""

    name: Literal["AdamW", "Adam", "Muon"] = "AdamW"
    """The algorithm. `Muon` updates the matrices inside the blocks, and leaves the other weights to AdamW."""
    lr: Amount = 8e-4
    """The peak learning rate. Unset, trained weights get 2e-5, or 2e-4 with LoRA."""
    beta1: Beta = 0.9
    """The decay of the gradients' running mean."""
    beta2: Beta = 0.95
    """The decay of the squared gradients' running mean."""
    eps: Amount = 1e-8
    """Added to the denominator of the update."""
    weight_decay: Amount = 0.1
    """The weight decay."""
    no_weight_decay: tuple[Literal["norms", "biases", "embeddings"], ...] = ()
    """Weights that do not decay. `norms` are all vectors but biases; a tied LM head is an embedding."""
    implementation: Literal["fused", "foreach", "for-loop"] = "fused"
    """Which of PyTorch's kernels does the update."""


@dataclass(frozen=True, kw_only=True)
class LRScheduler:
    """The learning rate rises in a line, stays constant, then decays."""

    warmup_steps: NonNegativeInt = 200
    """Steps until the peak. Unset, a tenth of the steps, and at most 200."""
    total_steps: PositiveInt | None = None
    """The length of the schedule. Unset, it is the steps that the run takes."""
    decay_ratio: Fraction | None = None
    """The share of the schedule, at its end, that decays. Unset means all that follows the warm-up."""
    decay_type: Literal["linear", "sqrt", "cosine"] = "linear"
    """The shape of the decay."""
    min_lr_factor: Fraction = 0.0
    """Where the decay ends, as a share of the peak."""


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """How the ranks share the work. The three degrees multiply to the number of ranks."""

    data_parallel_replicate_degree: PositiveInt = 1
    """Copies of the sharded model. Above 1, this is HSDP."""
    data_parallel_shard_degree: PositiveOrAuto = -1
    """Ranks over which FSDP2 shards one copy. -1 takes the ranks that are left."""
    context_parallel_degree: PositiveInt = 1
    """Ranks that share each row."""
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    """Whether a block's whole weights are freed between forward and backward. `never` costs memory."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Saving and resuming."""

    enable: bool = False
    """Save checkpoints, and resume from the newest complete one. Unset, it is on for every job but the demo."""
    folder: str = "checkpoint"
    """Where they lie, inside the dump folder."""
    interval: PositiveInt = 500
    """Steps between saves. The last step is saved too."""
    enable_first_step_checkpoint: bool = False
    """Also save step 1, to find out early whether saving works."""
    keep_latest_k: NonNegativeInt = 10
    """How many checkpoints to keep. 0 keeps all."""
    keep_steps: tuple[PositiveInt, ...] = ()
    """Steps that are saved and never deleted. They do not count towards `keep_latest_k`."""
    keep_best: bool = False
    """Save whenever `val_loss` is the lowest so far, and keep that checkpoint until a better one is complete."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "disabled"
    """Copy the state to host memory, pinned or not, and write it while training goes on."""
    last_save_model_only: bool = False
    """Save only the weights at the last step. Training cannot go on from such a checkpoint."""
    export_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The precision of a weights-only save and of an export. Unset, an export keeps its base model's."""
    last_save_in_hf: bool = False
    """When the run is complete, export its last checkpoint to `step-N/hf`."""
    load_step: Annotated[int, Field(ge=-1)] = -1
    """Go back to this step, once: later starts resume from what was saved since. -1 means the newest."""
    load_only: bool = False
    """Resume, but save nothing."""
    exclude_from_loading: tuple[CheckpointPart, ...] = ()
    """Parts that start afresh. This acts once: checkpoints that are saved afterwards load whole."""
    initial_load_path: str | None = None
    """A `step-N` folder, a Hugging Face model or a peft adapter to start from, unless the run resumes."""
    initial_load_model_only: bool = True
    """Take only the weights from `initial_load_path`. Off takes the optimizer, step and data too."""
    initial_load_in_hf: bool = False
    """Start from the Hugging Face model at `initial_load_path`, or else at `model.hf_assets_path`."""


@dataclass(frozen=True, kw_only=True)
class ActivationCheckpoint:
    """Recomputing activations in the backward pass, to save memory."""

    mode: Literal["selective", "full", "none"] = "selective"
    """`full` recomputes every block; `selective` follows `selective_ac_option`."""
    selective_ac_option: Annotated[str, Field(pattern=r"^(op|[1-9][0-9]*)$")] = "2"
    """A number N recomputes every Nth block. `op` keeps only the results of costly operations."""


@dataclass(frozen=True, kw_only=True)
class Compile:
    """`torch.compile`."""

    enable: bool = False
    """Compile the components."""
    components: tuple[Literal["model", "loss"], ...] = ("model", "loss")
    """`model` compiles each block, `loss` the loss."""
    backend: str = "inductor"
    """The compiler's backend."""


@dataclass(frozen=True, kw_only=True)
class ValidationSet:
    """One of several sets. It also takes every key of `[data]`."""

    name: str = ""
    """What the metrics call it. Unset, it is the dataset."""
    dataset: str
    """A source, as in `training.dataset`."""
    dataset_path: str | None = None
    """Where the data lives, in place of the registered name's own path."""
    overrides: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Validation:
    """The loss on held-out data. It is read as `[data]` says, and any key of `[data]` can be set here."""

    enable: bool = False
    """Validate after step 1, at intervals, and after the last step. A set or a fraction turns it on."""
    fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each training source's records that is held out as a set. A run cannot raise it later."""
    dataset: str = "c4_validation"
    """A source, as in `training.dataset`."""
    dataset_path: str | None = None
    """Where the data lives, in place of the registered name's own path."""
    sets: tuple[ValidationSet, ...] = ()
    """Several named sets, as `[[validation.sets]]` tables, in place of `dataset`."""
    local_batch_size: PositiveInt = 8
    """Rows in one forward pass on one rank. Unset, it follows training."""
    seq_len: PositiveInt = 2048
    """Tokens in a row. Unset, it is the `training.seq_len` that the run began with."""
    freq: PositiveInt = 10
    """Training steps between validations."""
    steps: PositiveOrAuto = -1
    """Batches of each set that are scored, by all ranks together. -1 scores the whole set."""
    dataloader: DataLoader = DataLoader()
    overrides: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """What is reported, beside the console and `metrics.jsonl`."""

    log_freq: PositiveInt = 10
    """Steps between reports. The first and the last step are always reported."""
    disable_color_printing: bool = False
    """Print no colours, even on a terminal."""
    peak_tflops: Annotated[float, Field(gt=0)] | None = None
    """One device's peak TFLOP/s, for the MFU. Common data-centre GPUs are known."""
    enable_tensorboard: bool = False
    """Write TensorBoard events."""
    save_tb_folder: str = "tb"
    """Where they lie, inside the dump folder."""
    enable_wandb: bool = False
    """Report to Weights & Biases, which its own `WANDB_*` variables set up."""
    save_for_all_ranks: bool = False
    """Report to TensorBoard and Weights & Biases from every rank, not only from rank 0."""


@dataclass(frozen=True, kw_only=True)
class Profiling:
    """Traces of the step."""

    enable_profiling: bool = False
    """Write a Chrome trace for each rank at intervals."""
    save_traces_folder: str = "profile_traces"
    """Where traces lie, inside the dump folder."""
    profile_freq: PositiveInt = 10
    """Steps between traces or snapshots."""
    profiler_warmup: NonNegativeInt = 3
    """Steps that are profiled and thrown away before each trace."""
    profiler_active: PositiveInt = 1
    """Steps in each trace."""
    enable_memory_snapshot: bool = False
    """Write snapshots of CUDA memory at intervals, and when it runs out."""
    save_memory_snapshot_folder: str = "memory_snapshot"
    """Where snapshots lie, inside the dump folder."""


@dataclass(frozen=True, kw_only=True)
class Comm:
    """How long a rank waits for the others."""

    init_timeout_seconds: PositiveInt = 300
    """The limit until the first step is done."""
    train_timeout_seconds: PositiveInt = 100
    """The limit inside later steps. Waiting for data or for a save has 30 minutes, and for another machine's
    start a week."""


@dataclass(frozen=True, kw_only=True)
class Debug:
    """Reproducibility."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """The seed of the initial weights. Unset, one is drawn and logged. `packing.seed` orders the data."""
    deterministic: bool = False
    """Use only PyTorch's deterministic kernels."""
    deterministic_warn_only: bool = False
    """With `deterministic`, warn of an operation that has no such kernel, instead of stopping."""


@dataclass(frozen=True, kw_only=True)
class Experimental:
    """Your own code."""

    custom_import: str = ""
    """A module to import at the start, such as one that calls `register_dataset`."""


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """All settings of a job."""

    job: Job = Job()
    model: Model = field(default_factory=Model)
    lora: LoRASettings = LoRASettings()
    moe: MoESettings = MoESettings()
    training: Training = Training()
    data: ReadOptions = ReadOptions()
    packing: PackingConfig = PackingConfig()
    optimizer: Optimizer = Optimizer()
    lr_scheduler: LRScheduler = LRScheduler()
    parallelism: Parallelism = Parallelism()
    checkpoint: Checkpoint = Checkpoint()
    activation_checkpoint: ActivationCheckpoint = ActivationCheckpoint()
    compile: Compile = Compile()
    validation: Validation = field(default_factory=Validation)
    metrics: Metrics = Metrics()
    profiling: Profiling = Profiling()
    comm: Comm = Comm()
    debug: Debug = Debug()
    experimental: Experimental = Experimental()

    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The dotted keys that the user set, in a config file or with flags. The demo's do not count.

    It has `weights_key(start_step)` for each mix in which some weight is set."""

    @property
    def checkpoint_folder(self) -> Path:
        own = as_path(self.checkpoint.folder)
        return own if is_url(own) or own.is_absolute() else as_path(self.job.dump_folder) / str(own)

    @property
    def dump(self) -> Mirror:
        """The dump folder. Logs, metrics and profiles are written to its `local` folder."""
        return mirror_of(self.job.dump_folder)

    @property
    def is_pretrained(self) -> bool:
        return bool(self.checkpoint.initial_load_path or self.checkpoint.initial_load_in_hf)

    @property
    def names_data(self) -> bool:
        """Whether the job trains on other data than the built-in text."""
        training = self.training
        return bool(training.dataset != "builtin" or training.dataset_path or training.mix)

    def value(self, key: str) -> Any:
        return attrgetter(key)(self)

    def with_unset(self, values: Mapping[str, Any]) -> Self:
        """Returns the config with those of `values` whose dotted keys the user has not set."""
        config = self
        for key in values.keys() - self.given:
            section, name = key.split(".")
            config = replace(config, **{section: replace(getattr(config, section), **{name: values[key]})})
        return config

    def as_dict(self) -> dict[str, Any]:
        """Every setting, for logs and records. A URL loses its credentials."""

        def table(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: shown(value) if isinstance(value, str) else value for key, value in items}

        return {name: asdict(getattr(self, name), dict_factory=table) for name in SECTIONS}


def weights_key(start_step: int) -> str:
    """The name in `JobConfig.given` for the weights of the mix that begins at this step."""
    return "training.mix.weight" if start_step == 1 else f"training.stages.{start_step}.mix.weight"


SECTIONS = [section.name for section in fields(JobConfig) if section.name != "given"]
