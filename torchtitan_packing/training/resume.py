"""Where a run starts: its own newest checkpoint, else `checkpoint.initial_load_path`, else fresh weights."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from torchtitan_packing.config.sections import CheckpointPart, JobConfig
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.sources.listing import some
from torchtitan_packing.data.stream.resume import with_drawn
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.shards import local_rows
from torchtitan_packing.model.spec import ModelSpec, saved_tensors
from torchtitan_packing.training.build import global_batch_size, initial_hf_model
from torchtitan_packing.training.checkpoint import folder as files
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.checkpoint.load import (
    check_weights_fit,
    load_into,
    stored_weights,
    torchtitan_dataset_states,
    torchtitan_state,
)
from torchtitan_packing.training.distributed.ranks import Ranks

logger = logging.getLogger(__name__)

ALL_PARTS = frozenset(get_args(CheckpointPart))


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None = None
    parts: frozenset[str] = frozenset()
    """What is taken from the checkpoint."""
    state: RunState = RunState()
    """Its state, with what is not taken set back to the beginning."""
    hf_model: str | None = None


def shared_damage(ranks: Ranks, checkpoint: Path) -> str | None:
    """The ranks share the checking of the files."""
    return next(filter(None, ranks.gather(files.damage(checkpoint, ranks.rank, ranks.size))), None)


def find_start(config: JobConfig, ranks: Ranks) -> Start:
    """The same answer on every rank."""
    settings, check = config.checkpoint, partial(shared_damage, ranks)
    folder = files.checkpoint_folder(config)
    found = ranks.from_first(lambda: files.checkpoints(folder))
    if found and not settings.enable:
        logger.warning(
            "%s holds checkpoints, but checkpoint.enable is off, so this run does not resume.", folder
        )
    if settings.enable:
        step = settings.load_step if settings.load_step >= 0 else None
        if own := files.choose_checkpoint(found, step, check):
            return start_from(own, config, is_own=True)
    return initial_start(config, ranks)


def initial_start(config: JobConfig, ranks: Ranks) -> Start:
    """Where a run starts that has no checkpoint of its own."""
    settings, check = config.checkpoint, partial(shared_damage, ranks)
    if hf_model := initial_hf_model(config):
        if not settings.initial_load_model_only:
            raise UserError(
                f"{hf_model} holds only weights, so checkpoint.initial_load_model_only must be on."
            )
        return Start(hf_model=hf_model)
    if not settings.initial_load_path:
        return Start()
    initial = Path(settings.initial_load_path)
    ranks.from_first(lambda: _require_checkpoint(initial))
    return start_from(files.require_whole(initial, check), config, is_own=False)


def _require_checkpoint(path: Path) -> None:
    if not (path / ".metadata").exists() and not any(path.glob("*.distcp")):
        inside = files.checkpoints(path)
        example = f", such as {inside[max(inside)]}," if inside else ""
        raise UserError(
            f"checkpoint.initial_load_path is {path}, which is no checkpoint. Name a step-N folder{example} "
            "or a folder with a Hugging Face model. For a hub id, add --checkpoint.initial_load_in_hf."
        )


def start_from(checkpoint: Path, config: JobConfig, is_own: bool) -> Start:
    state = state_of(checkpoint)
    if not is_own and config.checkpoint.initial_load_model_only:
        return Start(
            checkpoint,
            frozenset({"model"}),
            RunState(model_name=state.model_name, model=state.model, habits=state.habits),
        )
    excluded: set[str] = set(config.checkpoint.exclude_from_loading)
    if is_own and (done := excluded & set(state.excluded)):
        logger.info("checkpoint.exclude_from_loading has already acted on %s.", ", ".join(sorted(done)))
        excluded -= done
    keys = files.read_metadata(checkpoint).state_dict_metadata
    present = {key.partition(".")[0] for key in keys} | ({"dataloader"} if state.data else set())
    absent = {"optimizer", "dataloader"} - present - excluded
    if is_own and absent and not state.step:  # torchtitan's weights-only saves say nothing of their step.
        state = replace(state, step=int(checkpoint.name.removeprefix("step-")))
    # Neither a seed checkpoint nor a finished run needs more than the weights.
    if absent and not (is_own and (state.step == 0 or state.step >= config.training.steps)):
        raise UserError(
            f"{checkpoint} holds no state of the {' or the '.join(sorted(absent))}, as is so after "
            "checkpoint.last_save_model_only. Resume from a full checkpoint with checkpoint.load_step, "
            "or start those parts afresh with --checkpoint.exclude_from_loading "
            f"{','.join(sorted(absent | excluded))}."
        )
    if "train_state" in excluded:
        state = replace(state, step=0, tokens_seen=0, skipped=())
    if "lr_scheduler" in excluded:
        state = replace(state, schedule_step=0)
    if "dataloader" in excluded:
        with suppress(UserError):  # a state that cannot be read may be the very reason
            sources = with_drawn(state.data or {})[1]["sources"]
            logger.warning(
                "The data starts afresh, so what it still holds of these tokens comes again: about %s.",
                some([f"{source['drawn']:,} of {source['name']}" for source in sources]),
            )
        state = replace(state, data=None, global_batch_size=None)
    if late := [n for n in config.training.skip_data_steps if n <= state.step and n not in state.skipped]:
        logger.warning(
            "training.skip_data_steps names step %d, which %s has trained on. Go back with checkpoint.load_step.",
            *(min(late), checkpoint),
        )
    return Start(checkpoint, ALL_PARTS - excluded - absent, state)


def state_of(checkpoint: Path) -> RunState:
    return files.read_state(checkpoint) or torchtitan_state(checkpoint)


def batch_shape(config: JobConfig, dp_size: int, saved: int | None) -> tuple[int, int]:
    """Rows in a micro-batch, and micro-batches in a step. `saved` is the checkpoint's global batch size."""
    rows = config.training.local_batch_size
    wanted = global_batch_size(config, dp_size)
    if saved is None or saved == wanted:
        return rows, wanted // (rows * dp_size)
    if config.training.global_batch_size != -1:
        logger.warning("The global batch changes from the checkpoint's %d rows to %d.", saved, wanted)
        return rows, wanted // (rows * dp_size)
    if saved % dp_size:
        raise UserError(
            f"The checkpoint's global batch of {saved} rows does not divide among {dp_size} data-parallel "
            "ranks. Use a number of ranks that divides it, or change it with "
            f"--training.global_batch_size {wanted}."
        )
    rows = max(fewer for fewer in range(1, rows + 1) if saved // dp_size % fewer == 0)
    micro_batches = saved // dp_size // rows
    logger.info(
        "Keeping the checkpoint's global batch of %d rows: %d ranks x %d micro-batches x %d rows. "
        "training.global_batch_size changes it.",
        *(saved, dp_size, micro_batches, rows),
    )
    return rows, micro_batches


def load_data(start: Start, loader: StepLoader) -> None:
    if start.checkpoint is None or "dataloader" not in start.parts:
        return
    if start.state.data is not None:
        loader.load_state_dict(start.state.data)
    else:
        loader.load_torchtitan_state(torchtitan_dataset_states(start.checkpoint))


def load_tensors(start: Start, spec: ModelSpec, model: nn.Module, optimizer_state: dict[str, Tensor]) -> None:
    if start.hf_model:
        spec.load_pretrained(model, start.hf_model)
        logger.info("Starting from the weights of %s.", start.hf_model)
    if start.checkpoint is None:
        return
    tensors = dict(optimizer_state) if "optimizer" in start.parts else {}
    weights, tied = saved_tensors(model)
    copies = {}
    if "model" in start.parts:
        # A plain state_dict() has a tied matrix under both of its names.
        stored = stored_weights(start.checkpoint)
        copies = {name: torch.empty_like(weights[tied[name]]) for name in tied if name in stored}
        check_weights_fit(start.checkpoint, weights | copies)
        tensors |= weights | copies
    load_into(start.checkpoint, tensors)
    for name, copy in copies.items():
        if not local_rows(copy)[0].equal(local_rows(weights[tied[name]])[0]):
            raise UserError(
                f"In {start.checkpoint}, {name} differs from {tied[name]}, to which the model ties it. "
                "Switch model.enable_weight_tying off."
            )
    if start.parts == ALL_PARTS:
        logger.info("Resuming from %s, after step %d.", start.checkpoint, start.state.step)
    else:
        logger.info("Loaded only %s from %s.", ", ".join(sorted(start.parts)), start.checkpoint)
    described = json.loads(json.dumps(spec.describe()))  # as it would be stored
    for key, saved in (start.state.model or {}).items():
        if key != "attn_type":
            _warn_of_change(f"model.{key}", saved, described.get(key))


def _warn_of_change(key: str, saved: Any, now: Any) -> None:
    if isinstance(saved, dict) and isinstance(now, dict):
        for inner in saved | now:
            _warn_of_change(f"{key}.{inner}", saved.get(inner), now.get(inner))
    elif saved != now:
        logger.warning("%s is %s, but the checkpoint was trained with %s.", key, now, saved)
