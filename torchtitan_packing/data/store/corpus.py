"""A source's tokens as one table of records, whether they lie in mapped files or in memory."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, islice, pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from torchtitan_packing.data.documents.held_out import is_held_out
from torchtitan_packing.data.packing.layout import Bounds, Spans
from torchtitan_packing.data.packing.rows import Span, TokenShard
from torchtitan_packing.data.sources.files import DataFile, FileChecksum
from torchtitan_packing.data.sources.records import (
    ALL_RECORDS,
    FIRST_RECORD,
    Part,
    Record,
    RecordPosition,
    Tokens,
)
from torchtitan_packing.errors import UserError
from torchtitan_packing.segments import IGNORE_INDEX

Read = Callable[[slice], np.ndarray]

# These bound the memory that indexing one part of a corpus takes.
_PART_RECORDS = 1 << 21
_PART_TOKENS = 1 << 30

_CHUNK_RECORDS = 1024
_READS_BETWEEN_UNMAPS = 1024
_BYTES_KEPT_MAPPED = 1 << 25


@dataclass(eq=False)
class MappedArray:
    """An array in a file. It is mapped on first use, and pickles without its content."""

    file: DataFile
    dtype: str
    count: int
    offset: int = 0
    _view: np.ndarray | None = field(default=None, init=False, repr=False)

    @property
    def end(self) -> int:
        return self.offset + self.count * np.dtype(self.dtype).itemsize

    @property
    def array(self) -> np.ndarray:
        # This is no cached_property, whose lock a thread could be holding when a DataLoader forks.
        if (view := self._view) is None:
            _MAPS.arrays.append(self)
            data = self.file.map() if self.count else bytes(self.offset)
            view = self._view = np.frombuffer(data, self.dtype, self.count, self.offset)
        return view

    def unmap(self) -> None:
        """The map lives on until the last view of it is gone."""
        self._view = None

    @contextmanager
    def reader(self) -> Iterator[Read]:
        """Gives a function that reads a range of the array without mapping it."""
        width = np.dtype(self.dtype).itemsize

        def read(span: slice) -> np.ndarray:
            stream.seek(self.offset + span.start * width)
            return np.frombuffer(stream.read((span.stop - span.start) * width), self.dtype)

        with self.file.open_raw() as stream:
            yield read

    def check(self) -> None:
        """A check of the size alone, which is cheap enough for every batch."""
        try:
            is_cut = os.stat(self.file.url).st_size < self.file.size
        except OSError:
            is_cut = True
        if is_cut:
            self.file.check()

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self.file, self.dtype, self.count, self.offset)


class _Maps:
    """Unmaps all arrays now and then, so that neither the resident memory nor the number of maps grows."""

    def __init__(self) -> None:
        self.arrays: list[MappedArray] = []
        self._reads = 0

    def count_reads(self, reads: int) -> None:
        self._reads += reads
        if self._reads >= _READS_BETWEEN_UNMAPS:
            self._reads = 0
            if sum(max(mapped.end, 1 << 12) for mapped in self.arrays) > _BYTES_KEPT_MAPPED:
                arrays = self.arrays
                self.arrays = []
                for mapped in arrays:
                    mapped.unmap()


_MAPS = _Maps()


@dataclass(frozen=True, eq=False)
class MappedShard:
    """The records `first` to `first + count` of a store's arrays. It is both a `Shard` and a `TokenShard`."""

    name: str
    first: int
    count: int
    checksum: FileChecksum
    tokens: MappedArray
    offsets: MappedArray
    labels: MappedArray | None = field(default=None, kw_only=True)
    loss_weights: MappedArray | None = field(default=None, kw_only=True)
    starts: MappedArray | None = field(default=None, kw_only=True)
    """Where each document begins that is not the first of its record, in rising order."""

    token_sum: int | None = field(default=None, kw_only=True)
    """The sum of the token ids, if the store records it."""

    @cached_property
    def size(self) -> int:
        start, end = self.offsets_at(np.array([self.first, self.first + self.count]))
        return int(end - start)

    def offsets_at(self, records: np.ndarray) -> np.ndarray:
        return self.offsets.array[records]

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        tokens = self.tokens.array
        return tokens, self.labels.array if self.labels else tokens

    def weights(self) -> np.ndarray | None:
        return self.loss_weights.array if self.loss_weights else None

    def extent(self, record: int) -> list[int]:
        record += self.first
        return self.offsets.array[record : record + 2].tolist()

    def record_offsets(self, start: int, stop: int) -> np.ndarray:
        self.check()
        offsets = self.offsets_at(self.first + np.arange(start, stop + 1))
        _MAPS.count_reads(stop - start)
        if (np.diff(offsets, prepend=0, append=self.tokens.count) < 0).any():
            raise UserError(
                f"{self.offsets.file.name} is damaged: its offsets do not fit {self.tokens.file.name}."
            )
        return offsets

    def inner_starts(self, begin: int, end: int) -> np.ndarray:
        starts = self.starts.array if self.starts else np.empty(0, np.int64)
        return starts[slice(*starts.searchsorted([begin, end]))]

    def origin(self, record: int) -> tuple[str, int, int]:
        return self.name, record, 0

    def file_order(self, records: np.ndarray) -> np.ndarray:
        return np.arange(len(records))

    def text_size(self, begin: int) -> int:
        return 0

    def check(self) -> None:
        for mapped in (self.tokens, self.offsets, self.labels, self.loss_weights, self.starts):
            if mapped:
                mapped.check()

    def records(self, start: RecordPosition = FIRST_RECORD, part: Part = ALL_RECORDS) -> Iterator[Record]:
        """For the stream order, which reads the tokens like any other file."""
        with ExitStack() as stack:
            tokens = stack.enter_context(self.tokens.reader())
            labels = stack.enter_context(self.labels.reader()) if self.labels else None
            weights = stack.enter_context(self.loss_weights.reader()) if self.loss_weights else None
            for first in range(start.record, self.count, _CHUNK_RECORDS):
                offsets = self.record_offsets(first, min(first + _CHUNK_RECORDS, self.count))
                starts = self.inner_starts(offsets[0], offsets[-1])
                yield from stored_records(first, offsets, starts, part, tokens, labels, weights)


def stored_records(
    first: int,
    offsets: np.ndarray,
    starts: np.ndarray,
    part: Part,
    tokens: Read,
    labels: Read | None,
    weights: Read | None,
) -> Iterator[Record]:
    """The records with these offsets, numbered from `first`. `starts` splits a record into several documents."""
    inner = starts.tolist()
    for record, (begin, end) in enumerate(pairwise(offsets.tolist()), first):
        if part.low <= record // part.run * part.step % part.period < part.high:
            edges = [begin, *inner[bisect_right(inner, begin) : bisect_left(inner, end)], end]
            spans = [slice(start, stop) for start, stop in pairwise(edges) if stop - start > 1]
            documents = (
                Tokens(
                    ids := tokens(span),
                    labels(span) if labels else ids,
                    0,
                    weights(span) if weights else None,
                )
                for span in spans
            )
            yield record, 0, 0, tuple(documents)


class Corpus:
    """Numbers the records through all shards. It gives offsets in bulk for indexing, and spans for rows."""

    def __init__(self, shards: Sequence[TokenShard]) -> None:
        self.shards = shards
        self._firsts = [0, *accumulate(shard.count for shard in shards)]
        self.has_labels = any(map(_has_labels, shards))

    def parts(self, shards: range) -> list[range]:
        """The records of some shards, in runs that are indexed apart from each other."""
        first = self._firsts[shards.start]
        records = self._firsts[shards.stop] - self._firsts[shards.start]
        tokens = sum(self.shards[number].size for number in shards)
        count = max(-(-records // _PART_RECORDS), min(-(-tokens // _PART_TOKENS), records))
        return [range(first + records * i // count, first + records * (i + 1) // count) for i in range(count)]

    def bounds(self, part: range) -> Bounds:
        records = [np.zeros(1, np.int64)]
        inner = []
        tokens = 0
        for number in range(self._shard_of(part.start), self._shard_of(part.stop - 1) + 1):
            shard = self.shards[number]
            first = self._firsts[number]
            own = shard.record_offsets(max(part.start - first, 0), min(part.stop - first, shard.count))
            records.append(own[1:] + (tokens - own[0]))
            inner.append(shard.inner_starts(own[0], own[-1]) + (tokens - own[0]))
            tokens += own[-1] - own[0]
        return Bounds(np.concatenate(records), np.sort(np.concatenate(records + inner), kind="stable"))

    def held_out(self, part: range, fraction: float) -> list[int]:
        """The records that `fraction` holds out, counted from the part's start. This reads all their tokens."""
        found: list[int] = []
        if not fraction:
            return found
        for number in range(self._shard_of(part.start), self._shard_of(part.stop - 1) + 1):
            shard = self.shards[number]
            first = self._firsts[number]
            stop = min(part.stop - first, shard.count)
            for start in range(max(part.start - first, 0), stop, _CHUNK_RECORDS):
                offsets = shard.record_offsets(start, min(start + _CHUNK_RECORDS, stop)).tolist()
                tokens, labels = shard.arrays()
                for record, (begin, end) in enumerate(pairwise(offsets), first + start - part.start):
                    own_labels = None if labels is tokens else labels[begin:end]
                    if is_held_out(tokens[begin:end], own_labels, fraction):
                        found.append(record)
        return found

    def conversations(self, part: range, longer_than: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """The documents that have a prompt, longest first: each one's start, and which inputs have a target."""
        if not self.has_labels:
            return
        bounds = self.bounds(part)
        lengths = np.diff(bounds.documents) - 1
        for document in np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths > longer_than)]:
            start = bounds.documents[document]
            record = int(bounds.record_at(start))
            shard, number, _, _ = self.span(part[record])
            first = shard.extent(number)[0] + start - bounds.records[record] + 1
            is_target = shard.arrays()[1][first : first + lengths[document]] != IGNORE_INDEX
            if not is_target.all():
                yield int(start), is_target

    def beginnings(
        self, part: range, bounds: Bounds, spans: Spans
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The `ReadBeginnings` of a part, for sorted spans. It passes over shards of plain text."""
        numbers = np.flatnonzero(np.isin(spans.starts, bounds.documents))
        records = part.start + bounds.record_at(spans.starts[numbers])
        for shard, (first, stop) in zip(self.shards, pairwise(self._firsts)):
            begin, end = records.searchsorted([first, stop])
            if begin == end or not _has_labels(shard):
                continue
            own = numbers[begin:end][shard.file_order(records[begin:end] - first)]
            shard.check()
            _MAPS.count_reads(len(own))
            tokens, labels = shard.arrays()
            record = max(first, part.start)
            starts = spans.starts[own] + shard.extent(record - first)[0] - bounds.records[record - part.start]
            for number, start, size in zip(own.tolist(), starts.tolist(), (spans.lengths[own] + 1).tolist()):
                yield number, tokens[start : start + size], labels[start : start + size]

    def longest_conversation(self) -> int:
        """Its input tokens, or 0 if all documents are plain text."""
        parts = self.parts(range(len(self.shards)))
        return max((len(own) for part in parts for _, own in islice(self.conversations(part), 1)), default=0)

    def count_targets(self) -> int:
        targets = 0
        for shard in filter(attrgetter("count"), self.shards):
            begin = shard.extent(0)[0]
            starts = Corpus([shard]).bounds(range(shard.count)).documents
            is_label = shard.arrays()[1][begin : begin + shard.size] != IGNORE_INDEX
            is_label[starts[starts < shard.size]] = False  # A document's first token is no target.
            targets += int(np.count_nonzero(is_label))
        return targets

    def span(self, record: int, start: int = 0, length: int = 0) -> Span:
        number = bisect_right(self._firsts, record) - 1
        return self.shards[number], record - self._firsts[number], start, length

    def _shard_of(self, record: int) -> int:
        return bisect_right(self._firsts, record) - 1


def _has_labels(shard: TokenShard) -> bool:
    return getattr(shard, "labels", None) is not None


def check_spans(rows: Sequence[Sequence[Span]]) -> None:
    """To be called before the tokens of these rows are read."""
    shards = [span[0] for row in rows for span in row]
    _MAPS.count_reads(len(shards))
    for shard in set(shards):
        shard.check()
