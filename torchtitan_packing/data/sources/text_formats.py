"""Readers of JSON Lines, JSON arrays, plain text, CSV and TSV. They guess no types, and resume at a byte offset.

Files are parsed as Latin-1, where one character is one byte, so offsets in Python's parsers are byte
offsets. Each record is then decoded as UTF-8 on its own, so an invalid byte spoils only that record.
"""

import csv
import json
import logging
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torchtitan_packing.data.sources.columns import content_columns
from torchtitan_packing.data.sources.files import DataFile
from torchtitan_packing.data.sources.records import (
    BrokenRecord,
    Record,
    RecordPosition,
    not_utf8,
    place,
    too_large,
)
from torchtitan_packing.data.sources.settings import ReadOptions
from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)

_BOM = "\xef\xbb\xbf"
_CR = ord("\r")  # Bytes are searched faster for a number than for other bytes.
_SPACE = " \t\r\n"
_BETWEEN_ITEMS = re.compile(r"[ \t\r\n,]*")
# The start of an array of objects, or of objects that are indented, as jq prints them.
_SPANS_LINES = re.compile(rf"({_BOM})?\s*((?P<array>\[)(?=\s*(\{{|\]\s*$))|(?=\{{[ \t]*[\r\n]))")
_LAYOUT_BYTES = 4096
_HEADER_LINES = 30
_NO_DELIMITER = "\u0100"  # not in Latin-1


class _Lines:
    """The lines of a file, each with its line end. `offset` and `number` are those of the next one."""

    def __init__(self, file: DataFile, start: RecordPosition, options: ReadOptions) -> None:
        self.offset = start.offset
        self.number = max(start.line, 1)
        self.record_start = self.offset, self.number
        self._file = file
        self._options = options

    def begin_record(self) -> tuple[int, int]:
        self.record_start = self.offset, self.number
        return self.record_start

    def __iter__(self) -> Iterator[str]:
        return (line.decode("latin-1") for line in self.undecoded())

    def undecoded(self) -> Iterator[bytes]:
        limit = self._options.max_record_mb << 20
        with self._file.open(self.offset) as stream:
            for line in _split_lines(stream, limit + 1):
                first = self.offset == 0
                self.offset += len(line)
                self.number += 1
                if self.offset - self.record_start[0] > limit:
                    where = place(self._file.name, 0, self.record_start[1])
                    raise too_large(where, self._options.max_record_mb)
                yield _without_bom(line, self._file) if first else line


def _split_lines(stream: Any, most: int) -> Iterator[bytes]:
    """Splits at LF, CRLF and CR, five times as fast as a text stream. Lines of `most` bytes may be cut."""
    rest = b""
    while data := rest + stream.readline(most):
        if _CR in data:
            lines = data.splitlines(keepends=True)
            rest = lines.pop() if len(lines) > 1 and not data.endswith(b"\n") else b""
            yield from lines
        else:
            rest = b""
            yield data


def _without_bom(head: bytes, file: DataFile) -> bytes:
    if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise UserError(f"{file.name} is UTF-16; save it as UTF-8.")
    return head.removeprefix(BOM_UTF8)


def _decoded(fields: dict[str, str]) -> dict[str, str] | BrokenRecord:
    try:
        return {key: raw.encode("latin-1").decode().replace("\r\n", "\n") for key, raw in fields.items()}
    except UnicodeDecodeError as error:
        return BrokenRecord(not_utf8(error))


def can_start_at_any_line(file: DataFile, format: str, options: ReadOptions) -> bool:
    """Whether a reader that starts at any byte gives whole records from its second on, and at once."""
    if file.compression:
        return False
    if format == "json":
        return not _SPANS_LINES.match(_head(file))
    return format == "text" and options.text_unit != "file"


def has_a_record_in_each_line(head: bytes, format: str, options: ReadOptions) -> bool:
    """`head` is the start of the unpacked file."""
    if format == "json":
        return not _SPANS_LINES.match(head[:_LAYOUT_BYTES].decode("latin-1"))
    return format == "text" and options.text_unit in (None, "line")


def _head(file: DataFile) -> str:
    with DataFile(file.url, file.size).open() as stream:  # unchecked: only detects the layout
        return stream.read(_LAYOUT_BYTES).decode("latin-1")


def read_json(
    file: DataFile, start: RecordPosition, options: ReadOptions, all_columns: bool
) -> Iterator[Record]:
    head = _head(file)
    if found := _SPANS_LINES.match(head):
        first = RecordPosition(0, found.end(), head.count("\n", 0, found.end()) + 1)
        yield from _read_json_items(file, start if start.offset else first, options, bool(found["array"]))
        return
    lines = _Lines(file, start, options)
    record = start.record
    for line in lines.undecoded():
        if line.lstrip(b" \t\r\n"):
            offset, number = lines.record_start
            yield record, offset, number, line
            record += 1
        lines.begin_record()


def _read_json_items(
    file: DataFile, start: RecordPosition, options: ReadOptions, in_array: bool
) -> Iterator[Record]:
    record, offset, line = start  # the position of buffer[at] in the file
    buffer = ""
    at = 0
    decoder = json.JSONDecoder()
    with file.open(offset) as stream:
        while True:
            gap = _BETWEEN_ITEMS.match(buffer, at).end()  # type: ignore[union-attr]
            offset = offset + gap - at
            line = line + buffer.count("\n", at, gap)
            at = gap
            if buffer.startswith("]", at):
                if (buffer[at + 1 :] + stream.read(4096).decode("latin-1")).strip(_SPACE):
                    raise UserError(f"{place(file.name, 0, line)}: more follows the end of the JSON array.")
                return
            try:
                end = decoder.raw_decode(buffer, at)[1]
            except RecursionError:
                raise UserError(f"{place(file.name, 0, line)}: the record is nested too deeply.") from None
            except json.JSONDecodeError as error:
                # The item may only be incomplete. Doubling the buffer keeps the work linear.
                held = len(buffer) - at
                if held > options.max_record_mb << 20:
                    raise too_large(place(file.name, 0, line), options.max_record_mb) from None
                cut_off = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
                if not cut_off or not (more := stream.read(max(held, 1 << 18))):
                    if not (held or in_array):
                        return
                    where = place(file.name, 0, line + buffer.count("\n", at, error.pos))
                    what = "array" if in_array else "object"
                    raise UserError(
                        f"{where}: the JSON {what} is broken or cut short ({error.msg})."
                    ) from None
                buffer = buffer[at:] + more.decode("latin-1")
                at = 0
                continue
            if end - at > options.max_record_mb << 20:
                raise too_large(place(file.name, 0, line), options.max_record_mb)
            yield record, offset, line, buffer[at:end].encode("latin-1")
            record = record + 1
            offset = offset + end - at
            line = line + buffer.count("\n", at, end)
            at = end


def read_text(
    file: DataFile, start: RecordPosition, options: ReadOptions, all_columns: bool
) -> Iterator[Record]:
    lines = _Lines(file, start, options)
    record = start.record
    unit = options.text_unit or "line"
    held: list[str] = []

    def joined() -> Record:
        text = "\n".join(held).rstrip("\n")
        return record, *lines.record_start, _decoded({options.text_column or "text": text})

    for line in lines:
        blank = not line.strip(_SPACE)
        if not blank or (held and unit == "file"):
            held.append(line.rstrip("\r\n"))
        if held and (unit == "line" or (unit == "paragraph" and blank)):
            yield joined()
            record = record + 1
            held = []
        if not held:
            lines.begin_record()
    if held:
        yield joined()


def read_csv(
    file: DataFile, start: RecordPosition, options: ReadOptions, all_columns: bool, delimiters: str
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_mb << 20, 2**31 - 1)))
    if (header := _find_header(file, options, all_columns, delimiters)) is None:
        return
    names, dialect, body = header
    lines = _Lines(file, start if start.offset else body, options)
    record = start.record
    quoting: Any = csv.QUOTE_MINIMAL if options.csv_quotes else csv.QUOTE_NONE
    rows = csv.reader(lines, quoting=quoting, strict=True, **dialect)
    while True:
        offset, line = lines.begin_record()
        try:
            row = next(rows, None)
        except csv.Error as error:
            # After a stray quote, the start of the next record is unknown, so this one cannot be skipped.
            raise UserError(
                f"{place(file.name, 0, line)}: the quotes do not pair up ({error}). "
                "If quotes are plain text in this file, set data.csv_quotes = false."
            ) from None
        if row is None:
            return
        if any(field.strip(_SPACE) for field in row):
            fits = len(row) >= len(names) and not any(row[len(names) :])
            misfit = f"it has {len(row)} fields, and the header has {len(names)}"
            yield record, offset, line, _decoded(dict(zip(names, row))) if fits else BrokenRecord(misfit)
            record += 1


def _find_header(
    file: DataFile, options: ReadOptions, all_columns: bool, delimiters: str
) -> tuple[list[str], dict[str, Any], RecordPosition] | None:
    """Returns the column names, the CSV dialect and the first record's position, or None for an empty file.

    The header is the first line that names a column we read. With `all_columns` no names are known, so the
    header is the first line, split at its most frequent delimiter.
    """
    wanted = content_columns(options)
    lines = _Lines(file, RecordPosition(), options)
    seen: list[str] = []
    for line in islice(filter(lambda line: line.strip(_SPACE + ",;"), lines), _HEADER_LINES):
        lines.begin_record()
        line = line.encode("latin-1").decode(errors="replace").strip("\r\n")
        for delimiter in [max(delimiters, key=line.count)] if all_columns else delimiters:
            names = [
                name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
            if found := [name for name in names if name and (all_columns or name.casefold() in wanted)]:
                # If a full line above has as many cells, this line is a record that happens to say "text".
                above = [next(csv.reader([other], delimiter=delimiter)) for other in seen]
                if len(names) > 1 and any(len(cells) == len(names) and all(cells[1:]) for cells in above):
                    continue
                if len(set(found)) < len(found):
                    raise UserError(f"{file.name}: the header {line!r} names a column twice.")
                if seen:
                    logger.info("%s: passing over %d lines above the header.", file.name, len(seen))
                # With one column, a comma can only be text.
                delimiter = delimiter if len(names) > 1 else _NO_DELIMITER
                spaced = 0 < line.count(delimiter) == line.count(delimiter + " ")
                while not names[-1]:
                    names.pop()
                dialect = {"delimiter": delimiter, "skipinitialspace": spaced}
                return names, dialect, RecordPosition(0, lines.offset, lines.number)
        seen.append(line)
    if not seen:
        return None
    raise UserError(
        f"{file.name}: no header names a column to read ({', '.join(sorted(wanted))}); the first line is "
        f"{seen[0][:200]!r}. Set data.text_column, or data.prompt_column and data.completion_column."
    )
