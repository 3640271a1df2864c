"""A data file: its format, its bytes, and the checksums by which a change is noticed and a move is not."""

import bz2
import gzip
import io
import logging
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar

from torchtitan_packing.data.sources.raw_file import RawFile, local_state
from torchtitan_packing.errors import UserError
from torchtitan_packing.quoting import shown
from torchtitan_packing.storage import FileStat, is_url
from torchtitan_packing.storage.reading import discard

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

logger = logging.getLogger(__name__)

T = TypeVar("T")


def _open_zstd(raw: Any) -> Any:
    # Some corpora are packed with --long=31, which is beyond what a decoder takes unasked.
    return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
UNPACKING_ERRORS = (zlib.error, lzma.LZMAError, zstd.ZstdError)
FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".text": "text",
    ".idx": "megatron",
}

MANIFEST = "store.json"
STORE_SOURCE = "store-source.json"
"""The files of a token store that are written last and first."""

SMALL_SOURCE_BYTES = 1 << 30
"""A source up to this size is read in full at the start, for its checksums. A larger one would take too long."""

_SAMPLED_REMOTE_FILES = 16
_HEAD_BYTES = 1 << 12
_TAIL_BYTES = 1 << 16
_BUFFER_BYTES = 1 << 16  # a rank may have thousands of files begun
_PINNING_THREADS = 16
_LFS_POINTER_BYTES = range(126, 141)


class FileChecksum(NamedTuple):
    """What a run records of a file's content. None means that a value is not known."""

    size: int
    head: int | None = None
    tail: int | None = None
    whole: int | None = None
    """The CRC-32 of the whole file. `head` and `tail` are those of its first and last bytes."""

    tag: str | None = None
    """The ETag or mtime. It changes on every write, and may change without one."""

    def matches(self, other: "FileChecksum", compare_tags: bool) -> bool:
        """Whether everything that is known of both files agrees. Whole checksums overrule the tags."""
        if compare_tags and None in (self.whole, other.whole) and self.tag != other.tag:
            return False
        return all(a == b or None in (a, b) for a, b in zip(self[:4], other[:4]))

    def starts_like(self, other: "FileChecksum") -> bool:
        return self.head == other.head or min(self.size, other.size) < _HEAD_BYTES


class FilesByContent(Generic[T]):
    """Finds the values that were added for files of some content, without comparing every pair of files."""

    def __init__(self) -> None:
        self._by_size_and_head: dict[int, dict[int | None, list[tuple[FileChecksum, T]]]] = {}

    def add(self, checksum: FileChecksum, value: T) -> None:
        by_head = self._by_size_and_head.setdefault(checksum.size, {})
        by_head.setdefault(checksum.head, []).append((checksum, value))

    def matching(self, checksum: FileChecksum) -> list[T]:
        by_head = self._by_size_and_head.get(checksum.size, {})
        heads = by_head if checksum.head is None else (checksum.head, None)
        entries = (entry for head in heads for entry in by_head.get(head, ()))
        return [value for other, value in entries if other.matches(checksum, compare_tags=False)]


@dataclass(frozen=True)
class DataFile:
    """Every read checks that the file is still the one that these fields describe."""

    url: str
    """A local path, or a URL with its protocol."""

    size: int
    """In bytes; -1 where a server does not tell."""

    tag: str | None = None
    pinned: FileChecksum | None = None
    _passed: set[FileStat] = field(default_factory=set, init=False, compare=False, repr=False)

    @property
    def is_local(self) -> bool:
        return not is_url(self.url)

    @property
    def checksum(self) -> FileChecksum:
        return self.pinned or FileChecksum(self.size, tag=self.tag)

    @property
    def name(self) -> str:
        return shown(self.url)

    @cached_property
    def compression(self) -> str | None:
        suffix = PurePosixPath(self.name.lower()).suffix
        return suffix if suffix in DECOMPRESSORS else None

    @cached_property
    def format(self) -> str | None:
        return FORMATS.get(PurePosixPath(self.name.lower().removesuffix(self.compression or "")).suffix)

    def open_raw(self) -> io.BufferedReader:
        return io.BufferedReader(RawFile(self.url, self.size, self._check), _BUFFER_BYTES)

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[Any]:
        """The unpacked bytes from `offset` on. A compressed file is unpacked from its start to get there."""
        with ExitStack() as stack:
            stream = stack.enter_context(self.open_raw())
            if self.compression:
                stream = stack.enter_context(DECOMPRESSORS[self.compression](stream))
                discard(stream, offset)
            else:
                stream.seek(offset)
            yield stream

    def map(self) -> Any:
        """A local file as an Arrow buffer. Unlike Python's own maps, it keeps no file descriptor open."""
        import pyarrow

        self.check()
        try:
            with pyarrow.memory_map(self.url) as mapped:
                return mapped.read_buffer()
        except OSError as error:
            raise cannot_read(self.name, error) from error

    def check(self) -> None:
        """For a local file that is read by other means than `open`."""
        try:
            if self.is_local:
                self._check(local_state(self.url))
        except OSError as error:
            raise cannot_read(self.name, error) from error

    def with_checksum(self, whole: bool) -> "DataFile":
        """Reads both ends of the file, or with `whole` all of it, and records their checksums."""
        with self.open_raw() as stream:
            tail = stream.read(_HEAD_BYTES)
            head = total = zlib.crc32(tail)
            if self.size > _HEAD_BYTES + _TAIL_BYTES and not whole:
                stream.seek(self.size - _TAIL_BYTES)
            while (whole or self.size >= 0) and (data := stream.read(1 << 20)):
                tail = (tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
                total = zlib.crc32(data, total)
        is_whole = whole or 0 <= self.size <= _HEAD_BYTES + _TAIL_BYTES
        checksum = FileChecksum(self.size, head, zlib.crc32(tail), total if is_whole else None, self.tag)
        return replace(self, pinned=checksum)

    def _check(self, seen: FileStat) -> None:
        if seen.size != self.size and min(seen.size, self.size) >= 0:
            raise self._changed(f"it had {self.size:,} bytes and has {seen.size:,}")
        if (seen.tag and seen.tag == self.tag) or seen in self._passed:
            return
        # An object gets a new tag from a write, and not from a touch, so its ends are no proof.
        has_proof = self.pinned is not None and (self.is_local or self.pinned.whole is not None)
        if self.tag and seen.tag and not has_proof:
            raise self._changed(f"its tag was {self.tag} and is {seen.tag}")
        if self.pinned is None:
            return
        # Without a tag this runs at every connection, so only the file's ends are read.
        whole = bool(seen.tag) and self.pinned.whole is not None
        now = DataFile(self.url, self.size, seen.tag).with_checksum(whole).checksum
        if not now.matches(self.pinned, compare_tags=False):
            raise self._changed("its size is the same, and its content is not")
        if seen.tag:
            self._passed.add(seen)
            if now.whole is None:
                _warn_of_touched_files(os.path.dirname(self.name))

    def _changed(self, how: str) -> UserError:
        return UserError(
            f"{self.name} has changed under the run: {how}. Put it back. If this is a repair, start the run "
            "again: a file that was not yet read to its end may change."
        )


@cache
def _warn_of_touched_files(folder: str) -> None:
    logger.warning(
        "Files in %s were touched, copied or written to since the run listed them. Their sizes and ends are "
        "as they were, so they are read; a change in between would go unnoticed.",
        folder,
    )


def cannot_read(name: str, error: OSError) -> UserError:
    return UserError(f"Cannot read {name}: {error.strerror or error}.")


def refuse_lfs_pointer(file: DataFile) -> None:
    """A clone that was made without Git LFS has three lines of text in place of each large file."""
    if file.size in _LFS_POINTER_BYTES:
        with file.open_raw() as stream:
            if stream.read().startswith(b"version https://git-lfs.github.com/spec/"):
                raise UserError(
                    f"{file.name} is only a pointer of Git LFS. Run git lfs pull in its repository."
                )


def local_file(path: str) -> DataFile:
    return DataFile(path, *local_state(path))


def pin_files(files: Sequence[DataFile], known: Mapping[str, FileChecksum]) -> list[DataFile]:
    """Returns one source's files with their checksums. `known` has those of an earlier start, by name."""
    is_small = sum(file.size for file in files) <= SMALL_SOURCE_BYTES
    # A start cannot afford two requests for every remote file, so most of those rely on their tags.
    stride = -(-len(files) // _SAMPLED_REMOTE_FILES)

    def pin(number: int, file: DataFile) -> DataFile:
        earlier = known.get(file.name)
        if earlier and earlier.head and file.tag and (earlier.size, earlier.tag) == (file.size, file.tag):
            return replace(file, pinned=earlier)
        if file.is_local or not file.tag:
            return file.with_checksum(whole=is_small and file.size >= 0)
        return file if number % stride else file.with_checksum(whole=False)

    with ThreadPoolExecutor(_PINNING_THREADS) as pool:
        return list((pool.map if len(files) > 1 else map)(pin, range(len(files)), files))
