"""Takes up a stored state: as it is, or into the next stage, or not at all."""

import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.stream.feed import BATCHES_AHEAD
from torchtitan_packing.data.stream.fingerprint import (
    Fingerprint,
    describe_source,
    differences,
    fingerprint,
    pin,
    reopen,
    same_data,
    with_defaults,
)
from torchtitan_packing.data.stream.lanes import rows_before
from torchtitan_packing.data.stream.state import FeedState, LaneState, StreamState, from_dict
from torchtitan_packing.data.stream.windows import lane_windows
from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)

_AFRESH = (
    "keep the weights and start the data afresh with --checkpoint.exclude_from_loading dataloader (or, in a "
    "new job.dump_folder, with checkpoint.initial_load_path)"
)


def start_state(recipe: Recipe) -> StreamState:
    lane = LaneState(tuple(FeedState() for _ in recipe.sources))
    return StreamState(0, dict.fromkeys(range(recipe.packing.lanes), lane))


def fit(recipe: Recipe, stored: Mapping[str, Any]) -> tuple[Recipe, StreamState, Fingerprint, Fingerprint]:
    """The recipe as the state has pinned it, the state, and the fingerprints of both. For either order."""
    state, saved = from_dict(stored)
    saved = with_defaults(saved)
    sources = [pin(source, saved) for source in recipe.sources]
    recipe = replace(
        recipe, sources=sources, default_version=saved["packing"]["version"], repeat=saved["repeat"]
    )
    now = fingerprint(recipe)
    found = "; ".join(differences(saved, now))
    if recipe.stage < saved["stage"]:
        raise UserError(f"training.data_stage is {recipe.stage}, and the run is at stage {saved['stage']}.")
    fixed = all(saved["packing"][key] == now["packing"][key] for key in ("order", "lanes"))
    if saved["tokenizer"] != now["tokenizer"] or not fixed:
        raise UserError(f"The loader state does not fit this run: {found}. Restore that, or {_AFRESH}.")
    if found and recipe.stage == saved["stage"]:
        raise UserError(
            f"The loader state does not fit this run: {found}. To go on with this data and keep the weights, "
            f"set training.data_stage = {saved['stage'] + 1}: sources that stay go on where they were."
        )
    return recipe, state, saved, now


def resume(recipe: Recipe, stored: Mapping[str, Any], lanes: Iterable[int]) -> tuple[Recipe, StreamState]:
    """The recipe with its sources pinned as the state has them, and the state of `lanes`."""
    recipe, state, saved, now = fit(recipe, stored)
    if missing := [lane for lane in lanes if lane not in state.lanes]:
        raise UserError(
            f"The loader state lacks lane {missing[0]}. Join all ranks' states with merge_states."
        )
    state = StreamState(state.row, {lane: state.lanes[lane] for lane in lanes})
    if recipe.stage > saved["stage"]:
        state = _next_stage(recipe, state, saved, now)
    return recipe, state


def staying(recipe: Recipe, saved: Fingerprint, now: Fingerprint) -> dict[int, int]:
    """From the old number of each source that stays in the new stage to its new one. For either order."""
    stays: dict[int, int] = {}
    for new, source in enumerate(now["sources"]):
        matches = (i for i, old in enumerate(saved["sources"]) if i not in stays and same_data(old, source))
        if (old := next(matches, None)) is not None:
            stays[old] = new
        twin = next((other for other in saved["sources"] if other["digest"] == source["digest"]), None)
        if old is None and twin and twin["reading"] != source["reading"]:
            logger.warning(
                "Data stage %d: %s is read with another data.%s, so it is a new source and its data comes "
                "again. If that setting is meant for another source, put it in that [[training.mix]] entry.",
                recipe.stage,
                source["name"],
                next(key for key, value in twin["reading"].items() if source["reading"].get(key) != value),
            )
        fate = "starts at its beginning" if old is None else "goes on where it was"
        logger.info("Data stage %d: %s %s.", recipe.stage, source["name"], fate)
    return stays


def _next_stage(recipe: Recipe, state: StreamState, saved: Fingerprint, now: Fingerprint) -> StreamState:
    stays = staying(recipe, saved, now)
    if not stays:
        fresh = start_state(recipe).lanes
        return StreamState(0, {lane: fresh[lane] for lane in state.lanes})
    for key in ("shuffle", "seed", "shuffle_files"):
        if saved["packing"][key] != now["packing"][key]:
            raise UserError(
                f"packing.{key} cannot change while a source stays: its cursor is a place in the old order. "
                f"Set it back to {saved['packing'][key]!r}, or {_AFRESH}."
            )
    before = _earlier_recipe(recipe, saved, stays)
    lanes = {}
    with ThreadPoolExecutor(BATCHES_AHEAD) as pool:
        for lane, lane_state in state.lanes.items():
            # The old window is packed once more to learn which of its pieces have not been drawn.
            drawn = rows_before(state.row, lane, recipe.packing.lanes)
            window = next(
                w for w in lane_windows(before, lane, lane_state, pool) if drawn <= w.end or not w.rows
            )
            undrawn = [
                piece.pointer() for row in window.rows[drawn - window.state.first_row :] for piece in row
            ]
            pending = [*window.after.carried, *undrawn]
            carried = tuple(p._replace(source=stays[p.source], age=0) for p in pending if p.source in stays)
            feeds = [FeedState() for _ in recipe.sources]
            for old, new in stays.items():
                feed = window.after.feeds[old]
                taken = sum(p.length for p in carried if p.source == new)
                feeds[new] = replace(feed, rest=feed.rest and feed.rest._replace(source=new), taken=taken)
            lanes[lane] = LaneState(tuple(feeds), carried)
    return StreamState(0, lanes)


def _earlier_recipe(recipe: Recipe, saved: Fingerprint, stays: dict[int, int]) -> Recipe:
    sources = []
    for old, described in enumerate(saved["sources"]):
        try:
            source = recipe.sources[stays[old]] if old in stays else reopen(described)
            if not same_data(described, describe_source(source, recipe.tokenizer, saved["packing"]["seed"])):
                raise UserError("Its content has changed.")
        except UserError as error:
            raise UserError(
                f"The change of stage must read {described['name']} once more, to find where the other "
                f"sources stand. {error} Restore it, or {_AFRESH}."
            ) from error
        own = {key: described["config"].get(key) for key in ("weight", "overflow")}
        sources.append(replace(source, config=replace(source.config, **own)))
    packing = replace(recipe.packing, **saved["packing"])
    return replace(
        recipe,
        sources=sources,
        packing=packing,
        **{key: saved[key] for key in ("seq_len", "epochs", "stage")},
    )
