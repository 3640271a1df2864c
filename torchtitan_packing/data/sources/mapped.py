"""Shards over tokens that are mapped into memory. Reading them touches offsets only."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from torchtitan_packing.data.sources.records import Mark, Part, Record, Tokens
from torchtitan_packing.errors import UserError

_CHUNK_RECORDS = 1024


@dataclass(frozen=True)
class MappedArray:
    """An array in a file. It is mapped on first use, and pickles as its path."""

    path: str
    dtype: str
    count: int
    offset: int = 0

    @cached_property
    def _map(self) -> mmap.mmap:
        with open(self.path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    @cached_property
    def array(self) -> np.ndarray:
        return np.frombuffer(
            self._map if self.count else b"", self.dtype, self.count, self.count and self.offset
        )

    def release(self) -> None:
        """Leaves the pages read so far to the page cache, so that the process does not grow with the data."""
        if self.count:
            self._map.madvise(mmap.MADV_DONTNEED)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self.path, self.dtype, self.count, self.offset)


@dataclass(frozen=True)
class MappedShard:
    """Record `i` is the tokens from `bound(first + i)` to `bound(first + i + 1)`."""

    name: str
    first: int
    count: int
    tokens: MappedArray
    labels: MappedArray | None
    bounds: MappedArray
    starts: MappedArray | None = field(default=None, kw_only=True)
    """Where each document begins that is not the first of its record, in rising order."""

    @property
    def size(self) -> int:
        start, end = self.bound(np.array([self.first, self.first + self.count]))
        return int(end - start)

    def bound(self, records: np.ndarray) -> np.ndarray:
        return self.bounds.array[records]

    def records(self, start: Mark, part: Part) -> Iterator[Record]:
        low, high, period = part
        tokens, labels = self.tokens.array, self.labels.array if self.labels else None

        def document(begin: int, end: int) -> Tokens:
            ids = tokens[begin:end]
            return Tokens(ids, ids if labels is None else labels[begin:end])

        stride = period * max(1, _CHUNK_RECORDS // (high - low))
        pattern = (np.arange(0, stride, period)[:, None] + np.arange(low, high)).ravel()
        for base in range(start.record - start.record % period, self.count, stride):
            numbers = base + pattern
            numbers = numbers[(numbers >= start.record) & (numbers < self.count)]
            starts, ends = self.bound(self.first + numbers), self.bound(self.first + numbers + 1)
            if ((starts < 0) | (starts > ends) | (ends > len(tokens))).any():
                raise UserError(f"{self.bounds.path} is damaged: its offsets do not fit {self.tokens.path}.")
            for record, begin, end in zip(numbers.tolist(), starts.tolist(), ends.tolist()):
                if end - begin < 2:
                    yield record, 0, 0, ()
                elif self.starts:
                    inner = self.starts.array[slice(*self.starts.array.searchsorted([begin, end]))]
                    yield record, 0, 0, tuple(document(*span) for span in pairwise([begin, *inner, end]))
                else:
                    yield record, 0, 0, (document(begin, end),)
            for mapped in filter(None, (self.tokens, self.labels, self.bounds, self.starts)):
                mapped.release()
