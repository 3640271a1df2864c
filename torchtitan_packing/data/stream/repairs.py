"""Files that have changed since a state was saved, where the run can go on as if they had always been so."""

from typing import NamedTuple

from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.stream.fingerprint import Fingerprint, changed_files, facts_of, location
from torchtitan_packing.data.stream.lineage import as_if, earlier_recipe, matches
from torchtitan_packing.data.stream.reading_order import Cursor, lane_files, settled
from torchtitan_packing.data.stream.stages import last_window
from torchtitan_packing.data.stream.state import StreamState
from torchtitan_packing.errors import UserError


class Repair(NamedTuple):
    source: int
    """Its number now."""

    files: list[int]
    all_grew: bool
    """As a file does that was cut short. Any other change could be an accident, and waits for a new stage."""


def repairs(recipe: Recipe, state: StreamState, saved: Fingerprint, now: Fingerprint) -> dict[int, Repair]:
    """By old number, the sources with changed files of which none was read to its end."""
    found, stays = {}, matches(saved, now)
    for old, a in ((old, a) for old, a in enumerate(saved["sources"]) if old not in stays):
        for new, b in enumerate(now["sources"]):
            in_place = location(a["config"]) == location(b["config"]) and a["names"] == b["names"]
            if in_place and a["reading"].items() <= b["reading"].items() and (files := changed_files(a, b)):
                was, now_is = facts_of(a), facts_of(b)
                pairs = [(was[file], now_is[file]) for file in files]
                # With no file as it was, and none that starts as it did, this is other data.
                if len(files) < a["files"] or any(x.head and x.head == y.head for x, y in pairs):
                    found[old] = Repair(new, files, all(y.size > x.size for x, y in pairs))
    if not found:
        return {}
    repaired = as_if(saved, now, {old: repair.source for old, repair in found.items()})
    before = earlier_recipe(recipe, repaired, matches(repaired, now))
    return {
        old: repair
        for old, repair in found.items()
        if all(_unfinished(before, state, lane, old, repair.files) for lane in state.lanes)
    }


def _unfinished(recipe: Recipe, state: StreamState, lane: int, source: int, files: list[int]) -> bool:
    """Whether the lane's window comes out as it did, and leaves each of `files` before its end."""
    start = state.lanes[lane].feeds[source].cursor
    if not any(lane_files(recipe, source, lane, cursor).keys() & files for cursor in (Cursor(), start)):
        return True
    if state.lanes[lane].check is not None:
        try:
            start = last_window(recipe, state, lane)[0].after.feeds[source].cursor
        except UserError:
            return False
    cursor = settled(recipe, source, lane, start)
    begun = list(lane_files(recipe, source, lane, cursor))[: cursor.files_begun]
    return not cursor.epoch and (set(begun) - dict(cursor.open_files).keys()).isdisjoint(files)
