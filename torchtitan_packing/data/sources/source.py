"""An opened source: its shards, the user's code for its records, and the identity of its tokens."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Literal

from torchtitan_packing.data.sources.files import UNPACKING_ERRORS, DataFile, FileChecksum, cannot_read
from torchtitan_packing.data.sources.records import (
    ALL_RECORDS,
    FIRST_RECORD,
    BrokenRecord,
    Part,
    Record,
    RecordPosition,
    Shard,
    SourceWarnings,
    first_records,
    of_part,
)
from torchtitan_packing.data.sources.registry import Transform
from torchtitan_packing.data.sources.settings import OPTIONS_OF_FORMATS, ReadOptions, SourceConfig
from torchtitan_packing.data.sources.table_formats import read_arrow, read_parquet
from torchtitan_packing.data.sources.text_formats import read_csv, read_json, read_text
from torchtitan_packing.errors import UserError

_BROKEN_RECORDS_SHOWN = 10


@dataclass(frozen=True)
class SourceIdentity:
    """Everything that decides a source's tokens. Loader states, the cache and token stores all compare it."""

    tokenizer: str
    reading: dict[str, Any]
    """The reading options that differ from their defaults. Templates and the user's code appear as digests."""

    names: tuple[str, ...]
    """The files' names, without the folder that they share. Renaming a file does not change the identity."""

    files: tuple[FileChecksum, ...]

    def __post_init__(self) -> None:
        if self.reading.get("text_unit") == "line":  # It gives the same tokens as no unit.
            object.__setattr__(self, "reading", {k: v for k, v in self.reading.items() if k != "text_unit"})

    @property
    def effective_reading(self) -> dict[str, Any]:
        """The reading options without those of formats that none of the files has."""
        formats = set(self.reading.get("format", "").split(","))
        idle = {key for key, own in OPTIONS_OF_FORMATS.items() if formats.isdisjoint(own)}
        return {key: value for key, value in self.reading.items() if key not in idle}

    def changed_files(self, other: "SourceIdentity", compare_tags: bool = False) -> list[int]:
        pairs = enumerate(zip(self.files, other.files))
        return [number for number, (a, b) in pairs if not a.matches(b, compare_tags)]

    def matches(self, other: "SourceIdentity", compare_tags: bool = False) -> bool:
        """With `compare_tags`, a file without a whole checksum counts as changed once it was written to."""
        same_reading = self.tokenizer == other.tokenizer and self.effective_reading == other.effective_reading
        same_count = len(self.files) == len(other.files)
        return same_reading and same_count and not self.changed_files(other, compare_tags)

    def digest(self) -> str:
        """Equal digests mean that two identities match, with their tags compared."""
        files = [file if file.whole is None else file._replace(tag=None) for file in self.files]
        return short_digest([self.tokenizer, sorted(self.reading.items()), [*map(tuple, files)]])


def short_digest(values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Deal:
    """What a run deals a streamed source's files to its lanes by. It stays as it is when a file changes."""

    first_epoch: int | None = None
    """Epochs before this one are dealt by the number of files, as earlier releases did. With None, all are."""

    sizes: tuple[int, ...] = ()
    records: tuple[int, ...] = ()
    """Each file's unpacked size and its records, as `amounts.py` estimates them."""


@dataclass(frozen=True)
class Source:
    config: SourceConfig
    """With the defaults of a registered name filled in."""

    shards: Sequence[Shard]
    commit: str | None = None
    """The commit of a hub dataset."""

    joined: tuple[int, ...] = ()
    """For each data stage that added files, the number of the first file that it added."""

    deal: Deal = Deal(first_epoch=0)
    """That of the saved state, if there is one. `amounts.deal_of` adds the files that it lacks."""

    sample_processor: Callable[[Any], Any] | None = None
    transform: Transform | None = None
    stored: bool = False
    """Whether the shards give tokens, as a token store or a Megatron pair does, and not records."""

    tokenizer_digest: str | None = None
    """The identity of the tokenizer that made a token store."""

    origin: SourceIdentity | None = None
    """For one local token store: the identity of its text, whose place it can take at a resume."""

    made_of: tuple[SourceIdentity, ...] = ()
    """The identities of the texts of all its token stores."""

    order: Literal["stream", "global"] | None = None
    """The order that `packing.order = "auto"` is to give it. None leaves that to the source's size."""

    reads_weights: bool = True
    """False for a run or a store that an earlier release began. A weight could add or remove a document there."""

    chosen_by: frozenset[str] = field(default=frozenset(), compare=False)
    """Those of `config`, `split` and `revision` that its location has a use for."""

    implied_settings: frozenset[str] = field(default=frozenset(), compare=False)
    """The keys of `config` that the user did not set, such as those of a registered name."""

    notes: SourceWarnings = field(default_factory=SourceWarnings, compare=False)
    memo: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """Results that are slow to compute, such as the tokenized corpus. A changed copy starts without them."""

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def size(self) -> int | None:
        """In bytes, or in tokens if the source is stored. None if a server does not tell."""
        sizes = [shard.size for shard in self.shards]
        return sum(sizes) if min(sizes) >= 0 else None

    @property
    def is_chunked(self) -> bool:
        """Whether it is a token store in a bucket, whose chunks are dealt to the lanes like files."""
        return hasattr(self.shards[0], "chunk_hand")

    @property
    def file_groups(self) -> list[range]:
        """The numbers of the first files, and of those that each later data stage added."""
        starts = [0, *self.joined]
        return list(map(range, starts, [*self.joined, len(self.shards)]))

    def with_weight(self, weight: float) -> "Source":
        return self._with_same_tokens(config=replace(self.config, weight=weight))

    def with_order(self, order: Literal["stream", "global"]) -> "Source":
        return self._with_same_tokens(order=order)

    def _with_same_tokens(self, **changes: Any) -> "Source":
        other = replace(self, **changes)
        object.__setattr__(other, "memo", self.memo)
        return other

    def report_broken(self, where: str, error: BrokenRecord) -> None:
        if self.config.on_broken_record == "error":
            raise UserError(
                f'{where}: {error}. To pass over such records, set data.on_broken_record = "skip".'
            )
        if sum(topic.startswith("broken") for topic in list(self.notes.warnings)) < _BROKEN_RECORDS_SHOWN:
            self.notes.warn(f"broken {where}", f"Skipping {where}: {error}.")


@dataclass(frozen=True)
class Pins:
    """What an earlier start of the run found, so that this one need not ask or read again."""

    commits: Mapping[tuple[str | None, ...], str | None] = field(default_factory=dict)
    """The commit of each hub dataset, by its location."""

    checksums: Mapping[str, FileChecksum] = field(default_factory=dict)
    every_file: bool = False
    """Whether a folder also gives the files that it would leave out, among which a run looks for its own."""


NO_PINS = Pins()

Reopen = Callable[[SourceConfig, Pins], Source]
"""Opens a source that a saved state names."""


_READERS: dict[str, Callable[[DataFile, RecordPosition, ReadOptions, bool], Iterator[Record]]] = {
    "json": read_json,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "csv": partial(read_csv, delimiters=",;\t|"),
    "tsv": partial(read_csv, delimiters="\t,;|"),
    "text": read_text,
}


@dataclass(frozen=True)
class FileShard:
    file: DataFile
    options: ReadOptions
    all_columns: bool = False
    """For a sample processor, which may use any column."""

    memo: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """What was measured of the file. It is pickled too, so one rank can measure for all."""

    def __post_init__(self) -> None:
        if self.format not in _READERS:
            raise UserError(
                f"The name of {self.name} does not tell its format. Set data.format: {', '.join(_READERS)}."
            )

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def format(self) -> str:
        return str(self.file.format if self.options.format == "auto" else self.options.format)

    @property
    def checksum(self) -> FileChecksum:
        return self.file.checksum

    def records(self, start: RecordPosition = FIRST_RECORD, part: Part = ALL_RECORDS) -> Iterator[Record]:
        with self.explaining_errors():
            if self.size:
                read = _READERS[self.format]
                yield from of_part(read(self.file, start, self.options, self.all_columns), part)
            else:
                self.file.check()

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turns what a reader of this file raises into an error for the user."""
        try:
            yield
        except UserError:
            raise
        except MemoryError:
            raise UserError(
                f"{self.name} unpacks to more than fits in memory. It may hold a record that is larger than "
                f"the limit of {self.options.max_record_mb} MiB (data.max_record_mb)."
            ) from None
        except (OSError, EOFError, ValueError, *UNPACKING_ERRORS) as error:
            if isinstance(error, OSError) and error.errno:  # the system's failure, not the content's
                raise cannot_read(self.name, error) from error
            raise UserError(f"{self.name} is damaged, cut short or not {self.format}: {error}") from error


@dataclass(frozen=True)
class LoaderShard:
    """A shard of what a registered loader returns. A resume seeks in a table, and rereads a stream."""

    name: str
    data: Any
    reload: Callable[[], Any]
    size: int = 0
    checksum: FileChecksum = FileChecksum(0)

    def records(self, start: RecordPosition = FIRST_RECORD, part: Part = ALL_RECORDS) -> Iterator[Record]:
        data = self.data
        skip = start.record
        if iter(data) is data:  # a generator can be read only once
            data = self.reload()
        if hasattr(data, "select") and 0 < skip < len(data):
            data = data.select(range(skip, len(data)))
            skip = 0
        if hasattr(data, "iter"):  # unlike __iter__, this does not shard again in a DataLoader worker
            data = (dict(zip(batch, row)) for batch in data.iter(256) for row in zip(*batch.values()))
        numbered = enumerate(islice(data, skip, None), start.record)
        return of_part(((record, 0, 0, row) for record, row in numbered), part)


def loader_shards(name: str, load: Callable[[], Any], head: int | None = None) -> list[LoaderShard]:
    """A registered loader's data as shards. Their checksum is `head`, or covers its length and first records."""
    data = load()
    if isinstance(data, dict):
        raise UserError(f"The loader of {name} returned several splits ({', '.join(data)}); return one.")
    # A path or a data frame can be iterated too, and would give its letters or column names as texts.
    if isinstance(data, str) or hasattr(data, "columns") and hasattr(data, "dtypes") or data is None:
        raise UserError(
            f"The loader of {name} returned a {type(data).__name__}; return a dataset or an iterable of records."
        )
    count = 1 if isinstance(data, Sized) else getattr(data, "num_shards", 1)
    parts = [data] if count == 1 else [data.shard(count, index) for index in range(count)]
    shards = [LoaderShard(f"{name}, shard {index}", part, load) for index, part in enumerate(parts)]
    if head is None:
        first = [_plain_values(payload) for _, (_, _, _, payload) in first_records(shards[:1], 64)]
        facts = repr([len(data) if isinstance(data, Sized) else count, first])
        head = int(hashlib.sha256(facts.encode()).hexdigest()[:16], 16)
    # Only data that can tell when it has changed gets a size, and with it a place in the cache.
    size = 0
    tag = None
    if isinstance(data, list | tuple):
        text = repr(data).encode()
        size = len(text)
        tag = hashlib.sha256(text).hexdigest()[:16]
    elif isinstance(data, Sized) and hasattr(data, "_fingerprint") and hasattr(data, "data"):
        size = data.data.nbytes
        tag = data._fingerprint
    return [replace(shard, size=size, checksum=FileChecksum(0, head, tag=tag)) for shard in shards]


def _plain_values(record: Any) -> list[Any]:
    values = record.values() if isinstance(record, dict) else [record]
    return [value for value in values if isinstance(value, str | list)]
