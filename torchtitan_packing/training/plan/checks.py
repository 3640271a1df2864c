"""The refusals of a plan: those that cost nothing, and those that need the size of the data."""

from collections.abc import Callable

import torch

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention.backends import resolve_attn_type
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.distributed.blocks import check_compile_backend
from torchtitan_packing.training.distributed.mesh import check_row_length, shard_degree
from torchtitan_packing.training.distributed.ranks import Ranks
from torchtitan_packing.training.plan.defaults import Derived, ModelFacts
from torchtitan_packing.training.plan.forecast import DataFacts
from torchtitan_packing.training.plan.sharing import why_no_trees
from torchtitan_packing.training.plan.stages import from_step, naming_stage, stage_requests
from torchtitan_packing.training.plan.values import Execution, StagePlan


def attention_backend(spec: ModelSpec, execution: Execution, device: torch.device) -> str:
    """The backend that the model trains on. It refuses one that cannot train on this device."""
    dtype = getattr(torch, execution.compute_dtype(device.type))
    return resolve_attn_type(spec.attn_type_on(device.type), device.type, dtype, True, spec.head_size)


def check_machine(spec: ModelSpec, execution: Execution, ranks: Ranks) -> None:
    degrees = execution.parallelism
    shard_degree(
        ranks.size,
        degrees.data_parallel_replicate_degree,
        degrees.data_parallel_shard_degree,
        degrees.context_parallel_degree,
    )
    if execution.compile.enable:
        check_compile_backend(execution.compile.backend)
    attention_backend(spec, execution, ranks.device)


def check_keep_best(config: JobConfig) -> None:
    for key in "validation.enable", "checkpoint.enable":
        if config.checkpoint.keep_best and not config.value(key):
            raise UserError(
                f"checkpoint.keep_best is on, but {key} is off. It needs checkpoints, and validation.fraction "
                "or validation.dataset. Give the job both, or pass --checkpoint.no_keep_best."
            )


def check_row_lengths(derived: Derived, spec: ModelSpec) -> None:
    config = derived.config
    ranks_of_a_row = config.parallelism.context_parallel_degree
    for stage in derived.stages:
        with naming_stage(stage.start_step):
            check_seq_len(spec, "training", stage.data.seq_len)
            check_row_length(stage.data.seq_len, ranks_of_a_row)
            _check_merging(stage, derived.model)
    if config.validation.enable:
        check_seq_len(spec, "validation", config.validation.seq_len)
        check_row_length(config.validation.seq_len, ranks_of_a_row, "validation.seq_len")


def _check_merging(stage: StagePlan, model: ModelFacts) -> None:
    """An unset `share_prefixes` is `off` for a model that this can refuse."""
    packing = stage.data.packing
    if packing.share_prefixes != "merge" or packing.strategy == "wrapped":
        return
    longest = model.longest_exact_merge()
    if longest is not None and stage.data.seq_len > longest:
        raise UserError(
            f"packing.share_prefixes is 'merge' in rows of {stage.data.seq_len} tokens, but past {longest} this "
            "model's RoPE follows a document's length, so a merged document would get the frequencies of the "
            f"longer one. Set it to 'off', or training.seq_len to at most {longest}."
        )


def check_seq_len(spec: ModelSpec, section: str, seq_len: int) -> None:
    if spec.max_seq_len is not None and seq_len > spec.max_seq_len:
        raise UserError(
            f"{section}.seq_len is {seq_len}, beyond the model's {spec.max_seq_len} positions. "
            "Lower it, or raise model.max_seq_len."
        )


def check_stages_begin(config: JobConfig) -> None:
    """A job may stop early on purpose, if `lr_scheduler.total_steps` says how long the whole run is."""
    last_step = max(config.training.steps, config.lr_scheduler.total_steps or 0)
    for stage in config.training.stages:
        if stage.start_step > last_step:
            raise UserError(
                f"A stage of training.stages starts at step {stage.start_step}, after training.steps, which is "
                f"{config.training.steps}. Raise that, or remove the stage. To train only the first steps "
                "of this run for now, set lr_scheduler.total_steps to its whole length."
            )


def check_trees_asked_for(config: JobConfig, step: int, of_model: Callable[[], str | None]) -> None:
    """`step` is the last that the run has taken."""
    for request in from_step(stage_requests(config), step + 1):
        is_asked_for = (request.share_prefixes or config.packing.share_prefixes) == "tree"
        if is_asked_for and (reason := why_no_trees(config, of_model)):
            key = "share_prefixes" if request.share_prefixes else "packing.share_prefixes"
            with naming_stage(request.start_step if request.share_prefixes else 1):
                raise UserError(f"{key} is 'tree', which cannot be used here: {reason}. Set it to 'merge'.")


def check_trees_go_on(draft: Derived, facts: DataFacts) -> None:
    """A data stage keeps its rows, so one that began with trees cannot go on without."""
    if facts.saved_sharing != "tree" or facts.saved_data_stage != draft.stages[0].data.stage:
        return
    config = draft.config
    if reason := why_no_trees(config, draft.model.why_no_trees):
        raise UserError(
            f"This run's rows hold trees (packing.share_prefixes), which cannot be used now: {reason}. "
            f"To go on without trees, set training.data_stage = {config.training.data_stage + 1}. No target is "
            "then lost or repeated."
        )


def check_length(derived: Derived) -> None:
    if derived.needs_sizes and "training.steps" not in {*derived.values, *derived.config.given}:
        unknown = next(source.name for source in derived.stages[0].sources if source.epochs is None)
        raise UserError(
            f"{unknown} does not tell its size, so the steps of a pass over the data cannot be counted. "
            "Set training.steps, over which the learning rate decays."
        )
    if derived.steps == derived.step_limit:
        return
    for stage in derived.stages[1:]:
        if derived.steps < stage.start_step:
            raise UserError(
                f"A stage of training.stages starts at step {stage.start_step}, but with training.epochs = "
                f"{stage.data.epochs} the data ends in step {derived.steps}. Start the stage sooner, or raise or "
                "remove training.epochs."
            )
