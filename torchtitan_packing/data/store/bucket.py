"""Token stores in object storage. They are read a chunk at a time, and written a part at a time."""

import os
import posixpath
import re
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from glob import has_magic
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

import numpy as np

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.sources.files import MANIFEST, STORE_SOURCE, DataFile, FileChecksum
from torchtitan_packing.data.sources.listing import natural_order
from torchtitan_packing.data.sources.records import ALL_RECORDS, FIRST_RECORD, Part, Record, RecordPosition
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.data.store.chunk_hands import ChunkHand
from torchtitan_packing.data.store.corpus import stored_records
from torchtitan_packing.data.store.sharing import json_bytes, read_json
from torchtitan_packing.data.store.store import (
    MANIFEST_JSON,
    PART_JSON,
    Chunk,
    Manifest,
    StorePart,
    StoreWriter,
    chunk_crc,
    chunk_spans,
    chunks_of,
)
from torchtitan_packing.errors import UserError
from torchtitan_packing.progress import progress_bar
from torchtitan_packing.storage import (
    NoSuchFile,
    StorageError,
    glob,
    glob_url,
    is_http,
    is_url,
    names_in,
    read,
    stat,
    upload,
    write,
)

_Fetched = tuple[range, dict[str, np.ndarray]]
"""A chunk: the numbers of its records in their shard, and its slice of each array."""

_MARKS = (MANIFEST, STORE_SOURCE)  # A store that is being written has only the second.
_FETCHING_THREADS = 16
_ENTRY_BYTES = 32
_MOST_CHUNKS_OF_A_WHOLE_TABLE = 4096  # Its 128 KiB cost a sixteenth of a chunk.
_CHUNK_SUFFIX = re.compile(r"(?<=\.tokens\.bin), chunk (\d+)$")


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(_FETCHING_THREADS, "fetching")


def _damaged(url: str) -> UserError:
    return UserError(f"The token store is damaged: {url} fails its checksum. Upload the store again.")


@lru_cache(64)
def _whole_table(url: str, crc: int) -> bytes:
    table = read(url)
    if zlib.crc32(table) != crc:
        raise _damaged(url)
    return table


def _chunk(prefix: str, part: StorePart, number: int) -> Chunk:
    """A short table is checked against the manifest's checksum, and a long one only against its totals."""
    url = f"{prefix}.checksums.bin"
    start = max(number - 1, 0) * _ENTRY_BYTES
    end = (number + 1) * _ENTRY_BYTES
    if part.chunks <= _MOST_CHUNKS_OF_A_WHOLE_TABLE:
        entries = _whole_table(url, part.crc)[start:end]
    else:
        entries = read(url, start, end)
        totals = np.array([sum(part.records), part.tokens, part.starts], "<i8").tobytes()
        if len(entries) < end - start or not read(url, (part.chunks - 1) * _ENTRY_BYTES).startswith(totals):
            raise _damaged(url)
    *_, chunk = chunks_of(np.frombuffer(entries, "<i8"))
    return chunk


@dataclass(frozen=True, eq=False)
class BucketShard:
    """A part of a store. The stream deals and shuffles its chunks, so blocks come from all over the store."""

    prefix: str
    """The URL of the part's files, up to their number."""

    dtype: str
    part: StorePart
    text_files: tuple[str, ...]
    """The files that the part was made of, named as if they lay in the store."""

    run: range | None = None
    """Earlier releases cut a part into runs of chunks, and numbered the records of each run from 0."""

    chunk_hand: ClassVar = ChunkHand

    @property
    def chunks(self) -> range:
        return self.run or range(self.part.chunks)

    @property
    def full_chunks(self) -> range:
        return range(self.chunks.start, min(self.chunks.stop, self.part.chunks - 1))

    @property
    def short_chunks(self) -> range:
        return range(self.full_chunks.stop, self.chunks.stop)

    @property
    def name(self) -> str:
        return f"{self.prefix}.tokens.bin" + (f", chunk {self.run.start}" if self.run else "")

    @property
    def size(self) -> int:
        return self.part.tokens * len(self.chunks) // self.part.chunks

    @property
    def checksum(self) -> FileChecksum:
        return FileChecksum(self.size, whole=zlib.crc32(str(self.chunks).encode(), self.part.crc))

    def records(self, start: RecordPosition = FIRST_RECORD, part: Part = ALL_RECORDS) -> Iterator[Record]:
        """Starts to fetch at once, and from then on stays one chunk ahead."""
        chunks = self.chunks if part.chunk is None else range(part.chunk, part.chunk + 1)

        def fetch(record: int) -> Future[_Fetched | None]:
            return _pool(os.getpid()).submit(self._fetch, chunks, record)

        def records(ahead: Future[_Fetched | None] | None) -> Iterator[Record]:
            while ahead and (fetched := ahead.result()):
                numbers, arrays = fetched
                ahead = fetch(numbers.stop) if len(chunks) > 1 else None
                first = max(start.record, numbers.start)
                offsets = arrays["offsets"][first - numbers.start :] - arrays["offsets"][0]
                starts = arrays.get("starts", offsets[:0]) - arrays["offsets"][0]
                slices = {name: values.__getitem__ for name, values in arrays.items()}
                yield from stored_records(
                    first,
                    offsets,
                    starts,
                    part,
                    slices["tokens"],
                    slices.get("labels"),
                    slices.get("weights"),
                )

        return records(fetch(start.record))

    def _fetch(self, chunks: range, record: int) -> _Fetched | None:
        """Downloads and checks the first of `chunks` that ends after a record. None if there is none."""
        entry = cache(partial(_chunk, self.prefix, self.part))
        first = entry(self.chunks.start).records.start if self.chunks.start else 0
        before = bisect_right(chunks, first + record, key=lambda number: entry(number).records.stop)
        if before == len(chunks):
            return None
        chunk = entry(chunks[before])
        shapes = self.part.shapes(self.dtype)
        arrays = {}
        for name, span in chunk_spans(chunk, shapes).items():
            dtype = np.dtype(shapes[name][0])
            data = read(f"{self.prefix}.{name}.bin", span.start * dtype.itemsize, span.stop * dtype.itemsize)
            arrays[name] = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        if chunk_crc(arrays) != chunk.crc:
            raise _damaged(f"{self.prefix}.tokens.bin, chunk {chunks[before]}")
        return range(chunk.records.start - first, chunk.records.stop - first), arrays


def file_name(shard_name: str) -> str:
    """The name of a shard without that of a run of chunks."""
    return _CHUNK_SUFFIX.sub("", shard_name)


def cut_as_named(shards: Sequence[BucketShard], names: Sequence[str]) -> list[BucketShard]:
    """The runs of chunks that a saved state names. `shards` has the part of each name."""
    cut: list[BucketShard] = []
    for shard, name in zip(reversed(shards), reversed(names)):
        if found := _CHUNK_SUFFIX.search(name):
            stop = cut[-1].chunks.start if cut and cut[-1].prefix == shard.prefix else shard.part.chunks
            shard = replace(shard, run=range(int(found[1]), stop))
        cut.append(shard)
    return cut[::-1]


def find_stores(location: str) -> list[str]:
    """The URLs of the stores that `location` names: one store, a folder of stores, or a glob of them."""
    if not is_url(location) or is_http(location) or location.startswith(("file://", "hf://")):
        return []
    if DataFile(location, 0).format:  # Whoever may read one file need not be allowed to list its folder.
        return []
    folder = location.rstrip("/")
    if any(stat(f"{folder}/{name}") for name in _MARKS):
        return [folder]
    # A folder that exists is no glob.
    patterns = [f"{folder}/", f"{folder}/*/"] if has_magic(folder) else []
    files = [f"{folder}/{file}" for name in _MARKS for file in glob(folder, f"*/{name}")]
    for pattern in patterns:
        files = files or [file for name in _MARKS for file in glob_url(pattern + name)]
    return sorted(set(map(posixpath.dirname, files)), key=natural_order)


def open_bucket_store(url: str) -> tuple[Manifest, list[BucketShard]]:
    """Reads only the manifest."""
    try:
        manifest = read_json(read(f"{url}/{MANIFEST}"), MANIFEST_JSON)
    except ValueError as error:
        if isinstance(error, StorageError) and not isinstance(error, NoSuchFile):
            raise
        raise UserError(
            f"The token store {url} is unfinished, damaged, or older than version 3, the first that can be read "
            f"from a bucket ({error}). Run tokenize again, or copy an older store to a local folder."
        ) from None
    names = (f"{url}/{name}" for name in manifest.identity.names)
    shards = []
    for number, part in enumerate(manifest.parts):
        text_files = tuple(islice(names, len(part.records)))
        if part.chunks:
            shards.append(BucketShard(f"{url}/{number}", manifest.dtype, part, text_files))
    if not shards:
        raise UserError(f"The token store {url} holds no record.")
    return manifest, shards


def write_bucket_store(
    source: Source, tokenizer: HuggingFaceTokenizer, url: str, vocab_size: int, seed: int = 0
) -> Manifest:
    """Each part is written to a local folder and then uploaded, its `N.json` last.

    A bucket has no locks. So each process starts at another part, and passes over those that are done. Two that
    write the same part upload the same bytes.
    """
    writer = StoreWriter(source, tokenizer, vocab_size, seed)
    others = names_in(url)
    if STORE_SOURCE not in others:
        if others:
            raise UserError(
                f"{url} is not empty, and holds no token store of this release. Choose another --output."
            )
        write(f"{url}/{STORE_SOURCE}", json_bytes(writer.blank, MANIFEST_JSON))
    writer.continue_from(read(f"{url}/{STORE_SOURCE}"), url)

    count = len(writer.files_of_part)
    rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
    ranks = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1)
    with progress_bar(f"Tokenizing {source.name}", count, "part") as bar:
        for number in ((rank * count // ranks + n) % count for n in range(count)):
            if not stat(f"{url}/{number}.json"):
                with TemporaryDirectory(prefix="tokens-") as staging:
                    writer.write_part(Path(staging), number, lambda _: bar.update(0))
                    for file in sorted(Path(staging).iterdir(), key=lambda file: file.suffix == ".json"):
                        upload(file, f"{url}/{file.name}")
            bar.update()
    parts = _pool(os.getpid()).map(lambda n: read_json(read(f"{url}/{n}.json"), PART_JSON), range(count))
    manifest = writer.manifest(parts)
    write(f"{url}/{MANIFEST}", json_bytes(manifest, MANIFEST_JSON))
    return manifest
