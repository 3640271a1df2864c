"""Finds where a run starts: at its own checkpoint, at `checkpoint.initial_load_path`, or with fresh weights."""

import logging
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from torchtitan_packing.config.sections import CheckpointPart, JobConfig
from torchtitan_packing.errors import UserError
from torchtitan_packing.model import hf_files
from torchtitan_packing.storage import as_path
from torchtitan_packing.training.checkpoint import folder as files
from torchtitan_packing.training.checkpoint.best import best_first
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.checkpoint.load import torchtitan_state
from torchtitan_packing.training.distributed.ranks import Ranks
from torchtitan_packing.training.plan.kept import with_kept_values
from torchtitan_packing.training.plan.values import Start

logger = logging.getLogger(__name__)

ALL_PARTS = frozenset(get_args(CheckpointPart))


def base_model(config: JobConfig) -> str | None:
    """The Hugging Face model that the config names as the run's origin, if it names one."""
    path = config.checkpoint.initial_load_path
    if config.checkpoint.initial_load_in_hf:
        return path or config.model.hf_assets_path
    return path if path and hf_files.is_hf_model(path) else None


def training_start(config: JobConfig, ranks: Ranks) -> Start:
    checkpoint = _own_checkpoint(config, ranks)
    if checkpoint is None:
        return _initial_start(config, ranks)
    _check_same_origin(config, _state_of(checkpoint))
    return _start_from(checkpoint, config, is_own=True)


def preview_start(config: JobConfig, step: int | None) -> Start:
    """The start of a command that loads no weights, and so need not check them.

    To reach `step`, that is the last checkpoint before it. Otherwise the start loads no part, and only tells the
    model and the values that the run has.
    """
    settings = config.checkpoint
    saved = files.saved_states(config.checkpoint_folder) if settings.enable or step else {}
    initial = as_path(settings.initial_load_path or "")
    if step:
        if earlier := [path for number, (path, state) in saved.items() if number < step and state.data]:
            return _start_from(earlier[-1], config, is_own=True)
        if initial.name and not settings.initial_load_model_only:
            return _start_from(initial, config, is_own=False)
    if saved:
        checkpoint, state = saved.get(settings.load_step) or saved[max(saved)]
        return Start(checkpoint, state=state, is_own=True)
    if initial.name and (initial_state := files.checked_state(initial)):
        return Start(initial, state=initial_state.restarted())
    return Start(hf_model=base_model(config))


def weights_start(
    config: JobConfig, step: int | Literal["best"] | None, ranks: Ranks, or_initial: bool
) -> Start:
    """The weights that the run saved at `step`, by default its newest.

    With `or_initial`, the weights that the run starts from stand in for step 0, and for a run that saved nothing.
    """
    folder = config.checkpoint_folder
    if step == "best":
        checkpoint = _best_checkpoint(config, ranks)
    else:
        checkpoint = find_checkpoint(folder, step, ranks, or_initial)
    if checkpoint:
        return Start(checkpoint, frozenset({"model"}), _state_of(checkpoint), is_own=True)
    start = Start()
    if or_initial:
        weights_only = replace(config.checkpoint, initial_load_model_only=True)
        start = _initial_start(replace(config, checkpoint=weights_only), ranks)
    if not (start.checkpoint or start.hf_model):
        raise UserError(
            f"{folder} holds no checkpoint. Give the run's job.dump_folder and checkpoint.folder"
            + (", or a pretrained model in checkpoint.initial_load_path." if or_initial else ".")
        )
    return start


def _checker(ranks: Ranks) -> Callable[[Path], str | None]:
    """Returns a function that says what is wrong with a checkpoint. Each rank checks a share of the files."""
    own_damage = partial(files.damage, rank=ranks.rank, ranks=ranks.size, known={})

    def damage(checkpoint: Path) -> str | None:
        with ranks.together():
            own = own_damage(checkpoint)
        return next(filter(None, ranks.gather(own)), None)

    return damage


def find_checkpoint(folder: Path, step: int | None, ranks: Ranks, or_initial: bool = False) -> Path | None:
    """The checkpoint of `step`, or else the newest complete one. With `or_initial`, step 0 may be absent."""
    found = ranks.from_first(lambda: files.checkpoints(folder))
    if or_initial and step == 0 and 0 not in found:
        return None
    return files.choose_checkpoint(found, step, _checker(ranks))


def _best_checkpoint(config: JobConfig, ranks: Ranks) -> Path | None:
    """The undamaged checkpoint with the lowest validation loss."""
    found = ranks.from_first(lambda: files.checkpoints(config.checkpoint_folder))
    steps = ranks.from_first(lambda: best_first(config.dump.folder, found))
    return files.choose_checkpoint({step: found[step] for step in reversed(steps)}, check=_checker(ranks))


def _own_checkpoint(config: JobConfig, ranks: Ranks) -> Path | None:
    """The checkpoint that a training run resumes from."""
    settings = config.checkpoint
    folder = config.checkpoint_folder
    if not settings.enable:
        if ranks.from_first(lambda: files.checkpoints(folder)):
            raise UserError(
                f"{folder} holds another run, whose metrics this job would replace. Give this job its own "
                "job.dump_folder, or resume that run with --checkpoint.enable."
            )
        return None
    goes_back = settings.load_step >= 0 and not ranks.from_first(lambda: _went_back(config))
    return find_checkpoint(folder, settings.load_step if goes_back else None, ranks)


def _went_back(config: JobConfig) -> bool:
    """Whether the run has saved since it went back to `load_step`, and has passed over the steps to skip."""
    settings = config.checkpoint
    states = [state for _, state in files.saved_states(config.checkpoint_folder).values()]
    if settings.load_only or not states or states[-1].load_step != settings.load_step:
        return False
    return not _trained_steps_to_skip(config, states[-1])


def _trained_steps_to_skip(config: JobConfig, state: RunState) -> list[int]:
    return [
        step for step in config.training.skip_data_steps if step <= state.step and step not in state.skipped
    ]


def _check_same_origin(config: JobConfig, saved: RunState) -> None:
    """Refuses to resume a run that began with other weights than the config's. They may have moved, though."""
    now = config.checkpoint.initial_load_path
    then = saved.model_path
    if not now or saved.derived is None or (then and as_path(now).resolve() == as_path(then).resolve()):
        return
    if then is None or as_path(then).exists() or hf_files.is_hf_model(then):
        raise UserError(
            f"{config.job.dump_folder} holds a run that began with {then or 'fresh weights'}, not with {now}. "
            "Give this job its own job.dump_folder, or remove checkpoint.initial_load_path to resume that run."
        )


def _initial_start(config: JobConfig, ranks: Ranks) -> Start:
    """Where a run starts that has no checkpoint of its own."""
    settings = config.checkpoint
    if hf_model := base_model(config):
        if not settings.initial_load_model_only:
            raise UserError(
                f"{hf_model} holds only weights, so checkpoint.initial_load_model_only must be on."
            )
        return Start(hf_model=hf_model)
    if not settings.initial_load_path:
        return Start()
    initial = as_path(settings.initial_load_path)
    ranks.from_first(lambda: _require_checkpoint(initial))
    return _start_from(files.require_whole(initial, _checker(ranks)), config, is_own=False)


def _require_checkpoint(path: Path) -> None:
    if not (path / files.INDEX_FILE).exists() and not any(path.glob("*.distcp")):
        inside = files.checkpoints(path)
        example = f", such as {inside[max(inside)]}," if inside else ""
        raise UserError(
            f"checkpoint.initial_load_path is {path}, which is no checkpoint. Name a step-N folder{example} "
            "or a folder with a Hugging Face model. For a hub id, add --checkpoint.initial_load_in_hf."
        )


def _start_from(checkpoint: Path, config: JobConfig, is_own: bool) -> Start:
    """Decides which parts of `checkpoint` a training run loads."""
    settings = config.checkpoint
    state = _state_of(checkpoint)
    if not is_own and settings.initial_load_model_only:
        return Start(checkpoint, frozenset({"model"}), state.restarted())
    excluded: set[str] = set(settings.exclude_from_loading)
    if is_own and (done := excluded & set(state.excluded)):
        logger.info("checkpoint.exclude_from_loading has already acted on %s.", ", ".join(sorted(done)))
        excluded -= done
    absent = {"optimizer", "dataloader"} - _parts_in(checkpoint, state) - excluded
    if is_own and absent and not state.step:  # torchtitan's weights-only saves say nothing of their step.
        state = replace(state, step=int(checkpoint.name.removeprefix("step-")))
    # Neither a seed checkpoint nor a finished run needs more than the weights.
    if absent and not (is_own and (state.step == 0 or has_taken_its_steps(config, state))):
        raise UserError(
            f"{checkpoint} holds no state of the {' or the '.join(sorted(absent))}, as is so after "
            "checkpoint.last_save_model_only. Resume from a full checkpoint with checkpoint.load_step, "
            "or start those parts afresh with --checkpoint.exclude_from_loading "
            f"{','.join(sorted(absent | excluded))}."
        )
    if "model" in excluded:
        state = replace(state, frozen_weights=None)
    if "train_state" in excluded:
        state = replace(state, step=0, tokens_seen=0, skipped=())
    if "lr_scheduler" in excluded:
        state = replace(state, schedule_step=0)
    if "dataloader" in excluded:
        logger.info(
            "The data starts afresh, so the %s tokens trained on may come again.", f"{state.tokens_seen:,}"
        )
        state = replace(state, data=None, global_batch_size=None)
    if late := _trained_steps_to_skip(config, state):
        raise UserError(
            f"training.skip_data_steps names step {min(late)}, which {checkpoint} has trained on. "
            "Go back before it with checkpoint.load_step, or remove it from the list."
        )
    return Start(checkpoint, ALL_PARTS - excluded - absent, state, is_own)


def _parts_in(checkpoint: Path, state: RunState) -> Set[str]:
    """A checkpoint of ours that has the loader's state has all parts, so its large index need not be read."""
    if state.data:
        return ALL_PARTS
    return {key.partition(".")[0] for key in files.read_metadata(checkpoint).state_dict_metadata}


def has_taken_its_steps(config: JobConfig, state: RunState) -> bool:
    """Whether the run has reached `training.steps`, or the step in which its data was found to end."""
    config, kept = with_kept_values(config, state)
    if state.steps_follow_data and state.step >= kept.values.get("training.steps", state.step + 1):
        return True
    return state.step >= config.training.steps


def _state_of(checkpoint: Path) -> RunState:
    return files.read_state(checkpoint) or torchtitan_state(checkpoint)
