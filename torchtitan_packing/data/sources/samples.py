"""Takes records from all over a source, at a cost that does not grow with the source.

Places are spread evenly over the source's bytes. A plain file of lines is read at the place itself. Any other
file has stretches that can be read only from their start: a row group of Parquet, a chunk of a store in a
bucket, or else the whole file. The stretch at each place gives its head, and one stretch is read on, which shows
how far a head is typical.
"""

import io
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

from torchtitan_packing.data.sources.files import DataFile
from torchtitan_packing.data.sources.reading import payload_size
from torchtitan_packing.data.sources.records import ALL_RECORDS, Part, Record, RecordPosition, Shard
from torchtitan_packing.data.sources.source import FileShard, LoaderShard
from torchtitan_packing.data.sources.table_formats import read_row_group, row_groups
from torchtitan_packing.data.sources.text_formats import can_start_at_any_line
from torchtitan_packing.errors import UserError

# What is read. For a token store, the bytes are tokens.
_WHOLE_BYTES = 16 << 20
_PROBES = 128
_PROBE_BYTES = 48 << 10
_HEADS = 32
_HEAD_BYTES = 3 << 19
_DEEP_BYTES = 128 << 20
_DEEP_RECORDS = 1 << 20

# What is kept of that, to be tokenized.
_KEPT_RECORDS = 8192
_KEPT_BYTES = 8 << 20

_THREADS = 16
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples, modulo 1, are spread evenly and have no period.


class Excerpt(NamedTuple):
    file: int
    records: list[Record]
    weight: float
    """The number of the source's records for which each of these stands."""

    extent: tuple[float, float] = (0, 1)
    """Where those begin and end, as shares of the file."""

    offset: int = 0
    """The byte from which the lines of `records` are counted."""

    size: float = 1
    """The bytes of the source for which all of these stand."""

    def times(self, factor: float) -> "Excerpt":
        return self._replace(weight=self.weight * factor, size=self.size * factor)


class Sample(NamedTuple):
    """Stands for a part of a source."""

    excerpts: list[Excerpt]
    head_and_whole: tuple[Excerpt, Excerpt] | None = None
    """If the excerpts are only heads: one stretch as its head shows it, and as it is."""


def take_samples(shards: Sequence[Shard]) -> list[Sample]:
    """The samples together stand for the whole source. They depend on nothing but the files."""
    sizes = {file: shard.size for file, shard in enumerate(shards) if shard.size}
    total = sum(sizes.values())
    with ThreadPoolExecutor(_THREADS) as pool:
        if isinstance(shards[0], LoaderShard) or (total <= _WHOLE_BYTES and len(sizes) <= _PROBES):

            def whole(file: int) -> Excerpt:
                return Excerpt(file, *_thinned(shards[file].records(), sizes[file] / total), size=sizes[file])

            return [Sample(list(pool.map(whole, sizes)))]
        # A byte holds other numbers of tokens in other formats and compressions.
        kinds: dict[object, dict[int, int]] = defaultdict(dict)
        for file, size in sizes.items():
            shard = shards[file]
            kinds[isinstance(shard, FileShard) and (shard.format, shard.file.compression)][file] = size
        samples = []
        for kind in kinds.values():
            samples += _probes(shards, kind, pool) or _heads(shards, kind, pool)
        return samples


@contextmanager
def counting_lines_from(offset: int) -> Iterator[None]:
    """Completes an error about a record whose line in the whole file is not known."""
    try:
        yield
    except UserError as error:
        if not offset:
            raise
        raise UserError(f"{error} (The line is counted from byte {offset:,} of the file.)") from error


def _places(sizes: dict[int, int], count: int) -> list[tuple[int, int]]:
    """A file and a byte in it, from each of `count` equal parts of the files.

    Even steps would meet files of one size all at the same byte.
    """
    files = list(sizes)
    starts = [0, *accumulate(sizes.values())]
    places = []
    for number in range(count):
        place = int((number + (0.5 + number * _GOLDEN) % 1) * starts[-1] / count)
        index = bisect_right(starts, place) - 1
        places.append((files[index], place - starts[index]))
    return places


def _thinned(records: Iterator[Record], share: float) -> tuple[list[Record], float]:
    """An even choice of the records that takes `share` of what may be kept, and the weight of each."""
    kept: list[tuple[float, int, Record]] = []
    rate = 1.0
    kept_size = total_size = 0
    for number, record in enumerate(records):
        size = payload_size(record[3]) + 1
        total_size += size
        if (lot := number * _GOLDEN % 1) < rate:
            kept.append((lot, size, record))
            kept_size += size
            if len(kept) > 1 and (len(kept) > share * _KEPT_RECORDS or kept_size > share * _KEPT_BYTES):
                rate *= 0.75
                kept = [entry for entry in kept if entry[0] < rate]
                kept_size = sum(size for _, size, _ in kept)
    return [record for _, _, record in kept], total_size / max(kept_size, 1)


# Plain files of lines


def _probes(shards: Sequence[Shard], sizes: dict[int, int], pool: Executor) -> list[Sample]:
    """The records that begin near each place. Gives nothing if a file cannot be read so, or no record is met."""
    windows = Counter((file, byte - byte % _PROBE_BYTES) for file, byte in _places(sizes, _PROBES))
    if not all(pool.map(_has_lines, (shards[file] for file in dict(windows.keys())))):
        return []

    def probe(window: tuple[int, int]) -> Excerpt:
        file, start = window
        end = min(start + _PROBE_BYTES, sizes[file])
        offset = max(start - 1, 0)  # The line that this byte is in belongs to the window before.
        records = []
        stop = sizes[file]
        with counting_lines_from(offset):
            # A transform's seed follows the record's number, so the windows need different ones.
            for record in shards[file].records(RecordPosition(offset, offset)):
                if record[1] >= end:
                    stop = record[1]
                    break
                if record[1] >= start:
                    records.append(record)
        kept, weight = _thinned(iter(records), 1 / _PROBES)
        size = stop - records[0][1] if records else 0
        excerpt = Excerpt(file, kept, weight, (start / sizes[file], end / sizes[file]), offset, size)
        return excerpt.times(windows[window] / (end - start))  # A short window is less likely to be met.

    found = list(pool.map(probe, windows))
    if not (covered := sum(excerpt.size for excerpt in found)):
        return []
    scale = sum(sizes.values()) / covered
    return [Sample([excerpt.times(scale) for excerpt in found])]


def _has_lines(shard: Shard) -> bool:
    return isinstance(shard, FileShard) and can_start_at_any_line(shard.file, shard.format, shard.options)


# Files that are read from their start


class _Enough(Exception):
    """Ends a reader at the moment when it has used up its bytes and asks for more."""


@dataclass
class _Meter:
    limit: int
    read: int = 0
    used: int = 0
    """What had been read when the last record came."""

    def check(self) -> None:
        if self.used >= self.limit:
            raise _Enough


class _MeteredStream(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, meter: _Meter) -> None:
        self._stream = stream
        self._meter = meter

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self._meter.check()
        count = self._stream.readinto(buffer)
        self._meter.read += count
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()


@dataclass(frozen=True)
class _MeteredFile(DataFile):
    meter: _Meter = field(kw_only=True)
    buffer_bytes: int = field(kw_only=True)

    @property
    def is_local(self) -> bool:
        """A local file may be mapped, which the meter would not see."""
        return False

    def open_raw(self) -> io.BufferedReader:
        self.meter.read = 0  # A CSV file is opened once more for its header.
        return io.BufferedReader(_MeteredStream(super().open_raw(), self.meter), self.buffer_bytes)


class _Stretch(NamedTuple):
    file: int
    records: Callable[[_Meter], Iterator[Record]]
    extent: tuple[float, float] = (0, 1)
    share_read: float = 1
    """Of its bytes. Parquet's other columns are passed over."""

    @property
    def share(self) -> float:
        return self.extent[1] - self.extent[0]


def _heads(shards: Sequence[Shard], sizes: dict[int, int], pool: Executor) -> list[Sample]:
    @cache
    def stretches(file: int) -> list[_Stretch]:
        return _stretches(shards[file], file)

    def stretch_at(file: int, byte: int) -> _Stretch:
        return next(stretch for stretch in stretches(file) if byte / sizes[file] < stretch.extent[1])

    # A page of Parquet or a batch of Arrow is read whole. If they are huge, fewer heads are read.
    _, first = _read(stretch_at(*_places(sizes, 1)[0]), _HEAD_BYTES, 0)
    count = min(_DEEP_BYTES // (first.read + 1) + 1, _HEADS)
    places = _places(sizes, count)
    files = sizes if len(sizes) <= count else dict(places)
    listed = [stretch for own in pool.map(stretches, files) for stretch in own]
    stands_for: dict[_Stretch, float] = defaultdict(float)
    if len(files) == len(sizes) and len(listed) <= count:
        for stretch in listed:
            stands_for[stretch] = sizes[stretch.file] * stretch.share
    else:
        for place in places:
            stands_for[stretch_at(*place)] += sum(sizes.values()) / count

    complete = []
    partial_heads = {}
    heads = pool.map(partial(_read, limit=_HEAD_BYTES, share=1 / len(stands_for)), stands_for)
    for (stretch, size), (head, meter) in zip(stands_for.items(), heads):
        weighted = head.times(size)
        if meter.used < _HEAD_BYTES:
            complete.append(weighted)
        else:
            partial_heads[stretch] = weighted
    if not partial_heads:
        return [Sample(complete)]
    deep = max(partial_heads, key=stands_for.__getitem__)
    head, _ = _read(deep, _HEAD_BYTES, 1 / 4)
    whole, _ = _read(deep, _DEEP_BYTES, 1 / 2)
    return [Sample(complete), Sample(list(partial_heads.values()), (head, whole))]


def _read(stretch: _Stretch, limit: int, share: float) -> tuple[Excerpt, _Meter]:
    """Reads about `limit` bytes. The excerpt stands for one byte of the file."""
    meter = _Meter(limit)

    def records() -> Iterator[Record]:
        with suppress(_Enough):
            for record in islice(stretch.records(meter), _DEEP_RECORDS):
                meter.used = meter.read
                yield record

    kept, weight = _thinned(records(), share)
    return Excerpt(
        stretch.file, kept, weight * stretch.share_read / max(meter.used, 1), stretch.extent
    ), meter


def _extents(sizes: list[int]) -> list[tuple[float, float]]:
    total = sum(sizes)
    return list(pairwise(edge / total for edge in accumulate(sizes, initial=0)))


def _stretches(shard: Any, file: int) -> list[_Stretch]:
    if hasattr(shard, "chunks"):  # a part of a store in a bucket
        extents = _extents([shard.part.chunk_tokens(chunk) + 1 for chunk in shard.chunks])
        return [
            _Stretch(file, partial(_stored_records, shard, Part(chunk=chunk)), extent)
            for chunk, extent in zip(shard.chunks, extents)
        ]
    if not isinstance(shard, FileShard):
        return [_Stretch(file, partial(_stored_records, shard, ALL_RECORDS))]

    def metered(meter: _Meter) -> DataFile:
        own = shard.file
        # A table's reader seeks, and what a buffer held beyond its last read would be counted twice.
        buffer_bytes = 8 if shard.format in ("parquet", "arrow") else 1 << 10
        return _MeteredFile(own.url, own.size, own.tag, own.pinned, meter=meter, buffer_bytes=buffer_bytes)

    def group_records(group: int, meter: _Meter) -> Iterator[Record]:
        with shard.explaining_errors():
            yield from read_row_group(metered(meter), footer, group, shard.options, shard.all_columns)

    if shard.format == "parquet" and not shard.file.compression:
        with shard.explaining_errors():
            footer, sizes = row_groups(shard.file, shard.options, shard.all_columns)
        if total := sum(sizes):
            return [
                _Stretch(file, partial(group_records, group), extent, total / shard.size)
                for group, extent in enumerate(_extents(sizes))
                if sizes[group]
            ]
    return [_Stretch(file, lambda meter: replace(shard, file=metered(meter)).records())]


def _stored_records(shard: Shard, part: Part, meter: _Meter) -> Iterator[Record]:
    for record in shard.records(part=part):
        meter.read += payload_size(record[3])
        yield record
        meter.check()
