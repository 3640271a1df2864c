"""Takes up the dataset state of torchtitan's own loader.

That state counts the records read, and holds the tokens that were read and not yet trained on. Those tokens are
the tail of the last records, so they are found by their length.
"""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from torchtitan_packing.data.order.dealing import epoch_cursor
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.start import describe, start_state
from torchtitan_packing.data.order.state import FeedState, LoaderState
from torchtitan_packing.data.sources.reading import Cursor, FileCursor, Leftover, read_batches
from torchtitan_packing.data.sources.records import BrokenRecord, Record, RecordPosition
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)


class _Place(NamedTuple):
    """Where one rank stood: after a number of whole files, and of records behind them."""

    epoch: int
    files: int
    records: int

    def cursor(self, source: Source) -> Cursor:
        files = tuple(map(FileCursor, range(self.files, len(source.shards))))
        return Cursor(self.epoch, files, skip=self.records)


def dataset_states(loader: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The dataset's state in that of a `StatefulDataLoader`, or each worker's where it had workers."""
    parts = loader["_snapshot"]["_worker_snapshots"].values() if "_snapshot" in loader else [loader]
    return [part["dataset_state"] for part in parts]


def from_torchtitan(data: OpenData, states: Sequence[Mapping[str, Any]]) -> LoaderState:
    """`states` has each torchtitan rank's dataset state. The source is streamed, as torchtitan streamed it."""
    places = [_place(state) for state in states]
    source = data.sources[0]
    lanes = data.packing.lanes or 1
    if len(data.sources) > 1 or data.packing.order == "global":
        feeds = None
        outcome = "A mix, or the global order, has no such place, so the data starts at its beginning."
    elif len(states) == 1 and lanes == 1:
        # With byte offsets in the cursor, later resumes need not count the records again.
        cursor = places[0].cursor(source)
        buffer = list(states[0]["token_buffer"])
        cursor = next(read_batches(source.shards, cursor), (cursor,))[0]
        leftovers = _buffered_pieces(data, places[0], buffer.copy())
        feeds = [(Cursor(cursor.epoch, leftovers=leftovers or ()), cursor)]
        outcome = ""
        if leftovers is None:
            outcome = (
                f"The {len(buffer)} tokens in torchtitan's buffer are not the end of the records before its "
                "cursor (another tokenizer or data?), and are passed over. The data goes on at the next record."
            )
    else:
        files, records = _read_in_all(places, states[0], len(source.shards))
        stage = start_state(replace(data, packing=replace(data.packing, lanes=lanes))).stage
        cursors = (epoch_cursor(stage, source, places[0].epoch, lane) for lane in range(lanes))
        feeds = [(replace(own, taken=files // lanes, skip=records // lanes),) for own in cursors]  # type: ignore[misc]
        outcome = (
            f"That needs one rank and one lane. The data goes on after {files} files and {records} records of "
            "its own order, as much as torchtitan had read. Some records may come a second time, and as many "
            f"wait for the next epoch, as do "
            f"{sum(len(state['token_buffer']) for state in states)} buffered tokens."
        )
    if outcome:
        logger.warning("torchtitan's place in %s cannot be taken up exactly. %s", source.name, outcome)
    else:
        logger.info("The data goes on exactly where torchtitan stopped in %s.", source.name)
    if feeds is None:
        return start_state(data)
    own = tuple(FeedState(queued=queued, next_epoch=places[0].epoch + 1) for queued in feeds)
    return start_state(data, [replace(describe(data, source, 1.0, "stream"), feeds=own)])


def _read_in_all(places: list[_Place], first_state: Mapping[str, Any], file_count: int) -> tuple[int, int]:
    """The whole files, and the records behind them, that all of torchtitan's ranks have read together."""
    first = places[0]
    records = sum(place.records for place in places)
    if "StepExamplesIterable" in str(first_state.get("data")):
        return first.files, records  # The ranks take turns at each file's records, and count their own.
    if "data" in first_state and file_count % len(places):
        return first.files, first.records  # The same under datasets 4.7, where each rank counts all records.
    return sum(place.files for place in places), records


def _place(state: Mapping[str, Any]) -> _Place:
    if "sample_idx" in state:
        return _Place(0, 0, state["sample_idx"])
    node = state.get("data")
    extra = 0
    while isinstance(node, dict) and "shard_idx" not in node:
        if node.get("previous_state"):  # a batching reader: its place before the batch, and the records since
            extra += node["num_chunks_since_previous_state"]
            node = node["previous_state"]
        else:
            node = node.get("examples_iterable", node.get("ex_iterable"))
    if not isinstance(node, dict):
        raise UserError(
            "torchtitan's dataset state has neither sample_idx nor a known form of data. Start the data afresh "
            "with --checkpoint.exclude_from_loading dataloader."
        )
    return _Place(state["data"].get("epoch", 0), node["shard_idx"], node["shard_example_idx"] + extra)


def _records_before(source: Source, place: _Place, most: int) -> Iterator[tuple[int, Record]]:
    """Up to `most` records of each file, backwards from `place`, and on round the end of the data."""
    batches = read_batches(source.shards, place._replace(records=0).cursor(source))
    entries = (entry for _, batch in batches for entry in batch)
    yield from reversed(deque(islice(entries, place.records), most))
    for back in range(1, len(source.shards) + 1):
        file = (place.files - back) % len(source.shards)
        yield from ((file, record) for record in reversed(deque(source.shards[file].records(), most)))


def _buffered_pieces(data: OpenData, place: _Place, buffer: list[int]) -> tuple[Leftover, ...] | None:
    """None if the buffer is not the tail of the records before `place`."""
    encoder = data.encoder(data.sources[0])
    records = _records_before(data.sources[0], place, len(buffer))
    leftovers: deque[Leftover] = deque()
    while buffer:
        entry = next(records, None)
        if entry is None or isinstance(result := encoder.encode([entry])[0], BrokenRecord):
            return None
        ids = result[0].ids.tolist() if len(result) == 1 else []
        held = ids or data.tokenizer.encode("", add_bos=True, add_eos=True)  # torchtitan keeps empty texts
        count = min(len(held), len(buffer))
        if held[-count:] != buffer[-count:]:
            return None
        del buffer[-count:]
        if ids and count > 1:
            file, record = entry
            leftovers.appendleft(Leftover(file, RecordPosition(*record[:3]), 0, len(ids) - count, count - 1))
    return tuple(leftovers)
