"""Puts the plan together from the start, the model and the derived values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.open import DataSettings
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.training.plan.defaults import Derived
from torchtitan_packing.training.plan.held_out import sets_key
from torchtitan_packing.training.plan.kept import COUNTS_ALL_RANKS
from torchtitan_packing.training.plan.model import ChosenModel
from torchtitan_packing.training.plan.schedule import LearningRate
from torchtitan_packing.training.plan.start import base_model
from torchtitan_packing.training.plan.values import Execution, Plan, Start, StepSettings, ValidationPlan


def assemble(
    start: Start, model: ChosenModel, derived: Derived, sets: Mapping[str, Source], is_finished: bool = False
) -> Plan:
    config = derived.config
    training = config.training
    saved = model.state
    state = replace(
        saved,
        seed=saved.seed if config.debug.seed is None else config.debug.seed,
        kept_steps=tuple(sorted({*saved.kept_steps, *config.checkpoint.keep_steps})),
        excluded=config.checkpoint.exclude_from_loading,
        load_step=config.checkpoint.load_step,
        derived=derived.values,
        steps_follow_data=derived.steps_follow_data,
    )
    record: dict[str, Any] = config.as_dict() | {"given": sorted(config.given)}
    if training.global_batch_size == -1:
        record["training"]["global_batch_size"] = derived.stages[0].batch.global_rows
    return Plan(
        start=start,
        state=state,
        base_model=base_model(config),
        reads_base_model=model.reads_base_model,
        stages=derived.stages,
        steps=derived.steps,
        step_limit=derived.step_limit,
        learning_rate=LearningRate(
            config.optimizer.lr, config.lr_scheduler, derived.steps, holds_last_rate=derived.steps_follow_data
        ),
        validation=validation_plan(config, sets, counts_each_rank=COUNTS_ALL_RANKS not in derived.values),
        step=StepSettings(
            training.max_norm,
            training.z_loss,
            training.skip_data_steps,
            training.gc_freq,
            training.dataloader,
        ),
        execution=execution_of(config),
        is_finished=is_finished,
        checkpoint_folder=config.checkpoint_folder,
        export_dtype=config.checkpoint.export_dtype if "checkpoint.export_dtype" in config.given else None,
        record=record,
        job=config.job,
        optimizer=config.optimizer,
        moe=config.moe,
        checkpoint=config.checkpoint,
        metrics=config.metrics,
        profiling=config.profiling,
        comm=config.comm,
        debug=config.debug,
    )


def execution_of(config: JobConfig) -> Execution:
    training = config.training
    return Execution(
        dtype=training.dtype,
        param_dtype=training.mixed_precision_param,
        reduce_dtype=training.mixed_precision_reduce,
        cpu_offload=training.enable_cpu_offload,
        parallelism=config.parallelism,
        activation_checkpoint=config.activation_checkpoint,
        compile=config.compile,
    )


def validation_plan(
    config: JobConfig, sets: Mapping[str, Source], counts_each_rank: bool = False
) -> ValidationPlan:
    validation = config.validation
    # A set is read once, as one lane, so any batch size and any file will do. Sharing would change which
    # documents `validation.steps` batches hold.
    packing = replace(
        config.packing, order="stream", lanes=1, group_rows=0, balance=False, share_prefixes="off"
    )
    return ValidationPlan(
        sets={
            name: DataSettings(mix=(source.config,), seq_len=validation.seq_len, packing=packing)
            for name, source in sets.items()
        },
        key=sets_key(config),
        seq_len=validation.seq_len,
        rows=validation.local_batch_size,
        freq=validation.freq,
        batches=None if validation.steps == -1 else validation.steps,
        counts_each_rank=counts_each_rank,
        dataloader=validation.dataloader,
    )
