"""A data file: its format, its bytes, and a digest that survives a move."""

import bz2
import gzip
import hashlib
import io
import lzma
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from torchtitan_packing.data.sources.remote import RemoteFile, discard, shown


def _open_zstd(raw: Any) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"), 1 << 18)


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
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

_SAMPLED_FILES = 16
_SAMPLE_BYTES = 1 << 19


@dataclass(frozen=True)
class DataFile:
    url: str
    """A local path, or a URL with its protocol."""

    size: int
    """In bytes; -1 where a server does not tell."""

    @property
    def name(self) -> str:
        return shown(self.url)

    @property
    def compression(self) -> str | None:
        suffix = PurePosixPath(self.name.lower()).suffix
        return suffix if suffix in _DECOMPRESSORS else None

    @property
    def format(self) -> str | None:
        return FORMATS.get(PurePosixPath(self.name.lower().removesuffix(self.compression or "")).suffix)

    def open_raw(self) -> io.BufferedReader:
        raw = RemoteFile(self.url, self.size) if "://" in self.url else io.FileIO(self.url)
        return io.BufferedReader(raw, 1 << 18)

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[Any]:
        """The unpacked bytes from `offset` on. A compressed file is unpacked from its start to get there."""
        with ExitStack() as stack:
            stream = stack.enter_context(self.open_raw())
            if self.compression:
                stream = stack.enter_context(_DECOMPRESSORS[self.compression](stream))
                discard(stream, offset)
            else:
                stream.seek(offset)
            yield stream


def digest_files(files: Sequence[DataFile]) -> str:
    """Covers every file's size, and both ends of up to 16 files: a start cannot afford to read them all."""
    digest = hashlib.sha256(repr([file.size for file in files]).encode())
    for file in files[:: -(-len(files) // _SAMPLED_FILES)]:
        with file.open_raw() as stream:
            digest.update(stream.read(_SAMPLE_BYTES))
            if file.size > _SAMPLE_BYTES:
                stream.seek(max(_SAMPLE_BYTES, file.size - _SAMPLE_BYTES))
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
