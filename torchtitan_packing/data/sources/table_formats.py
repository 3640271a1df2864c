"""Readers of Parquet and Arrow files. They resume by record number."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchtitan_packing.data.sources.columns import columns_to_read
from torchtitan_packing.data.sources.files import DataFile
from torchtitan_packing.data.sources.records import Record, RecordPosition, place, too_large
from torchtitan_packing.data.sources.settings import ReadOptions

_BATCH_RECORDS = 128
_BATCH_BYTES = 1 << 24
_SAMPLED_BATCH_RECORDS = 32


def read_parquet(
    file: DataFile, start: RecordPosition, options: ReadOptions, all_columns: bool
) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    with file.open() as stream:
        parquet = ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns = _columns(parquet.schema_arrow.names, options, all_columns)
        first = 0
        for group in range(parquet.num_row_groups):
            count = parquet.metadata.row_group(group).num_rows
            if first + count > start.record:
                size = _batch_records(parquet.metadata.row_group(group), first, columns, file, options)
                batches = parquet.iter_batches(size, [group], columns, use_threads=False)
                yield from _records(batches, first, start, file, options, all_columns)
            first += count


def row_groups(file: DataFile, options: ReadOptions, all_columns: bool) -> tuple[Any, list[int]]:
    """A Parquet file's footer, and the bytes that are read of each of its row groups."""
    from pyarrow.parquet import ParquetFile

    with file.open() as stream:
        parquet = ParquetFile(stream)
    columns = _columns(parquet.schema_arrow.names, options, all_columns)
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    sizes = [sum(chunk.total_compressed_size for chunk in _chunks(group, columns)) for group in groups]
    return parquet.metadata, sizes


def read_row_group(
    file: DataFile, footer: Any, group: int, options: ReadOptions, all_columns: bool
) -> Iterator[Record]:
    """For a sample. It reads hardly further than the page of the record that it gives."""
    from pyarrow.parquet import ParquetFile

    with file.open() as stream:
        parquet = ParquetFile(stream, metadata=footer, buffer_size=1 << 10, pre_buffer=False)
        columns = _columns(parquet.schema_arrow.names, options, all_columns)
        first = sum(footer.row_group(earlier).num_rows for earlier in range(group))
        size = _batch_records(footer.row_group(group), first, columns, file, options)
        batches = parquet.iter_batches(min(size, _SAMPLED_BATCH_RECORDS), [group], columns, use_threads=False)
        yield from _records(batches, first, RecordPosition(), file, options, all_columns)


def read_arrow(
    file: DataFile, start: RecordPosition, options: ReadOptions, all_columns: bool
) -> Iterator[Record]:
    with file.open() as stream:
        mapped = file.map() if file.is_local and not file.compression else None
        batches = arrow_batches(stream, options, all_columns, mapped)
        yield from _records(batches, 0, start, file, options, all_columns)


def arrow_batches(stream: Any, options: ReadOptions, all_columns: bool, mapped: Any = None) -> Iterator[Any]:
    """The columns that are read, of both of Arrow's forms: the file, and the stream that `datasets` saves."""
    import pyarrow

    source = stream if mapped is None else mapped
    if stream.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pyarrow.ipc.open_stream(source)
    columns = _columns(reader.schema.names, options, all_columns)
    return (batch.select(columns) for batch in batches)


def unpacked_size(footer: Any, options: ReadOptions, all_columns: bool) -> int:
    """The bytes of the columns that are read of a Parquet file."""
    columns = _columns(footer.schema.to_arrow_schema().names, options, all_columns)
    groups = map(footer.row_group, range(footer.num_row_groups))
    return sum(chunk.total_uncompressed_size for group in groups for chunk in _chunks(group, columns))


def _columns(names: list[str], options: ReadOptions, all_columns: bool) -> list[str]:
    return names if all_columns else columns_to_read(names, options)


def _chunks(group: Any, columns: list[str]) -> list[Any]:
    chunks = map(group.column, range(group.num_columns))
    return [chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in columns]


def _batch_records(group: Any, first: int, columns: list[str], file: DataFile, options: ReadOptions) -> int:
    """How many records to unpack at a time. A page is unpacked whole, so the footer's sizes are heeded first."""
    unpacked = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in _chunks(group, columns))
    mean = unpacked // max(group.num_rows, 1)
    if mean > 2 * options.max_record_mb << 20:
        where = f"{file.name}, among records {first + 1} to {first + group.num_rows}"
        raise too_large(where, options.max_record_mb)
    return min(_BATCH_BYTES // (mean + 1) + 1, _BATCH_RECORDS)


def _records(
    batches: Iterable[Any],
    first: int,
    start: RecordPosition,
    file: DataFile,
    options: ReadOptions,
    keep_nulls: bool,
) -> Iterator[Record]:
    limit = options.max_record_mb << 20
    for batch in batches:
        # A slice of these types counts the buffers that all rows share.
        shared = re.search("_view|dictionary<", str(batch.schema.types))
        restorers = {f.name: r for f in batch.schema if (r := _restorer(f.type, keep_nulls))}
        for at in range(max(0, start.record - first), len(batch), _BATCH_RECORDS):
            rows = batch.slice(at, _BATCH_RECORDS)
            large = rows.nbytes > limit
            for i in range(len(rows) if large and not shared else 0):
                if rows.slice(i, 1).nbytes > limit:
                    raise too_large(place(file.name, first + at + i, 0), options.max_record_mb)
            for record, row in enumerate(rows.to_pylist(), first + at):
                if large and shared and _size(row) > limit:
                    raise too_large(place(file.name, record, 0), options.max_record_mb)
                for name, restore in restorers.items():
                    row[name] = restore(row[name])
                yield record, 0, 0, row
            file.check()  # it may be mapped
        first += len(batch)


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 4


def _restorer(kind: Any, keep_nulls: bool) -> Callable[[Any], Any] | None:
    """What gives a value of this type the form that it had as JSON, or None if it has that form.

    A table gives each object the keys of all others, as nulls, and `datasets` stores uneven ones as JSON
    text. A chat template would print both into tools and their calls.
    """
    import pyarrow

    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda value: value and json.loads(value)
    if pyarrow.types.is_struct(kind):
        inner = {field.name: _restorer(field.type, keep_nulls) for field in kind}
        keep = keep_nulls or not {"role", "from"}.isdisjoint(map(str.lower, inner))  # null content counts
        return lambda value: (
            value
            and {
                key: restore(item) if (restore := inner[key]) else item
                for key, item in value.items()
                if keep or item is not None
            }
        )
    if "list" in str(kind).partition("<")[0] and (each := _restorer(kind.value_type, keep_nulls)):
        return lambda value: value and [each(item) for item in value]
    return None
