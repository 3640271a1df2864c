"""Estimates how much each file of a source holds, from samples of a few of them.

The estimates decide a new run's rows, so they use whole numbers and nothing but the files' bytes. A poor one
costs balance between the lanes, and never a record.
"""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from statistics import median_low
from typing import Any, NamedTuple

from torchtitan_packing.data.sources.files import DECOMPRESSORS, UNPACKING_ERRORS, DataFile
from torchtitan_packing.data.sources.records import Shard
from torchtitan_packing.data.sources.source import Deal, FileShard, Source
from torchtitan_packing.data.sources.table_formats import arrow_batches, unpacked_size
from torchtitan_packing.data.sources.text_formats import has_a_record_in_each_line
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import StorageError

_LARGEST_FILES = 24
_OTHER_FILES = 8
_WINDOWS = 4
_WINDOW_BYTES = 1 << 16
_PACKED_BYTES = 1 << 19  # more than a block of bzip2, which unpacks only as a whole
_MOST_UNPACKED_BYTES = 1 << 24
_NOISE = Fraction(5, 4)  # A sample that is nearer than this to the other files' counts as one of them.
_THREADS = 8


class Amount(NamedTuple):
    size: int
    """In unpacked bytes, or in tokens."""

    records: int
    is_exact: bool = False


def deal_of(source: Source) -> Deal:
    """The source's deal, with the amounts of all its files."""
    deal = source.deal
    known = len(deal.sizes)
    if deal.first_epoch is None or known >= len(source.shards) or source.is_chunked:
        return deal
    if "deal" not in source.memo:
        sizes, records, _ = zip(*amounts(source.shards[known:]))
        source.memo["deal"] = replace(deal, sizes=deal.sizes + sizes, records=deal.records + records)
    return source.memo["deal"]


def amounts(shards: Sequence[Shard]) -> list[Amount]:
    """Each is at least 1. Where a size is not known, all files count as equal."""
    if any(shard.size < 0 for shard in shards):
        return [Amount(1, 1)] * len(shards)
    found = [Amount(shard.size, getattr(shard, "count", shard.size)) for shard in shards]
    kinds: dict[tuple[str, str | None], dict[int, FileShard]] = defaultdict(dict)
    for number, shard in enumerate(shards):
        if isinstance(shard, FileShard) and shard.size:
            kinds[shard.format, shard.file.compression][number] = shard
    for kind in kinds.values():
        for number, amount in zip(kind, _amounts_of_kind(list(kind.values()))):
            found[number] = amount
    return [Amount(max(size, 1), max(records, 1)) for size, records, _ in found]


def _amounts_of_kind(shards: Sequence[FileShard]) -> list[Amount]:
    """A file without a sample is taken to hold as much in a byte as is typical of its format and compression."""
    by_size = sorted(range(len(shards)), key=lambda number: -shards[number].size)
    others = sorted(by_size[_LARGEST_FILES:])
    chosen = by_size[:_LARGEST_FILES] + others[:: len(others) // _OTHER_FILES + 1]
    with ThreadPoolExecutor(_THREADS) as pool:
        taken = pool.map(_sample, [shards[number] for number in chosen])
        samples = {number: sample for number, sample in zip(chosen, taken) if sample}
    if not samples:
        return [Amount(shard.size, shard.size) for shard in shards]

    def estimates(name: str) -> list[int]:
        own = {number: getattr(sample, name) for number, sample in samples.items()}
        typical = median_low(Fraction(amount, shards[number].size) for number, amount in own.items())
        found = [shard.size * typical.numerator // typical.denominator for shard in shards]
        for number, amount in own.items():
            if samples[number].is_exact or not found[number] / _NOISE < amount < found[number] * _NOISE:
                found[number] = amount
        return found

    return list(map(Amount, estimates("size"), estimates("records")))


def _sample(shard: FileShard) -> Amount | None:
    """None if the file gives none. A failed read is an error, since all ranks must get the same estimates."""
    if "amount" not in shard.memo:
        if shard.file.compression:
            shard.memo["amount"] = _with_records(shard, *_of_packed(shard.file, shard.file.compression))
        elif shard.format == "parquet":
            shard.memo["amount"] = _of_parquet(shard)
        elif shard.format == "arrow":
            shard.memo["amount"] = _of_arrow(shard)
        else:
            shard.memo["amount"] = _with_records(shard, *_of_plain(shard.file))
    return shard.memo["amount"]


def _of_plain(file: DataFile) -> tuple[Amount, bytes]:
    """Counts lines as records, and also returns the file's head."""
    with file.open_raw() as stream:
        head = stream.read(_WINDOWS * _WINDOW_BYTES)
        if file.size == len(head):
            return Amount(file.size, head.count(b"\n"), is_exact=True), head
        lines = 0
        for window in range(_WINDOWS):
            stream.seek((file.size - _WINDOW_BYTES) * (2 * window + 1) // (2 * _WINDOWS))
            lines += stream.read(_WINDOW_BYTES).count(b"\n")
    return Amount(file.size, max(lines, 1) * file.size // (_WINDOWS * _WINDOW_BYTES)), head


def _of_packed(file: DataFile, compression: str) -> tuple[Amount, bytes]:
    """Counts lines as records, and also returns the head of the unpacked file."""
    with file.open_raw() as stream:
        packed = stream.read(_PACKED_BYTES)
    head = b""
    size = 0
    lines = 0
    # The sample ends in the middle of the stream. Damage is reported when training reaches it.
    with suppress(EOFError, OSError, *UNPACKING_ERRORS):
        unpacked = DECOMPRESSORS[compression](io.BytesIO(packed))
        while size < _MOST_UNPACKED_BYTES and (data := unpacked.read1(_WINDOW_BYTES)):
            data = data[: _MOST_UNPACKED_BYTES - size]
            head += data[: _WINDOWS * _WINDOW_BYTES - len(head)]
            size += len(data)
            lines += data.count(b"\n")
    size = size * file.size // len(packed)
    return Amount(size or file.size, max(lines, 1) * file.size // len(packed), len(packed) == file.size), head


@dataclass(frozen=True)
class _Head(DataFile):
    """Stands for a file, and ends after its first unpacked bytes."""

    unpacked: bytes = field(kw_only=True)

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[Any]:
        yield io.BytesIO(self.unpacked[offset:])


def _with_records(shard: FileShard, by_lines: Amount, head: bytes) -> Amount:
    """Where a line is not a record, the format's reader counts those of the head."""
    if shard.format in ("parquet", "arrow") or has_a_record_in_each_line(head, shard.format, shard.options):
        return by_lines
    records = 0
    try:
        for _ in replace(shard, file=_Head(shard.file.url, shard.size, unpacked=head)).records():
            records += 1
    except StorageError:
        raise
    except UserError:  # The head ends in the middle of a record.
        pass
    return by_lines._replace(records=max(records, 1) * by_lines.size // max(len(head), 1))


def _of_parquet(shard: FileShard) -> Amount | None:
    """The file ends with its footer, the footer's length, and four letters."""
    from pyarrow.parquet import read_metadata

    with shard.file.open_raw() as stream:
        stream.seek(max(shard.size - 8, 0))
        end = stream.read()
        length = int.from_bytes(end[:4], "little") if end.endswith(b"PAR1") else 0
        stream.seek(max(shard.size - 8 - length, 0))
        footer = stream.read()
    with suppress(ValueError, OSError):
        metadata = read_metadata(io.BytesIO(footer))
        return Amount(unpacked_size(metadata, shard.options, shard.all_columns), metadata.num_rows, True)
    return None


class _ArrowStream(io.BufferedReader):
    """Counts what pyarrow reads, which is a whole batch at a time, and tells a failed read from damage."""

    count = 0
    has_failed = False

    def read(self, size: int | None = -1) -> bytes:
        if size and size > _MOST_UNPACKED_BYTES:
            raise ValueError("The batch is too large for a sample.")
        self.has_failed = True
        data = super().read(size)
        self.has_failed = False
        self.count += len(data)
        return data


def _of_arrow(shard: FileShard) -> Amount | None:
    """Judges by the first batches, which may be compressed."""
    size = 0
    records = 0
    with _ArrowStream(shard.file.open_raw()) as stream:
        stream.peek()
        try:
            batches = arrow_batches(stream, shard.options, shard.all_columns)
            stream.count = 0
            for batch in batches:
                size += batch.nbytes
                records += len(batch)
                if stream.count >= _PACKED_BYTES:
                    return Amount(size * shard.size // stream.count, records * shard.size // stream.count)
        except (ValueError, OSError):
            if stream.has_failed:
                raise
            return None
    return Amount(size, records, is_exact=True)
