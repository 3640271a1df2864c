"""The documents of one training step, found by running the stream on from the nearest checkpoint."""

import json
import logging
import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.data.order.resume import resume as resume_data
from torchtitan_packing.data.order.sources import DataPlan
from torchtitan_packing.data.packing.rows import Piece, Row
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import as_path
from torchtitan_packing.training import resume
from torchtitan_packing.training.plan import Plan, batch_shape
from torchtitan_packing.training.stages import next_start, plan_at

logger = logging.getLogger(__name__)

_PROGRESS_ROWS = 512


def rows_of_step(
    plan: Plan, step: int, ranks: int, progress: Callable[[int], None]
) -> tuple[DataPlan, list[Row]]:
    """The global batch of `step`. `ranks` sizes it only if nothing that the run left behind does."""
    saved = {n: found for n, found in resume.saved_states(plan.checkpoint_folder).items() if found[1].data}
    start = _start(plan, [path for number, (path, _) in saved.items() if number < step])
    logged = _logged(plan.dump.folder / "metrics.jsonl", step)
    if step <= start.state.step:
        raise UserError(f"This run began after step {start.state.step}. Inspect the run that it came from.")
    is_planned = bool(plan.training.stages)
    plan, dataset, done = _stage_of(plan, start, step, progress)
    end = next_start(plan) or math.inf
    later = next((state for number, (_, state) in saved.items() if step <= number < end - 1), None)
    known = [later and later.global_batch_size]
    if not is_planned or logged.get("step") == step:
        known.append(logged.get("global_batch_size"))
    if plan.training.global_batch_size == -1:
        known.append(start.state.global_batch_size)
    batch = next(filter(None, known), None) or batch_shape(plan.training, ranks).global_rows

    first = dataset.state.row + (step - 1 - done) * batch
    if later and later.data:
        # A later checkpoint knows better: a change of stage or batch size may lie in between.
        state = dataset.parse_state(later.data)
        first = state.row - (later.step - step + 1) * batch
        if state.stage.number != dataset.plan.stage or first < dataset.state.row:
            raise UserError(
                f"Step {step} is not of training.data_stage {dataset.plan.stage}, the batch size changed "
                "after it, or an earlier release streamed it. Give the config that the step was trained with."
            )
        with_saved_files, _ = resume_data(dataset.plan, state)
        if not start.state.data and done <= start.state.step:
            dataset = dataset.variant(with_saved_files)
    logger.info("Reading on from %s, at %d rows a step.", start.checkpoint or "the start of the data", batch)

    with closing(RowEngine(dataset.plan, dataset.state)) as engine:
        _move_to(engine, first, progress)
        rows = engine.rows(range(first, first + batch))
    if not any(rows):
        raise UserError(f"The data ends before step {step}.")
    targets = sum(piece.targets for row in rows for piece in row)
    if logged.get("step") == step and logged.get("targets", targets) != targets:
        raise UserError(
            f"metrics.jsonl has {logged['targets']} targets at step {step}, and this config gives {targets}. "
            "Give the config and flags that the step was trained with."
        )
    return dataset.plan, rows


def _stage_of(
    plan: Plan, start: resume.Start, step: int, progress: Callable[[int], None]
) -> tuple[Plan, HuggingFaceTextDataset, int]:
    """Follows the planned stages to that of `step`. Returns its plan, its data and the steps done so far."""
    done = start.state.step
    plan = plan_at(plan, done + 1)
    dataset = plan.open_dataset(start=start)
    while (first := next_start(plan)) and first <= step:
        with closing(RowEngine(dataset.plan, dataset.state)) as engine:
            _move_to(engine, engine.position + (first - 1 - done) * plan.batch.global_rows, progress)
            state = engine.state().to_dict()
        plan, done = plan_at(plan, first), first - 1
        dataset = plan.training_data.open(plan.tokenizer, plan.spec.vocab_size, state=state)
    return plan, dataset, done


def _move_to(engine: RowEngine, row: int, progress: Callable[[int], None]) -> None:
    first = engine.position
    while engine.stage.lanes and engine.position + _PROGRESS_ROWS < row:  # A stream cannot jump.
        engine.position += _PROGRESS_ROWS
        engine.rows([engine.position])
        progress((engine.position - first) * engine.plan.seq_len)
    engine.position = row


def _start(plan: Plan, earlier: list[Path]) -> resume.Start:
    settings = plan.checkpoint
    if earlier:
        return resume.start_from(earlier[-1], settings, plan.training, is_own=True)
    if settings.initial_load_path and not settings.initial_load_model_only:
        return resume.start_from(as_path(settings.initial_load_path), settings, plan.training, is_own=False)
    return resume.Start()


def _logged(metrics: Path, step: int) -> dict[str, Any]:
    """The line of `step`, or else of the nearest training step."""
    lines = metrics.read_text().splitlines(keepends=True) if metrics.is_file() else []
    records = [json.loads(line) for line in lines if line.endswith("\n")]
    records = [record for record in records if "loss" in record]  # not those of validations and skipped steps
    return min(records, key=lambda record: abs(record["step"] - step), default={})


def describe(piece: Piece, data_plan: DataPlan) -> dict[str, Any]:
    document, start, length = piece[:3]
    ids = document.ids[start : start + length + 1].tolist()
    return {
        "source": data_plan.sources[piece.source].name,
        "file": piece.file,
        "record": piece.record + 1,
        "line": piece.line or None,
        "epoch": piece.epoch + 1,
        "first_token": start,
        "tokens": length,
        "document_tokens": len(document.ids) - 1,
        "targets": piece.targets,
        "special_tokens": [at for at, i in enumerate(ids) if i in data_plan.tokenizer.special_ids],
        "text": data_plan.tokenizer.decode(ids, skip_special_tokens=False),
    }
