"""Readers of Parquet and Arrow files. They resume by record number."""

from collections.abc import Iterable, Iterator
from typing import Any

from torchtitan_packing.data.readers.columns import is_read
from torchtitan_packing.data.readers.files import DataFile
from torchtitan_packing.data.readers.records import Mark, Record, place, too_large
from torchtitan_packing.data.settings import ReadOptions

_BATCH_RECORDS = 128


def read_parquet(file: DataFile, start: Mark, options: ReadOptions, all_columns: bool) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    with file.open() as stream:
        parquet = ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns = _columns(parquet.schema_arrow.names, options, all_columns)
        first = 0
        for group in range(parquet.num_row_groups):
            count = parquet.metadata.row_group(group).num_rows
            if first + count > start.record:
                batches = parquet.iter_batches(_BATCH_RECORDS, [group], columns, use_threads=False)
                yield from _records(batches, first, start, file, options)
            first += count


def read_arrow(file: DataFile, start: Mark, options: ReadOptions, all_columns: bool) -> Iterator[Record]:
    """Both of Arrow's forms: the file, and the stream that `datasets` saves."""
    import pyarrow

    with file.open() as stream:
        is_file = stream.peek(6).startswith(b"ARROW1")
        source = stream if "://" in file.url or file.compression else pyarrow.memory_map(file.url)
        if is_file:
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(source)
        columns = _columns(reader.schema.names, options, all_columns)
        yield from _records((batch.select(columns) for batch in batches), 0, start, file, options)


def _columns(names: list[str], options: ReadOptions, all_columns: bool) -> list[str]:
    """Only the columns in use. With none of those, all: the error about it then lists them."""
    return [name for name in names if all_columns or is_read(name, options)] or names


def _records(
    batches: Iterable[Any], first: int, start: Mark, file: DataFile, options: ReadOptions
) -> Iterator[Record]:
    limit = options.max_record_mb << 20
    for batch in batches:
        for at in range(max(0, start.record - first), len(batch), _BATCH_RECORDS):
            rows = batch.slice(at, _BATCH_RECORDS)
            for i in range(len(rows) if rows.nbytes > limit else 0):
                if rows.slice(i, 1).nbytes > limit:
                    raise too_large(place(file.name, first + at + i, 0), options.max_record_mb)
            for record, row in enumerate(rows.to_pylist(), first + at):
                yield record, 0, 0, row
        first += len(batch)
