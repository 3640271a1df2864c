"""The token store: its format, its reader and its writer. `docs/formats.md` describes the files.

A store has parts, each of which holds a run of the source's files:

    store-source.json    written first: what the store is made of
    0.tokens.bin         the ids of all documents, one after another
    0.offsets.bin        where each record starts in them
    0.checksums.bin      a CRC-32 for each chunk of about a million tokens
    0.json               how far part 0 is written
    store.json           written last: all of the above, for readers

The parts depend on the files alone, so any number of processes can share the work, go on after a kill, and
write the same bytes.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from operator import not_
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter

from torchtitan_packing.data.documents.blocks import BATCHES_AHEAD, Block, BlockReader
from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.documents.transforms import begins_with_weights, identify
from torchtitan_packing.data.sources.files import (
    MANIFEST,
    STORE_SOURCE,
    FileChecksum,
    cannot_read,
    local_file,
    pin_files,
)
from torchtitan_packing.data.sources.reading import Cursor, FileCursor
from torchtitan_packing.data.sources.records import Counts
from torchtitan_packing.data.sources.source import Source, SourceIdentity
from torchtitan_packing.data.store.corpus import MappedArray, MappedShard
from torchtitan_packing.data.store.sharing import read_json, share_out, write_json
from torchtitan_packing.errors import UserError, writing
from torchtitan_packing.progress import progress_bar
from torchtitan_packing.storage import StorageError

VERSION = 3
VERSION_WITH_WEIGHTS = 4
"""Only a store that has weights gets it, so that an earlier release refuses that store and reads any other."""

CHECKED_ON_OPENING_BYTES = 1 << 28
"""A store or an index up to this size is checked whenever it is opened. `verify` checks any size."""

_CHUNK_TOKENS = 1 << 20
_LEAST_PART_BYTES = 1 << 22
_MOST_PARTS = 4096
_REMEDY = "Copy the store again, or tokenize again into a new folder."


@dataclass
class StorePart:
    records: list[int]
    """For each of the part's files. Skipped records count too, so that the order is that of the text."""

    token_sums: list[int] = field(default_factory=list)
    """For each file, the sum of its token ids."""

    tokens: int = 0
    has_labels: bool = False
    starts: int = 0
    """The documents that are not the first of their record."""

    chunks: int = 0
    crc: int = 0
    """The CRC-32 of the part's checksums."""

    counts: Counts = field(default_factory=Counts)
    cursor: Cursor | None = None
    """Where the writer goes on. None once the part is complete."""

    has_weights: Annotated[bool, Field(exclude_if=not_)] = False

    def chunk_tokens(self, chunk: int) -> int:
        """About how many tokens a chunk has. All but the last are full, and a little over the limit."""
        if chunk < self.chunks - 1:
            return _CHUNK_TOKENS
        rest = self.tokens - (self.chunks - 1) * _CHUNK_TOKENS
        # In a long part, the excess of the full chunks adds up and hides the size of the last one.
        return rest if 0 <= rest <= _CHUNK_TOKENS or self.chunks == 1 else _CHUNK_TOKENS // 2

    def shapes(self, dtype: str) -> dict[str, tuple[str, int]]:
        """The type and length of each array that the part has."""
        shapes = {"tokens": (dtype, self.tokens), "offsets": ("<i8", sum(self.records) + 1)}
        optional = {
            "labels": ("<i4", self.tokens * self.has_labels),
            "starts": ("<i8", self.starts),
            "weights": ("<f4", self.tokens * self.has_weights),
            "checksums": ("<i8", 4 * self.chunks),
        }
        return shapes | {name: shape for name, shape in optional.items() if shape[1]}


@dataclass(frozen=True)
class Manifest:
    identity: SourceIdentity
    dtype: str
    parts: tuple[StorePart, ...] = ()
    version: int = VERSION
    selection: dict[str, str] | None = None
    """The `config`, `split` and `revision` that chose the files. None where a store does not tell."""

    @property
    def counts(self) -> Counts:
        return sum((part.counts for part in self.parts), Counts())


class Chunk(NamedTuple):
    """The records of a part that one checksum covers, as ranges of its arrays."""

    records: range
    tokens: range
    starts: range
    crc: int


MANIFEST_JSON = TypeAdapter(Manifest)
PART_JSON = TypeAdapter(StorePart)


# Reading


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads(data := (folder / MANIFEST).read_bytes())
        if (version := fields["version"]) in (VERSION, VERSION_WITH_WEIGHTS):
            return read_json(data, MANIFEST_JSON)
        if version in range(1, VERSION) and len(fields["records"]) == len(fields["files"]):
            # These versions have one part, and know their source only by a digest.
            identity = SourceIdentity(
                fields["tokenizer"], {"digest": fields["source"]}, tuple(fields["files"]), ()
            )
            return Manifest(identity, fields["dtype"], (PART_JSON.validate_python(fields),), version)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        if isinstance(error, StorageError) and not isinstance(error, FileNotFoundError):
            raise
        if isinstance(error, FileNotFoundError) and (folder / STORE_SOURCE).exists():
            raise UserError(
                f"The token store {folder} has no {MANIFEST}, so it is unfinished. "
                "Run the same tokenize command again."
            ) from None
        raise UserError(f"{folder / MANIFEST} is missing or damaged. {_REMEDY}") from error
    except OSError as error:
        raise cannot_read(str(folder / MANIFEST), error) from error
    if version in range(1, VERSION):
        raise UserError(
            f"An earlier release left the token store {folder} unfinished. Tokenize into a new folder."
        )
    raise UserError(
        f"The token store {folder} has format version {version}; this release reads up to {VERSION_WITH_WEIGHTS}."
    )


def open_store(folder: Path, known: Mapping[str, FileChecksum] = {}) -> tuple[Manifest, list[MappedShard]]:
    """The manifest, and a shard for each file that was tokenized."""
    folder = folder.absolute()
    manifest = read_manifest(folder)
    shards = list[MappedShard]()
    parts = [_arrays(folder, manifest, number) for number in range(len(manifest.parts))]
    if sum(mapped.end for arrays in parts for mapped in arrays.values()) <= CHECKED_ON_OPENING_BYTES:
        check_store(folder)
    for part, arrays in zip(manifest.parts, parts):
        checksum = FileChecksum(part.tokens, whole=part.crc)
        if manifest.version < VERSION:
            files = pin_files([mapped.file for mapped in arrays.values()], known)
            head = zlib.crc32(repr([file.checksum[:4] for file in files]).encode())
            checksum = FileChecksum(part.tokens, head)
        for file, (first, count) in enumerate(zip(accumulate([0, *part.records]), part.records)):
            shard = MappedShard(
                f"{folder}/{manifest.identity.names[len(shards)]}",
                first,
                count,
                checksum,
                arrays["tokens"],
                arrays["offsets"],
                labels=arrays.get("labels"),
                loss_weights=arrays.get("weights"),
                starts=arrays.get("starts"),
                token_sum=part.token_sums[file] if part.token_sums else None,
            )
            shards.append(shard)
    return manifest, shards


def check_store(folder: Path) -> int:
    """Compares all of a store with its checksums, and returns how many tokens those cover."""
    manifest = read_manifest(folder)
    checked = 0
    for number, part in enumerate(manifest.parts):
        arrays = _arrays(folder, manifest, number)
        table = arrays["checksums"].array if part.chunks else np.empty(0, "<i8")
        is_whole = zlib.crc32(table.data) == part.crc
        for chunk in chunks_of(table) if is_whole else ():
            # Fresh maps for each chunk keep the resident memory small.
            values = {name: np.frombuffer(mapped.file.map(), mapped.dtype) for name, mapped in arrays.items()}
            slices = {name: values[name][span] for name, span in chunk_spans(chunk, values).items()}
            is_whole &= chunk.crc == chunk_crc(slices)
            checked += len(chunk.tokens)
        if not is_whole:
            raise UserError(
                f"The token store is damaged: {folder}/{number}.*.bin fail their checksum. {_REMEDY}"
            )
    return checked


def chunks_of(table: np.ndarray) -> Iterator[Chunk]:
    """`table` has four numbers for each chunk: where its records, tokens and starts end, and its CRC-32."""
    for before, after in pairwise([[0, 0, 0, 0], *table.reshape(-1, 4).tolist()]):
        records, tokens, starts = map(range, before[:3], after[:3])
        yield Chunk(records, tokens, starts, after[3])


def chunk_spans(chunk: Chunk, present: Mapping[str, object]) -> dict[str, slice]:
    """Where a chunk lies in each array. It has the offsets of both its ends."""
    offsets = range(chunk.records.start, chunk.records.stop + 1)
    spans = {
        "tokens": chunk.tokens,
        "offsets": offsets,
        "labels": chunk.tokens,
        "starts": chunk.starts,
        "weights": chunk.tokens,
    }
    return {name: slice(span.start, span.stop) for name, span in spans.items() if name in present}


def chunk_crc(arrays: Mapping[str, np.ndarray]) -> int:
    crc = 0
    for values in arrays.values():
        crc = zlib.crc32(values.data, crc)
    return crc


def _arrays(folder: Path, manifest: Manifest, part: int) -> dict[str, MappedArray]:
    arrays = {}
    prefix = f"{part}." if manifest.version >= VERSION else ""
    for name, (dtype, count) in manifest.parts[part].shapes(manifest.dtype).items():
        mapped = arrays[name] = MappedArray(local_file(str(folder / f"{prefix}{name}.bin")), dtype, count)
        if mapped.file.size != mapped.end:
            raise UserError(
                f"The token store is cut short or damaged: {mapped.file.name} has {mapped.file.size:,} bytes, "
                f"not {mapped.end:,}. {_REMEDY}"
            )
    return arrays


# Writing


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<i4"


class StoreWriter:
    """Tokenizes the parts of one source's store into local folders."""

    def __init__(self, source: Source, tokenizer: HuggingFaceTokenizer, vocab_size: int, seed: int) -> None:
        if source.stored:
            raise UserError(f"{source.name} holds tokens already, and training reads it as it is.")
        self._source = source
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._seed = seed
        identity = identify(source, tokenizer, seed)
        self.blank = Manifest(identity, token_dtype(vocab_size), selection=source.config.selection)
        self.files_of_part = _split_into_parts(source)

    def continue_from(self, store_source: bytes, folder: object) -> None:
        """Takes over the `STORE_SOURCE` file of a store that was begun, if that store is of the same source."""
        try:
            begun = read_json(store_source, MANIFEST_JSON)
        except ValueError as error:
            raise UserError(f"{folder}/{STORE_SOURCE} is damaged. {_REMEDY}") from error
        if not begun.identity.matches(self.blank.identity, compare_tags=True):
            what = "data" if begun.identity.tokenizer == self.blank.identity.tokenizer else "tokenizer"
            raise UserError(f"{folder} holds a token store of other {what}. Choose another --output.")
        if begun.selection is None and self._source.reads_weights:  # An earlier release began it.
            if begins_with_weights(self._source):
                raise UserError(
                    f"An earlier release began the token store {folder}, without the loss weights that "
                    f"{self._source.name} has. Choose another --output."
                )
            self._source = replace(self._source, reads_weights=False)
        self.blank = begun

    def manifest(self, parts: Iterable[StorePart]) -> Manifest:
        """That of the complete store."""
        parts = tuple(parts)
        version = VERSION_WITH_WEIGHTS if any(part.has_weights for part in parts) else VERSION
        return replace(self.blank, parts=parts, version=version)

    def part(self, folder: Path, number: int) -> StorePart:
        """The part as far as it has been written."""
        try:
            return read_json((folder / f"{number}.json").read_bytes(), PART_JSON)
        except (FileNotFoundError, ValueError):
            return _blank_part(self.files_of_part[number])

    def write_part(self, folder: Path, number: int, progress: Callable[[int], object]) -> None:
        source = self._source
        dtype = self.blank.dtype
        id_limit = min(self._vocab_size, np.iinfo(dtype).max + 1)
        encode = Encoder(source, self._tokenizer, id_limit, self._seed).block
        part = self.part(folder, number)
        files = self.files_of_part[number]
        with writing(folder), ThreadPoolExecutor(BATCHES_AHEAD + min(os.cpu_count() or 1, 6)) as pool:
            reader = BlockReader(source, encode, part.cursor or Cursor(), pool)
            while part.cursor:
                block = reader.take(_CHUNK_TOKENS)
                has_labels = part.has_labels or bool(block and block.labels is not None)
                has_weights = part.has_weights or bool(block and block.loss_weights is not None)
                if (has_labels, has_weights) != (part.has_labels, part.has_weights):
                    # Plain text needs neither array. The first document that does starts the part again with it.
                    was_begun = part.chunks
                    part = replace(_blank_part(files), has_labels=has_labels, has_weights=has_weights)
                    if was_begun:
                        write_json(folder / f"{number}.json", part, PART_JSON)  # before its files are cut
                        reader = BlockReader(source, encode, part.cursor or Cursor(), pool)
                        continue
                _append(folder, number, part, dtype, block or Block.of(source, [], []), files)
                part.cursor = reader.cursor if block else None
                progress(number)
                write_json(folder / f"{number}.json", part, PART_JSON)


def write_store(
    source: Source,
    tokenizer: HuggingFaceTokenizer,
    folder: Path,
    vocab_size: int,
    progress: Callable[[int], None] = lambda part: None,
    seed: int = 0,
) -> Manifest:
    """Returns once the store is complete, whoever wrote it. `progress` is called for each chunk written."""
    writer = StoreWriter(source, tokenizer, vocab_size, seed)
    folder.mkdir(parents=True, exist_ok=True)
    is_used = any(not file.name.startswith(".") for file in folder.iterdir())
    if not (folder / STORE_SOURCE).exists():
        if is_used:
            has_manifest = (folder / MANIFEST).exists()
            what = "a store whose source cannot be checked" if has_manifest else "no token store"
            raise UserError(f"{folder} is not empty, and holds {what}. Choose another --output.")
        write_json(folder / STORE_SOURCE, writer.blank, MANIFEST_JSON)
    writer.continue_from((folder / STORE_SOURCE).read_bytes(), folder)
    if (folder / MANIFEST).exists():
        return read_manifest(folder)

    def is_done(number: int) -> bool:
        return not writer.part(folder, number).cursor

    def report(number: int) -> None:
        progress(number)
        bar.update(0)

    count = len(writer.files_of_part)
    with progress_bar(f"Tokenizing {source.name}", count, "part") as bar:
        for _ in share_out(folder, count, is_done, lambda number: writer.write_part(folder, number, report)):
            bar.update()
    manifest = writer.manifest(writer.part(folder, number) for number in range(count))
    if not (folder / MANIFEST).exists():
        write_json(folder / MANIFEST, manifest, MANIFEST_JSON)
    return manifest


def _split_into_parts(source: Source) -> list[range]:
    """Runs of files. Small files share a part, and a file of unknown size counts as a large one."""
    sizes = [shard.size if shard.size > 0 else _LEAST_PART_BYTES for shard in source.shards]
    least = max(_LEAST_PART_BYTES, sum(sizes) // _MOST_PARTS)
    size = 0
    ends = [0]
    for end, more in enumerate(sizes, 1):
        if (size := size + more) >= least or end == len(sizes):
            size = 0
            ends.append(end)
    return [range(*pair) for pair in pairwise(ends)]


def _blank_part(files: Sequence[int]) -> StorePart:
    cursor = Cursor(files=tuple(map(FileCursor, files)))
    return StorePart([0] * len(files), [0] * len(files), cursor=cursor)


def _append(folder: Path, number: int, part: StorePart, dtype: str, block: Block, files: range) -> None:
    """Adds a block to a part as one chunk, after cutting off whatever a killed writer left beyond its end."""
    tokens, labels = block.arrays()
    arrays = {
        "tokens": tokens.astype(dtype),
        "offsets": (block.offsets + part.tokens).astype("<i8"),
        "labels": labels.astype("<i4") if part.has_labels else labels[:0],
        "starts": (block.inner_starts(0, block.size) + part.tokens).astype("<i8"),
    }
    if part.has_weights:
        weights = np.ones(block.size) if block.loss_weights is None else block.loss_weights
        arrays["weights"] = weights.astype("<f4")
    sizes = {name: count * np.dtype(kind).itemsize for name, (kind, count) in part.shapes(dtype).items()}
    sizes["offsets"] -= 8  # The block's first offset is the part's last.
    if block.count:
        for file in np.unique(block.records[:, 0]).tolist():
            own = block[slice(*block.records[:, 0].searchsorted([file, file + 1]))]
            part.records[file - files.start] += own.count
            part.token_sums[file - files.start] += own.token_sum
        part.tokens += block.size
        part.starts += len(arrays["starts"])
        entry = [sum(part.records), part.tokens, part.starts, chunk_crc(arrays)]
        arrays["checksums"] = np.array(entry, "<i8")
        part.chunks += 1
        part.crc = zlib.crc32(arrays["checksums"].data, part.crc)
        documents = len(block.lengths)
        empty = int((block.documents_per_record == 0).sum())
        part.counts += Counts(documents, block.size - documents, empty, block.broken)
    with ExitStack() as stack:
        for name in part.shapes(dtype).keys() & arrays.keys():
            stream = stack.enter_context((folder / f"{number}.{name}.bin").open("ab"))
            if stream.tell() < sizes.get(name, 0):
                raise UserError(f"{stream.name} is cut short. Tokenize again into a new folder.")
            stream.truncate(sizes.get(name, 0))
            stream.write(arrays[name].data)
            stream.flush()
            os.fsync(stream.fileno())
