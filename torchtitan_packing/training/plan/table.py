"""The plan as a table in the log."""

import logging
from collections.abc import Iterator
from typing import Any

from torchtitan_packing.config.schema import settings
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.plan.fit import FITTED_KEYS
from torchtitan_packing.training.plan.values import Plan, SourceForecast, StagePlan

logger = logging.getLogger(__name__)

_SHOWN_SOURCES = 5
_SHOWN_STAGES = 8
_NAME_WIDTH = 12

Line = tuple[str, Any]


def log_weights(plan: Plan, spec: ModelSpec, vocab_size: int) -> None:
    _log(list(_model_lines(plan, spec, vocab_size)))


def log_run(plan: Plan, spec: ModelSpec, vocab_size: int, given: frozenset[str]) -> None:
    lines = list(_model_lines(plan, spec, vocab_size))
    for stage in plan.stages[:_SHOWN_STAGES]:
        if len(plan.stages) > 1 or stage.start_step > 1:
            end = f"to {stage.last_step:,}" if stage.steps else "and later, which this job does not reach"
            lines.append(("stage", f"steps {stage.start_step:,} {end}"))
        lines += _stage_lines(stage)
    if more := plan.stages[_SHOWN_STAGES:]:
        lines.append(("stage", f"and {len(more):,} more"))
    is_estimate = plan.steps != plan.step_limit and any(s.order == "stream" for s in plan.stages[-1].sources)
    schedule = plan.learning_rate.schedule
    total_steps = schedule.total_steps or plan.steps
    lines += [
        ("steps", f"{plan.state.step:,} of {'about ' if is_estimate else ''}{plan.steps:,} done"),
        (
            "schedule",
            f"peak rate {plan.learning_rate.peak:g}, {min(schedule.warmup_steps, total_steps):,} warm-up steps, "
            f"{schedule.decay_type} decay until step {total_steps:,}",
        ),
        ("validation", ", ".join(plan.validation.sets) or "off"),
        ("checkpoints", plan.checkpoint_folder if plan.checkpoint.enable else "off"),
        *_under("unset keys", _derived_values(plan, given) or ["none"]),
    ]
    _log(lines)
    saved_rows = plan.state.global_batch_size
    rows = plan.stages[0].batch.global_rows
    if plan.start.resumes_data and saved_rows not in (None, rows):
        logger.info("The global batch changes from the checkpoint's %d rows to %d.", saved_rows, rows)


def _model_lines(plan: Plan, spec: ModelSpec, vocab_size: int) -> Iterator[Line]:
    lora = getattr(spec, "lora", None)
    yield "weights", plan.start.checkpoint or plan.start.hf_model or "fresh"
    yield "model", plan.state.model_name + (" with LoRA" if lora else "")
    yield "tokenizer", f"{plan.state.tokenizer_path}, {vocab_size:,} tokens"


def _stage_lines(stage: StagePlan) -> Iterator[Line]:
    sources = [
        _source_text(source, is_mixed=len(stage.sources) > 1) for source in stage.sources[:_SHOWN_SOURCES]
    ]
    if more := stage.sources[_SHOWN_SOURCES:]:
        sources.append(f"and {len(more):,} more")
    yield from _under("data", sources)
    batch = stage.batch
    shape = f"{batch.dp_size} ranks x {batch.micro_batches} micro-batches x {batch.rows} rows"
    if batch.empty_rows:
        shape += f", with {batch.empty_rows} empty rows"
    yield "batch", f"{batch.global_rows} rows of {stage.data.seq_len:,} tokens: {shape}"
    if stage.peak_bytes:
        yield "memory", f"about {stage.peak_bytes / 2**30:.1f} GiB of tensors on each GPU"


def _source_text(source: SourceForecast, is_mixed: bool) -> str:
    facts = [source.name]
    if is_mixed:
        facts.append(f"{source.share:.1%} of the tokens")
    if source.epochs is not None:
        facts.append(f"{'about ' if source.order == 'stream' else ''}{source.epochs:.3g} epochs")
    if source.saved:
        facts.append(f"sharing saves {source.saved:.0%} of its tokens")
    if source.order:
        facts.append(f"{source.order} order")
    return ", ".join(facts)


def _derived_values(plan: Plan, given: frozenset[str]) -> list[str]:
    """The unset keys that do not have the config reference's default."""
    values = dict(plan.state.derived or {})
    for key in FITTED_KEYS:
        section, name = key.split(".")
        values[key] = plan.record[section][name]
    keys = [key for key in values if key in settings() and key not in given]
    if not plan.validation.sets:
        keys = [key for key in keys if not key.startswith("validation.")]
    return [f"{key} = {values[key]}" for key in keys if values[key] not in (settings()[key].default, "")]


def _under(name: str, values: list[str]) -> Iterator[Line]:
    return zip([name, *[""] * len(values)], values)


def _log(lines: list[Line]) -> None:
    logger.info("Plan:%s", "".join(f"\n  {name:<{_NAME_WIDTH}}{value}" for name, value in lines))
