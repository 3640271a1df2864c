"""The documents of one training step, found by running the stream on from the nearest checkpoint."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from torchtitan_packing.data.dataset import parse_state
from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.resume import resume
from torchtitan_packing.data.order.start import start_state
from torchtitan_packing.data.order.state import LoaderState
from torchtitan_packing.data.packing.rows import Piece, Row
from torchtitan_packing.data.store.origins import Origin, traced
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.checkpoint.folder import saved_states
from torchtitan_packing.training.plan import Inputs, Plan, StagePlan
from torchtitan_packing.training.plan.data import TrainingData

logger = logging.getLogger(__name__)

_PROGRESS_ROWS = 512


def rows_of_step(
    plan: Plan, inputs: Inputs, step: int, progress: Callable[[int], None]
) -> tuple[OpenData, list[Row]]:
    """The global batch of `step`. The plan starts at the last checkpoint before that step, if there is one."""
    assert inputs.data
    done = plan.start.state.step if plan.start.parts else 0
    if step <= done:
        raise UserError(f"This run began after step {done}. Inspect the run that it came from.")
    stage, data, state, done = _stage_of(plan.stages, inputs.data, done, step, progress)
    logged = _logged(plan.dump.folder / "metrics.jsonl", step)
    # The run's own files know best: the data stage or the batch size may have changed by hand.
    last_step = math.inf if stage is plan.stages[-1] else stage.last_step - 1
    saved = (state for _, state in saved_states(plan.checkpoint_folder).values() if state.data)
    later = next((state for state in saved if step <= state.step <= last_step), None)
    is_planned = len(plan.stages) > 1 or stage.start_step > 1
    logged_batch = logged.get("global_batch_size") if not is_planned or logged.get("step") == step else None
    batch = (later and later.global_batch_size) or logged_batch or stage.batch.global_rows

    first = state.row + (step - 1 - done) * batch
    if later and later.data:
        reopen = inputs.data.opener.reopen
        later_state = parse_state(data, later.data, reopen)
        first = later_state.row - (later.step - step + 1) * batch
        if later_state.stage.number != data.stage or first < state.row:
            raise UserError(
                f"Step {step} is not of training.data_stage {data.stage}, the batch size changed "
                "after it, or an earlier release streamed it. Give the config that the step was trained with."
            )
        with_saved_files, _ = resume(data, later_state, reopen)
        if inputs.data.saved is None and stage is plan.stages[0]:
            data = with_saved_files
            state = start_state(data)
            # The stage has the rules of the release that began it.
            state = replace(state, stage=replace(state.stage, version=later_state.stage.version))
    origin = plan.start.checkpoint if plan.start.parts else "the start of the data"
    logger.info("Reading on from %s, at %d rows a step.", origin, batch)

    with closing(RowEngine(data, state)) as engine:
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
    return data, rows


def _stage_of(
    stages: Sequence[StagePlan], training: TrainingData, done: int, step: int, progress: Callable[[int], None]
) -> tuple[StagePlan, OpenData, LoaderState, int]:
    """Follows the stages to that of `step`. Returns it with its data, its state and the steps done so far."""
    stage = stages[0]
    data, state = training.going_on(stage.data, training.saved)
    for following in takewhile(lambda following: following.start_step <= step, stages[1:]):
        steps = following.start_step - 1 - done
        with closing(RowEngine(data, state)) as engine:
            _move_to(engine, state.row + steps * stage.batch.global_rows, progress)
            at_end = engine.state()
        stage = following
        done += steps
        data, state = training.going_on(stage.data, at_end)
    return stage, data, state, done


def _move_to(engine: RowEngine, row: int, progress: Callable[[int], None]) -> None:
    first = engine.position
    while engine.stage.lanes and engine.position + _PROGRESS_ROWS < row:  # A stream cannot jump.
        engine.position += _PROGRESS_ROWS
        engine.catch_up(range(engine.stage.lanes))
        progress((engine.position - first) * engine.data.seq_len)
    engine.position = row


def _logged(metrics: Path, step: int) -> dict[str, Any]:
    """The line of `step`, or else of the nearest training step."""
    lines = metrics.read_text().splitlines(keepends=True) if metrics.is_file() else []
    records = [json.loads(line) for line in lines if line.endswith("\n")]
    records = [record for record in records if "loss" in record]  # not those of validations and skipped steps
    return min(records, key=lambda record: abs(record["step"] - step), default={})


def describe(rows: Sequence[Row], data: OpenData) -> list[dict[str, Any]]:
    """An entry for each piece of the rows."""
    pieces = [(number, piece) for number, row in enumerate(rows, 1) for piece in row]
    origins = [Origin(piece.source, piece.file, piece.record, piece.line) for _, piece in pieces]
    return [
        {"row": number, **_describe(piece, origin, data)}
        for (number, piece), origin in zip(pieces, traced(origins, data.sources))
    ]


def _describe(piece: Piece, origin: Origin, data: OpenData) -> dict[str, Any]:
    document, start, length = piece[:3]
    ids = document.ids[start : start + length + 1].tolist()
    return {
        "source": data.sources[piece.source].name,
        "file": origin.file,
        "record": origin.record + 1,
        "line": origin.line or None,
        "epoch": piece.epoch + 1,
        "first_token": start,
        "tokens": length,
        "document_tokens": len(document.ids) - 1,
        "shared_tokens": piece.shared,
        "targets": piece.targets,
        "weight": piece.weight,
        "special_tokens": [at for at, i in enumerate(ids) if i in data.tokenizer.special_ids],
        "text": data.tokenizer.decode(ids, skip_special_tokens=False),
    }
