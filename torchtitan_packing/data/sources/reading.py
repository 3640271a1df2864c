"""The order in which a source's records are read, a cursor into that order, and reading ahead in threads.

The order depends on the number of files and of records in each, never on their bytes. So the same texts give
the same rows in any file format, and from a token store.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from itertools import islice, repeat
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
    """What is left of one pass over a list of files. The first `width` files give a record in turn."""

    epoch: int = 0
    files: tuple[FileCursor, ...] = ()
    width: int = 1
    skip: int = 0
    """Records to pass over first."""

    leftovers: tuple[Leftover, ...] = ()
    """If there are any, they are read in place of `files`."""

    def skipping(self, records: int) -> "Cursor":
        return replace(self, skip=self.skip + records)


def seeded(*key: int | str) -> np.random.RandomState:
    """This uses `RandomState`, because numpy promises that its numbers never change, and `Generator` does not."""
    return np.random.RandomState(np.frombuffer(hashlib.sha256(repr(key).encode()).digest(), "<u4"))


def lane_share(files: range, lane: int, lanes: int, turn: int = 0) -> list[FileCursor]:
    """Each lane gets whole files. Leftover files are split between the lanes record by record.

    `turn` rotates which lane gets which records of the leftover files.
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


def read_batches(shards: Sequence[Shard], cursor: Cursor) -> Iterator[tuple[Cursor, Batch]]:
    """The records from `cursor` to the end of its pass, in batches. Each comes with the cursor at its start."""
    turns: deque[tuple[FileCursor, Record, Iterator[Record]]] = deque()
    # The next files are opened early. That costs a plain file nothing, and lets a store in a bucket fetch ahead.
    upcoming = (shards[entry.file].records(entry.position, entry.part) for entry in cursor.files)
    ahead: deque[Iterator[Record]] = deque()
    begun = 0

    def open_files() -> None:
        nonlocal begun
        while len(turns) < cursor.width and begun < len(cursor.files):
            ahead.extend(islice(upcoming, cursor.width + 1 - len(ahead)))
            entry = cursor.files[begun]
            records = ahead.popleft()
            begun = begun + 1
            if head := next(records, None):
                turns.append((entry, head, records))

    def take(most_records: int) -> Batch:
        batch: Batch = []
        size = 0
        while turns and len(batch) < most_records and size < _BATCH_BYTES:
            entry, record, records = turns.popleft()
            batch.append((entry.file, record))
            size += payload_size(record[3])
            if head := next(records, None):
                turns.append((entry, head, records))
            else:
                open_files()
        return batch

    open_files()
    skip = cursor.skip
    while turns and skip:
        skip -= len(take(skip))
    while turns:
        opened = [entry._replace(position=RecordPosition(*head[:3])) for entry, head, _ in turns]
        yield Cursor(cursor.epoch, (*opened, *cursor.files[begun:]), cursor.width), take(_BATCH_RECORDS)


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
