"""Tells whether a run is complete, and refuses a job that would take another run's result for its own."""

import json
import logging
from contextlib import closing
from typing import Any

from torchtitan_packing.config.saved import EARLIER_VALUES, read_saved_config
from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.plan.data import TrainingData
from torchtitan_packing.training.plan.defaults import Derived
from torchtitan_packing.training.plan.measure import SILENT
from torchtitan_packing.training.plan.start import has_taken_its_steps
from torchtitan_packing.training.plan.values import Plan, Start

logger = logging.getLogger(__name__)

# The sections whose keys can change the weights that a run ends with.
_DECISIVE = ("model", "lora", "moe", "training", "data", "packing", "optimizer", "lr_scheduler", "debug")
_STAGED = ("mix", "stages", "data_stage", "seq_len", "global_batch_size", "local_batch_size")


def is_at_last_step(config: JobConfig, start: Start, draft: Derived) -> bool:
    """Whether the checkpoint alone shows that the run is complete. Its data then need not be there any more."""
    if not start.is_own:
        return False
    if draft.step_limit is not None and start.state.step >= draft.step_limit:
        return True
    restarts_data = "dataloader" in set(config.checkpoint.exclude_from_loading) - set(start.state.excluded)
    return not (start.resumes_data or restarts_data) and has_taken_its_steps(config, start.state)


def is_complete(config: JobConfig, start: Start, data: TrainingData, derived: Derived) -> bool:
    if is_at_last_step(config, start, derived):
        return True
    settings = derived.stages[0].data
    if not (start.is_own and settings.epochs):
        return False
    with closing(RowEngine(*data.going_on(settings, data.saved, SILENT))) as engine:
        return not engine.has_rows_left()


def lowers_steps(config: JobConfig) -> bool:
    """Whether the job sets fewer steps than the run's latest start had."""
    then = read_saved_config(config.dump.folder)
    if then is None or "training.steps" not in config.given:
        return False
    return config.training.steps < then["training"]["steps"]


def report_finished(plan: Plan, given: frozenset[str]) -> None:
    """Says why nothing is trained. That is an error if the job sets some key otherwise than the run did."""
    folder = plan.dump.folder
    step = plan.state.step
    if not (plan.start.resumes_data or "dataloader" in plan.checkpoint.exclude_from_loading):
        advice = "Its checkpoint holds only weights. Give it to a new run as checkpoint.initial_load_path."
    elif plan.step_limit is not None and step >= plan.step_limit:
        advice = "To train it further, raise training.steps."
    else:
        advice = "To train it further, raise training.epochs and training.data_stage."
    reason = (
        f"Nothing was trained: the run in {folder} is complete at step {step}. {advice} "
        "For a new run, give another job.dump_folder."
    )
    now = json.loads(json.dumps(plan.record))  # as it would be stored
    then = read_saved_config(folder) or now
    compared = (given | ({"model.overrides"} if now["model"]["overrides"] else set())) - {"training.steps"}
    if now["training"]["stages"] and then["training"].get("data_stage") != now["training"]["data_stage"]:
        compared -= {f"training.{key}" for key in _STAGED}  # Earlier releases recorded the stage in force.
    if then["training"].get("global_batch_size") == -1:  # They also did not record the batch that this meant.
        compared -= {"training.global_batch_size"}
    if plan.debug.seed == plan.start.state.seed:
        compared -= {"debug.seed"}
    if keys := [key for key in _changed_keys(then, now) if key in compared]:
        raise UserError(f"{reason} This job differs from that run in {', '.join(keys)}.")
    logger.info("%s", reason)


def _changed_keys(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{section}.{key}"
        for section in _DECISIVE
        for key, value in now[section].items()
        if then.get(section, {}).get(key, EARLIER_VALUES.get(f"{section}.{key}", value)) != value
    ]
