"""The order in which a source's records are read, a cursor into that order, and reading ahead in threads.

From a cursor on, the order depends on the number of records in each file, never on their bytes. So a cursor
into a text also holds for the text's token store.
"""

import hashlib
import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from itertools import chain, count, islice, repeat
from typing import NamedTuple, TypeVar

import numpy as np

from torchtitan_packing.data.sources.records import (
    ALL_RECORDS,
    FIRST_RECORD,
    Batch,
    Part,
    Record,
    RecordPosition,
    Shard,
)

T = TypeVar("T")
R = TypeVar("R")

# Large enough to keep all cores busy in the tokenizer, small enough to read little past a block.
_BATCH_RECORDS = 512
_BATCH_BYTES = 1 << 18


class FileCursor(NamedTuple):
    """The records that are still to be read from one file."""

    file: int
    part: Part = ALL_RECORDS
    position: RecordPosition = FIRST_RECORD
    interval: int = 0
    wait: int = 0
    """Of the open files, the one whose wait is over first gives the next record, and then waits `interval`.

    Files whose waits end together take turns.
    """


@dataclass(frozen=True)
class Hand:
    """Names the files that one lane is dealt in one epoch. `hands.py` computes them."""

    key: str | None
    """The key of the shuffle, if there is one."""

    lane: int
    lanes: int
    groups: tuple[int, int]
    """The range of the source's `file_groups` that is dealt."""


class Leftover(NamedTuple):
    """A piece of a document that an earlier release, or torchtitan, had read and not yet trained on."""

    file: int
    position: RecordPosition
    document: int
    """Which of the record's documents it is in."""

    start: int
    length: int


@dataclass(frozen=True)
class Cursor:
    """What is left of one pass over a list of files. The first `width` files are read side by side."""

    epoch: int = 0
    files: tuple[FileCursor, ...] = ()
    width: int = 1
    skip: int = 0
    """Records to pass over first."""

    leftovers: tuple[Leftover, ...] = ()
    """If there are any, they are read in place of `files`."""

    hand: Hand | None = None
    taken: int = 0
    """After `files` come those of the `hand`, without the first `taken`."""

    def skipping(self, records: int) -> "Cursor":
        return replace(self, skip=self.skip + records)


def seeded(*key: int | str) -> np.random.RandomState:
    """This uses `RandomState`, because numpy promises that its numbers never change, and `Generator` does not."""
    return np.random.RandomState(np.frombuffer(hashlib.sha256(repr(key).encode()).digest(), "<u4"))


def lane_share(files: range, lane: int, lanes: int, turn: int = 0) -> list[FileCursor]:
    """The deal of earlier releases, which is kept for the epochs that they began.

    Each lane gets equally many whole files. Leftover files are split between the lanes record by record, and
    `turn` rotates which lane gets which of those records.
    """
    spare = len(files) % lanes
    whole = len(files) - spare
    share = [FileCursor(file) for file in files[lane:whole:lanes]]
    low = (lane + turn) % lanes * spare  # of spare * lanes equal slices
    high = low + spare
    for file in range(low // lanes, -(-high // lanes)):
        part = Part(max(low - file * lanes, 0), min(high - file * lanes, lanes), lanes)
        share.append(FileCursor(files[whole + file], part))
    return share


def shuffled_files(files: list[FileCursor], seed: int, epoch: int, lane: int) -> list[FileCursor]:
    if len(files) < 2:
        return files
    return [files[i] for i in seeded("files", seed, epoch, lane).permutation(len(files))]


def read_batches(
    shards: Sequence[Shard], cursor: Cursor, dealt: Sequence[FileCursor] = ()
) -> Iterator[tuple[Cursor, Batch]]:
    """The records from `cursor` to the end of its pass, in batches. Each comes with the cursor at its start.

    `dealt` are the files of the cursor's hand.
    """
    # A heap of the open files: when each is due, its place among those due then, and its next record.
    turns: list[tuple[int, int, FileCursor, Record, Iterator[Record]]] = []
    places = count()
    entries = chain(cursor.files, (dealt[number] for number in range(cursor.taken, len(dealt))))
    # The next files are opened early. That costs a plain file nothing, and lets a store in a bucket fetch ahead.
    upcoming = ((entry, shards[entry.file].records(entry.position, entry.part)) for entry in entries)
    ahead: deque[tuple[FileCursor, Iterator[Record]]] = deque()
    begun = 0

    def open_files(now: int) -> None:
        nonlocal begun
        while len(turns) < cursor.width:
            ahead.extend(islice(upcoming, cursor.width + 1 - len(ahead)))
            if not ahead:
                return
            entry, records = ahead.popleft()
            begun = begun + 1
            if head := next(records, None):
                heapq.heappush(turns, (now + entry.wait, next(places), entry, head, records))

    def take(most_records: int) -> Batch:
        batch: Batch = []
        size = 0
        while turns and len(batch) < most_records and size < _BATCH_BYTES:
            due, _, entry, record, records = turns[0]
            batch.append((entry.file, record))
            size += payload_size(record[3])
            if head := next(records, None):
                heapq.heapreplace(turns, (due + entry.interval, next(places), entry, head, records))
            else:
                heapq.heappop(turns)
                open_files(due)
        return batch

    open_files(0)
    skip = cursor.skip
    while turns and skip:
        skip -= len(take(skip))
    while turns:
        opened = [
            entry._replace(position=RecordPosition(*head[:3]), wait=due - turns[0][0])
            for due, _, entry, head, _ in sorted(turns)
        ]
        taken = cursor.taken + max(begun - len(cursor.files), 0)
        yield (
            replace(cursor, files=(*opened, *cursor.files[begun:]), skip=0, taken=taken),
            take(_BATCH_RECORDS),
        )


def payload_size(payload: object) -> int:
    if type(payload) is bytes:
        return len(payload)
    if type(payload) is tuple:  # the documents of a token store
        return sum(len(document.ids) for document in payload)
    values = payload.values() if isinstance(payload, dict) else [payload]
    return sum(len(value) for value in values if isinstance(value, bytes | str | list))


def map_ahead(function: Callable[[T], R], items: Iterable[T], pool: Executor, depth: int) -> Iterator[R]:
    """Like `map`, with `depth` calls under way. An error reaches the consumer in its item's turn."""
    pending: deque[Future[R]] = deque()
    try:
        for future in _submitted(function, items, pool):
            pending.append(future)
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def _submitted(function: Callable[[T], R], items: Iterable[T], pool: Executor) -> Iterator[Future[R]]:
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:
        failed: Future[R] = Future()
        failed.set_exception(error)
        yield failed


def read_ahead(items: Iterator[T], pool: Executor, depth: int, chunk: int = 1) -> Iterator[T]:
    """`pool` must have one thread, which keeps the order. Small items are best handed over in chunks."""

    def take(_: None) -> tuple[list[T], Exception | None]:
        taken: list[T] = []
        try:
            taken.extend(islice(items, chunk))
        except Exception as error:
            return taken, error
        return taken, None

    for taken, error in map_ahead(take, repeat(None), pool, depth):
        yield from taken
        if error:
            raise error
        if len(taken) < chunk:
            return
