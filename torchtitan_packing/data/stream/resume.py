"""Takes up a stored state: as it is, or into the next stage, or not at all."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.sources.listing import some
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.data.stream import lineage
from torchtitan_packing.data.stream.fingerprint import Fingerprint, differences, fingerprint, with_defaults
from torchtitan_packing.data.stream.lineage import AFRESH, earlier_recipe
from torchtitan_packing.data.stream.repairs import repairs
from torchtitan_packing.data.stream.rules import rules
from torchtitan_packing.data.stream.stages import next_stage_lane
from torchtitan_packing.data.stream.state import FeedState, LaneState, StreamState, from_dict
from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)


def start_state(recipe: Recipe) -> StreamState:
    lane = LaneState(tuple(FeedState() for _ in recipe.sources))
    return StreamState(0, dict.fromkeys(range(recipe.packing.lanes), lane))


def with_drawn(stored: Mapping[str, Any]) -> tuple[StreamState, Fingerprint]:
    """The state, and its fingerprint with an estimate of the tokens `drawn` from each source."""
    state, saved = from_dict(stored)
    saved, lanes = with_defaults(saved), state.lanes.values()
    # The counts are those at the start of each lane's window.
    since = max(state.row - sum(lane.first_row for lane in lanes), 0) * saved["seq_len"]
    for number, source in enumerate(saved["sources"]):
        counted = sum(lane.feeds[number].counts.tokens for lane in lanes)
        source["drawn"] = counted + round(since * source["share"])
    return state, saved


def fit(recipe: Recipe, stored: Mapping[str, Any]) -> tuple[Recipe, StreamState, Fingerprint, Fingerprint]:
    """The recipe as the state has pinned it, the state, and the fingerprints of both. For either order."""
    state, saved = with_drawn(stored)
    if recipe.stage < saved["stage"]:
        raise UserError(f"training.data_stage is {recipe.stage}, and the run is at stage {saved['stage']}.")
    listed = recipe.sources
    recipe = replace(recipe, default_version=saved["packing"]["version"], repeat=saved["repeat"])
    recipe = replace(recipe, sources=lineage.pin(listed, saved, _may_grow(recipe, saved)))
    now = fingerprint(recipe)
    saved = lineage.as_if(saved, now, lineage.own_stores(saved, now))
    fixed = all(saved["packing"][key] == now["packing"][key] for key in ("order", "lanes"))
    if saved["tokenizer"] != now["tokenizer"] or not fixed:
        raise UserError(f"{_misfit(saved, now)} Restore that, or {AFRESH}.")

    possible = repairs(recipe, state, saved, now) if state.lanes else {}
    taken = {
        old: repair for old, repair in possible.items() if repair.all_grew or recipe.stage > saved["stage"]
    }
    saved = lineage.as_if(saved, now, {old: repair.source for old, repair in taken.items()})
    if recipe.stage == saved["stage"] and differences(saved, now):
        next_stage = lineage.as_if(saved, now, {old: repair.source for old, repair in possible.items()})
        raise UserError(
            f"{_misfit(saved, now)} To go on with this data and keep the weights, set training.data_stage = "
            f"{saved['stage'] + 1}: sources that stay go on where they were."
            + "".join(f" But {restart}" for restart in lineage.restarts(next_stage, now).values())
        )
    for number, files, _ in taken.values():
        logger.warning(
            "%s changed before it was read to its end. The run goes on with it, and repeats nothing.",
            some([recipe.sources[number].shards[file].name for file in files]),
        )
    if not _may_grow(recipe, saved):
        _warn_of_newer_files(listed, recipe)
    return replace(recipe, left=lineage.left_behind(saved, now)), state, saved, now


def _takes_in_files(recipe: Recipe) -> bool:
    return recipe.packing.order == "stream" and rules(recipe).stages_read_again


def _may_grow(recipe: Recipe, saved: Fingerprint) -> bool:
    return recipe.stage > saved["stage"] and _takes_in_files(recipe)


def _warn_of_newer_files(listed: Sequence[Source], recipe: Recipe) -> None:
    first = "" if _takes_in_files(recipe) else "add them as a source under [[training.mix]] and "
    for source, newer in zip(recipe.sources, lineage.newer_files(listed, recipe.sources)):
        if newer:
            logger.warning(
                "%s has %d files that are newer than this run, and they are not read. To train on them, %sraise "
                "training.data_stage.",
                *(source.name, len(newer), first),
            )


def _misfit(saved: Fingerprint, now: Fingerprint) -> str:
    return f"The loader state does not fit this run: {'; '.join(differences(saved, now))}."


def staying(recipe: Recipe, saved: Fingerprint, now: Fingerprint) -> dict[int, int]:
    """From the old number of each source that stays in the new stage to its new one. For either order."""
    stays, restarts = lineage.matches(saved, now), lineage.restarts(saved, now)
    for new, source in enumerate(recipe.sources):
        if new in restarts:
            logger.warning("Data stage %d: %s", recipe.stage, restarts[new])
        else:
            fate = "goes on where it was" if new in stays.values() else "starts at its beginning"
            logger.info("Data stage %d: %s %s.", recipe.stage, source.name, fate)
    return stays


def resume(recipe: Recipe, stored: Mapping[str, Any], lanes: Iterable[int]) -> tuple[Recipe, StreamState]:
    """The recipe with its sources pinned as the state has them, and the state of `lanes`."""
    listed = recipe.sources
    recipe, state, saved, now = fit(recipe, stored)
    if missing := [lane for lane in lanes if lane not in state.lanes]:
        raise UserError(
            f"The loader state lacks lane {missing[0]}. Join all ranks' states with merge_states."
        )
    if recipe.stage == saved["stage"]:
        return recipe, StreamState(state.row, {lane: state.lanes[lane] for lane in lanes})

    stays = staying(recipe, saved, now)
    before = earlier_recipe(recipe, saved, stays) if stays else None
    if _may_grow(recipe, saved):
        sources = list(recipe.sources)
        for new, newer in enumerate(lineage.newer_files(listed, recipe.sources)):
            if newer:
                sources[new] = lineage.grown(sources[new], newer)
                logger.info("Data stage %d: %s gains %s.", recipe.stage, sources[new].name, some(newer))
        recipe = replace(recipe, sources=sources)
    if before is None:
        fresh = start_state(recipe).lanes
        return recipe, StreamState(0, {lane: fresh[lane] for lane in lanes})
    _check_cursors(before, recipe, stays, state)
    handed_over = {lane: next_stage_lane(before, recipe, stays, state, lane) for lane in lanes}
    return recipe, StreamState(0, handed_over)


def _check_cursors(before: Recipe, recipe: Recipe, stays: dict[int, int], state: StreamState) -> None:
    """Refuses settings under which the cursors would name other places, and warns of two that cost data."""
    epochs = {
        new: max(lane.feeds[old].cursor.epoch for lane in state.lanes.values()) for old, new in stays.items()
    }
    was, now = (vars(r.packing) | {"version": r.version} for r in (before, recipe))
    # In their first epoch, all versions deal the same records to a lane.
    may_upgrade = recipe.version > before.version and not (recipe.packing.lanes > 1 and any(epochs.values()))
    for key in ("shuffle", "seed", "shuffle_files", *(() if may_upgrade else ["version"])):
        if was[key] != now[key]:
            raise UserError(
                f"packing.{key} cannot change while a source stays: its cursor is a place in the old order. "
                f"Set it back to {was[key]!r}, or {AFRESH}."
            )
    for old, new in stays.items():
        name, policy = recipe.sources[new].name, before.overflow(before.sources[old])
        if rules(recipe).stages_read_again:
            if recipe.epochs is not None and epochs[new] >= recipe.epochs:
                logger.warning(
                    "%s has been read into epoch %d. training.epochs counts from the start of the run, so at %d "
                    "it has little or nothing left to give.",
                    *(name, epochs[new] + 1, recipe.epochs),
                )
        elif policy in ("truncate", "drop"):
            logger.warning(
                "Under packing.version 1, up to a window of documents of %s stay as the last stage's overflow "
                "policy, %s, left them. With packing.version = 2 they come whole.",
                *(name, policy),
            )
