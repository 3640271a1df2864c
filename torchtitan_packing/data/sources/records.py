"""Records, their places in a shard, and what became of them."""

import json
import logging
import threading
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import islice
from operator import add, attrgetter, not_
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from pydantic import Field
from pydantic_core import from_json

from torchtitan_packing.data.sources.files import FileChecksum
from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)


MAX_NESTING = 100
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
_NESTED = {dict, list}
_WARNING_LOCK = threading.Lock()  # Several threads tokenize one source.


class RecordPosition(NamedTuple):
    """Where a record starts in its shard. Formats without bytes or lines leave those at 0."""

    record: int = 0
    offset: int = 0
    line: int = 0


class Part(NamedTuple):
    """Selects the runs of records whose number times `step`, modulo `period`, lies in `[low, high)`."""

    low: int = 0
    high: int = 1
    period: int = 1
    step: int = 1
    chunk: int | None = None
    """In a store in a bucket, the only chunk to read."""

    run: int = 1
    """The records in a run."""


FIRST_RECORD = RecordPosition()
ALL_RECORDS = Part()


class Tokens(NamedTuple):
    """A document's ids and unshifted labels."""

    ids: np.ndarray
    labels: np.ndarray
    text_bytes: int = 0
    """The UTF-8 bytes of the plain text that it was made of. 0 where that is not known."""

    weights: np.ndarray | None = None
    """Unshifted float32, which counts only at the targets and is above 0 there. None means 1 for each."""

    @property
    def has_labels(self) -> bool:
        """Where every token is a target, one array serves as both."""
        return self.labels is not self.ids


# The three fields of a RecordPosition, then the payload: unparsed JSON, a dict, a BrokenRecord, or a tuple of
# stored Tokens. A plain tuple, since a token store makes a few for every row.
Record = tuple[int, int, int, Any]
Batch = list[tuple[int, Record]]  # each record with the number of its file


class Shard(Protocol):
    """A file, or what stands for one."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def checksum(self) -> FileChecksum: ...

    def records(self, start: RecordPosition = FIRST_RECORD, part: Part = ALL_RECORDS) -> Iterator[Record]: ...


class BrokenRecord(Exception):
    """One record cannot be used, and the ones after it still can."""


def of_part(records: Iterator[Record], part: Part) -> Iterator[Record]:
    low, high, period, step, _, run = part
    if period == 1:
        return records
    return (record for record in records if low <= record[0] // run * step % period < high)


def each_record(shards: Iterable[Shard]) -> Iterator[tuple[int, Record]]:
    """Every record in the order of the files, with the number of its file."""
    return ((file, record) for file, shard in enumerate(shards) for record in shard.records())


def first_records(shards: Iterable[Shard], count: int) -> Batch:
    """The sample by which a source is judged before it is read."""
    return list(islice(each_record(shards), count))


def unplaced(payloads: Iterable[Any]) -> Batch:
    """A batch of records that come from no file."""
    return [(0, (*FIRST_RECORD, payload)) for payload in payloads]


def place(shard_name: str, record: int, line: int) -> str:
    return f"{shard_name}, line {line}" if line else f"{shard_name}, record {record + 1}"


def parse(payload: Any) -> dict[str, Any]:
    if isinstance(payload, BrokenRecord):
        raise payload
    if isinstance(payload, bytes):
        payload = _parse_json(payload)
    if not isinstance(payload, dict):
        raise BrokenRecord(f"a record must be an object with named columns, not {type(payload).__name__}")
    return payload


def _parse_json(data: bytes) -> Any:
    try:
        value = _loads(data)
    except UnicodeDecodeError as error:
        raise BrokenRecord(not_utf8(error)) from None
    except ValueError as error:
        raise BrokenRecord(f"it is not valid JSON ({error}); JSON Lines hold one object a line") from None
    except RecursionError:
        raise BrokenRecord(_TOO_DEEP) from None
    if type(value) is dict and _NESTED.isdisjoint(map(type, value.values())):
        return value
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:  # Each level of nesting needs a bracket.
        return value
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list) and not _is_flat(item)]
        if not level:
            return value
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise BrokenRecord(_TOO_DEEP)


def _is_flat(item: dict[str, Any] | list[Any]) -> bool:
    """Spares the walk over long lists of token ids."""
    return isinstance(item, list) and len(item) > MAX_NESTING and _NESTED.isdisjoint(map(type, item))


def _loads(data: bytes) -> Any:
    try:
        return from_json(data, cache_strings="keys")  # three times as fast
    except ValueError:  # json takes more, such as half a surrogate pair in a column that is not used
        return json.loads(data.removeprefix(BOM_UTF8).decode())


def not_utf8(error: UnicodeDecodeError) -> str:
    return f"it is not UTF-8 (byte 0x{error.object[error.start]:02x}); save the file as UTF-8"


def too_large(where: str, limit_mb: int) -> UserError:
    return UserError(
        f"{where}: the record is larger than the limit of {limit_mb} MiB. "
        "If it is meant to be, raise data.max_record_mb."
    )


@dataclass(slots=True)
class Counts:
    documents: int = 0
    """Documents that went on to be packed."""

    tokens: int = 0
    """Their input tokens in rows, where a shared token stands once."""

    empty: int = 0
    """Records skipped because they are empty or have no target."""

    broken: int = 0
    """Records skipped because they cannot be read."""

    split: int = 0
    """Documents longer than a row that were split."""

    truncated: int = 0
    dropped: int = 0
    lost_tokens: int = 0
    """Input tokens lost to `truncate` and `drop`."""

    shared_tokens: Annotated[int, Field(exclude_if=not_)] = 0
    """Input tokens that shared prefixes saved. A 0 is not stored, so that token stores keep their bytes."""

    held_out: Annotated[int, Field(exclude_if=not_)] = 0
    """Records that `validation.fraction` keeps out of training."""

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(add, as_numbers(self), as_numbers(other)))


as_numbers = attrgetter(*(field.name for field in fields(Counts)))  # without the deep copies of `astuple`


def total_counts(ranks: Iterable[Mapping[int, Sequence[Counts]]]) -> list[Counts]:
    """Each source's counts over all lanes. Of the ranks that share a lane, the one furthest on counts."""
    lanes: dict[int, Sequence[Counts]] = {}
    for rank in ranks:
        for lane, counts in rank.items():
            if lane not in lanes or as_numbers(_sum(counts)) > as_numbers(_sum(lanes[lane])):
                lanes[lane] = counts
    return [_sum(source) for source in zip(*lanes.values())]


def _sum(counts: Iterable[Counts]) -> Counts:
    return Counts(*map(sum, zip(*map(as_numbers, counts))))


@dataclass
class SourceWarnings:
    """Logs each warning about a source once. Everything that reads the source shares one of these."""

    warnings: dict[str, str] = field(default_factory=dict)
    unused: set[str] = field(default_factory=set)
    """Columns, and fields inside them such as `user.name`, that were seen and reach no token."""

    silent: bool = False

    def warn(self, topic: str, message: str) -> None:
        with _WARNING_LOCK:
            is_new = topic not in self.warnings
            self.warnings.setdefault(topic, message)
        if is_new and not self.silent:
            logger.warning("%s", message)
