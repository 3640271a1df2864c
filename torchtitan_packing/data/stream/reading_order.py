"""The order in which a lane reads a source's records, and a cursor into it.

The order depends on the number of files and of records in each, never on bytes. So the same texts
give the same rows in any format, and from a token store.
"""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.records import Batch, Mark, Part, Record, Shard

# Large enough to keep all cores busy in the tokenizer, small enough to read little past a window.
_BATCH_RECORDS = 512
_BATCH_BYTES = 1 << 18


@dataclass(frozen=True)
class Cursor:
    """A place in the order: `skip` records after the point that the other fields give."""

    epoch: int = 0
    files_begun: int = 0
    open_files: tuple[tuple[int, Mark], ...] = ()
    """Each file in use and its next record, in the order of their turns."""

    skip: int = 0


def seeded(*key: int | str) -> np.random.RandomState:
    """`RandomState`, because numpy promises that its numbers never change, and `Generator` does not."""
    return np.random.RandomState(np.frombuffer(hashlib.sha256(repr(key).encode()).digest(), "<u4"))


def lane_parts(files: int, lane: int, lanes: int) -> dict[int, Part]:
    """Whole files are dealt in turn. The files left over are shared out by record, evenly."""
    spare = files % lanes
    parts = dict.fromkeys(range(lane, files - spare, lanes), Part())
    low, high = lane * spare, (lane + 1) * spare  # of spare * lanes equal shares
    for file in range(low // lanes, -(-high // lanes)):
        parts[files - spare + file] = Part(max(low - file * lanes, 0), min(high - file * lanes, lanes), lanes)
    return parts


def read_epoch(
    shards: Sequence[Shard], packing: PackingConfig, lane: int, cursor: Cursor
) -> Iterator[tuple[Cursor, Batch]]:
    """The rest of the cursor's epoch in batches, each with the cursor at its start."""
    parts = lane_parts(len(shards), lane, packing.lanes)
    order = list(parts)
    if packing.shuffle:
        order = [order[i] for i in seeded("files", packing.seed, cursor.epoch, lane).permutation(len(order))]
    width = packing.shuffle_files if packing.shuffle else 1
    turns: deque[tuple[int, Record, Iterator[Record]]] = deque()
    begun, skip = cursor.files_begun, cursor.skip

    def open_file(file: int, start: Mark) -> None:
        records = shards[file].records(start, parts[file])
        if head := next(records, None):
            turns.append((file, head, records))

    def fill_turns() -> None:
        nonlocal begun
        while len(turns) < width and begun < len(order):
            begun += 1
            open_file(order[begun - 1], Mark())

    for file, mark in cursor.open_files:
        open_file(file, mark)
    fill_turns()
    while turns:
        start = Cursor(cursor.epoch, begun, tuple((file, Mark(*head[:3])) for file, head, _ in turns))
        batch: Batch = []
        size = 0
        while turns and len(batch) < _BATCH_RECORDS and size < _BATCH_BYTES:
            file, record, records = turns.popleft()
            batch.append((file, record))
            if type(payload := record[3]) is not tuple:
                size += payload_size(payload)
            if head := next(records, None):
                turns.append((file, head, records))
            else:
                fill_turns()
        if skip < len(batch):
            yield Cursor(start.epoch, start.files_begun, start.open_files, skip), batch[skip:]
        skip = max(0, skip - len(batch))


def payload_size(payload: object) -> int:
    values = payload.values() if isinstance(payload, dict) else [payload]
    return sum(len(value) for value in values if isinstance(value, bytes | str | list))
