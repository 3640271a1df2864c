"""Token stores in object storage. They are read a chunk at a time, and written a part at a time."""

import os
import posixpath
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.sources.files import MANIFEST, STORE_SOURCE, DataFile, FileChecksum
from torchtitan_packing.data.sources.listing import natural_order
from torchtitan_packing.data.sources.records import ALL_RECORDS, FIRST_RECORD, Part, Record, RecordPosition
from torchtitan_packing.data.sources.source import Source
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
from torchtitan_packing.storage import filesystem_of, is_http, is_url, with_retries

_Fetched = tuple[range, dict[str, np.ndarray]]
"""A chunk: the numbers of its records in their shard, and its slice of each array."""

_MOST_SHARDS = 8192  # A loader state lists every shard, so those of a large store have several chunks each.
_FETCHING_THREADS = 16


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(_FETCHING_THREADS, "fetching")


def _read(url: str, start: int | None = None, end: int | None = None) -> bytes:
    files, path = filesystem_of(url)
    return with_retries(lambda: files.cat_file(path, start=start, end=end), url)


def _damaged(url: str) -> UserError:
    return UserError(f"The token store is damaged: {url} fails its checksum. Upload the store again.")


@lru_cache(256)
def _chunks(prefix: str, crc: int) -> list[Chunk]:
    table = _read(f"{prefix}.checksums.bin")
    if zlib.crc32(table) != crc:
        raise _damaged(f"{prefix}.checksums.bin")
    return list(chunks_of(np.frombuffer(table, "<i8")))


@dataclass(frozen=True, eq=False)
class BucketShard:
    """A run of chunks. The stream shuffles these like files, so its blocks come from all over the store."""

    prefix: str
    """The URL of the part's files, up to their number."""

    dtype: str
    part: StorePart
    chunks: range

    @property
    def name(self) -> str:
        return f"{self.prefix}.tokens.bin, chunk {self.chunks.start}"

    @property
    def size(self) -> int:
        return self.part.tokens * len(self.chunks) // self.part.chunks

    @property
    def checksum(self) -> FileChecksum:
        return FileChecksum(self.size, whole=zlib.crc32(str(self.chunks).encode(), self.part.crc))

    def records(self, start: RecordPosition = FIRST_RECORD, part: Part = ALL_RECORDS) -> Iterator[Record]:
        """Starts to fetch at once, and from then on stays one chunk ahead."""
        return self._records(_pool(os.getpid()).submit(self._fetch, start.record), start.record, part)

    def _records(self, ahead: Future[_Fetched | None], record: int, part: Part) -> Iterator[Record]:
        while fetched := ahead.result():
            numbers, arrays = fetched
            ahead = _pool(os.getpid()).submit(self._fetch, numbers.stop)
            offsets = arrays["offsets"] - arrays["offsets"][0]
            starts = arrays.get("starts", offsets[:0]) - arrays["offsets"][0]
            read = {name: values.__getitem__ for name, values in arrays.items()}
            yield from stored_records(
                record, offsets[record - numbers.start :], starts, part, read["tokens"], read.get("labels")
            )
            record = numbers.stop

    def _fetch(self, record: int) -> _Fetched | None:
        """Downloads and checks the chunk that holds a record. None past the shard's end."""
        own = _chunks(self.prefix, self.part.crc)[self.chunks.start : self.chunks.stop]
        first = own[0].records.start
        shapes = self.part.shapes(self.dtype)
        if (chunk := next((chunk for chunk in own if first + record in chunk.records), None)) is None:
            return None
        arrays = {}
        for name, span in chunk_spans(chunk, shapes).items():
            dtype = np.dtype(shapes[name][0])
            start = span.start * dtype.itemsize
            end = span.stop * dtype.itemsize
            data = _read(f"{self.prefix}.{name}.bin", start, end) if start < end else b""
            arrays[name] = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        if chunk_crc(arrays) != chunk.crc:
            raise _damaged(self.name)
        return range(chunk.records.start - first, chunk.records.stop - first), arrays


def find_stores(location: str) -> list[str]:
    """The URLs of the stores that `location` names: one store, a folder of stores, or a glob of them."""
    if not is_url(location) or is_http(location) or location.startswith(("file://", "hf://")):
        return []
    if DataFile(location, 0).format:  # Whoever may read one file need not be allowed to list its folder.
        return []
    files, path = filesystem_of(location)

    def find() -> set[str]:
        for pattern in (f"{path}/store*.json", f"{path}/*/store*.json"):
            matches = files.glob(pattern)
            if found := [file for file in matches if posixpath.basename(file) in (MANIFEST, STORE_SOURCE)]:
                return set(map(posixpath.dirname, found))
        return set()

    stores = with_retries(find, location, first_contact=True)
    return [files.unstrip_protocol(store) for store in sorted(stores, key=natural_order)]


def open_bucket_store(url: str) -> tuple[Manifest, list[BucketShard]]:
    """Reads only the manifest."""
    try:
        manifest = read_json(_read(f"{url}/{MANIFEST}"), MANIFEST_JSON)
    except ValueError as error:
        raise UserError(
            f"The token store {url} is unfinished, damaged, or older than version 3, the first that can be read "
            f"from a bucket ({error}). Run tokenize again, or copy an older store to a local folder."
        ) from None
    step = sum(part.chunks for part in manifest.parts) // _MOST_SHARDS + 1
    shards = [
        BucketShard(f"{url}/{number}", manifest.dtype, part, range(first, min(first + step, part.chunks)))
        for number, part in enumerate(manifest.parts)
        for first in range(0, part.chunks, step)
    ]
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
    (files, path) = filesystem_of(url)

    def exists(name: str) -> bool:
        return with_retries(lambda: files.exists(f"{path}/{name}"), url)

    def put(name: str, data: bytes) -> None:
        with_retries(lambda: files.pipe_file(f"{path}/{name}", data), url)

    others = with_retries(lambda: files.glob(f"{path}/*"), url, first_contact=True)
    if not exists(STORE_SOURCE):
        if others:
            raise UserError(
                f"{url} is not empty, and holds no token store of this release. Choose another --output."
            )
        put(STORE_SOURCE, json_bytes(writer.blank, MANIFEST_JSON))
    writer.continue_from(_read(f"{url}/{STORE_SOURCE}"), url)

    count = len(writer.files_of_part)
    rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
    ranks = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1)
    with progress_bar(f"Tokenizing {source.name}", count, "part") as bar:
        for number in ((rank * count // ranks + n) % count for n in range(count)):
            if not exists(f"{number}.json"):
                with TemporaryDirectory(prefix="tokens-") as staging:
                    writer.write_part(Path(staging), number, lambda _: bar.update(0))
                    for file in sorted(Path(staging).iterdir(), key=lambda file: file.suffix == ".json"):
                        with_retries(partial(files.put_file, str(file), f"{path}/{file.name}"), url)
            bar.update()
    parts = _pool(os.getpid()).map(lambda n: read_json(_read(f"{url}/{n}.json"), PART_JSON), range(count))
    manifest = replace(writer.blank, parts=tuple(parts))
    put(MANIFEST, json_bytes(manifest, MANIFEST_JSON))
    return manifest
