"""Reads a file's bytes: whole, by ranges, or as a stream."""

import io
import re
import ssl
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import requests
from fsspec.asyn import sync

from torchtitan_packing.storage.locations import (
    FileStat,
    PathLike,
    call_s3,
    filesystem_of,
    in_parallel,
    is_http,
    is_s3,
    request,
    stat_in,
)
from torchtitan_packing.storage.retries import FileChanged, StorageError, with_retries

_MOST_BYTES_AHEAD = 1 << 23
_BYTES_OF_A_REQUEST = 1 << 25
_BYTES_IN_MEMORY = 1 << 28
_TIMEOUT_SECONDS = 60.0
_HUB_COMMIT_FILE = re.compile(r"hf://datasets/([^@]+)@([0-9a-f]{40})/(.+)")


def stat(file: PathLike) -> FileStat | None:
    """None if there is no such file, as for a folder."""
    try:
        return stat_of(file)
    except FileNotFoundError:
        return None


def stat_of(file: PathLike) -> FileStat:
    """Like `stat`, but a missing file is an error."""
    if is_http(file):  # Signed URLs refuse HEAD.
        stream, found = with_retries(lambda: _get(str(file), 0, {}), file, first_contact=True)
        stream.close()
        return found
    return request(file, "read", _stat, first_contact=True)


def _stat(filesystem: Any, path: str) -> FileStat:
    if "s3" in filesystem.protocol:
        return _head_object(filesystem, path)
    info = filesystem.info(path)
    if info["type"] == "directory":
        raise FileNotFoundError(f"{path} is a folder")
    return stat_in(info, info["size"])


def _head_object(filesystem: Any, path: str) -> FileStat:
    bucket, key, _ = filesystem.split_path(path)
    if not key:
        raise FileNotFoundError(f"{path} is a bucket")
    try:
        reply = call_s3(filesystem, path, "head_object")
    except PermissionError:
        # To whoever may list only some prefixes of a bucket, S3 says this of a missing key too.
        listed = filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        if any(entry["Key"] == key for entry in listed.get("Contents", ())):
            raise
    else:
        return stat_in(reply, reply["ContentLength"])
    raise FileNotFoundError(path)


def read(file: PathLike, start: int = 0, end: int | None = None, version: FileStat | None = None) -> bytes:
    """The bytes from `start` to `end`, in one request. Given a `version`, any other raises `FileChanged`."""
    if end is not None and end <= start:
        return b""
    return request(file, "read", lambda *_: _fetch(file, start, end, version))


def read_ranges(
    file: PathLike, ranges: Iterable[tuple[int, int]], version: FileStat | None = None
) -> list[bytes]:
    """Reads each (start, end) of one version of a file, in parallel. A long range takes several requests."""
    version = version or stat_of(file)
    spans = [
        [(first, min(first + _BYTES_OF_A_REQUEST, end)) for first in range(start, end, _BYTES_OF_A_REQUEST)]
        for start, end in ranges
    ]
    parts = iter(in_parallel(lambda span: read(file, *span, version), list(chain.from_iterable(spans))))
    return [b"".join(islice(parts, len(own))) for own in spans]


def download(file: str, target: Path, version: FileStat) -> None:
    with target.open("wb") as local:
        if version.size < 0 or is_http(file):  # These may not serve ranges.
            local.write(read(file))
            return
        for start in range(0, version.size, _BYTES_IN_MEMORY):
            end = min(start + _BYTES_IN_MEMORY, version.size)
            local.writelines(read_ranges(file, [(start, end)], version))


def _fetch(file: PathLike, start: int, end: int | None, version: FileStat | None) -> bytes:
    filesystem, path = filesystem_of(file)
    is_whole = start == 0 and end is None
    if is_s3(file):
        span = {} if is_whole else {"Range": f"bytes={start}-{'' if end is None else end - 1}"}
        data, found = sync(filesystem.loop, _get_object, filesystem, path, span)
    else:
        data = filesystem.cat_file(path) if is_whole else filesystem.cat_file(path, start=start, end=end)
        # A file that still has the version after the read had it during the read.
        found = version and _present_stat(filesystem, path)
        if end is not None and len(data) > end - start:
            raise cannot_be_read_in_parts(file)
    if version and found != version:
        raise FileChanged(f"{file} was replaced while it was read. Try again when nothing writes to it.")
    return data


def _present_stat(filesystem: Any, path: str) -> FileStat:
    filesystem.invalidate_cache(path)
    return _stat(filesystem, path)


def cannot_be_read_in_parts(file: PathLike) -> StorageError:
    return StorageError(
        f"{file} cannot be read in parts, as is so of an object with Content-Encoding: gzip. Upload it without "
        "that header. A file may still be compressed if its name ends in .gz."
    )


async def _get_object(filesystem: Any, path: str, span: dict[str, str]) -> tuple[bytes, FileStat]:
    """Unlike `cat_file`, this tells which version the bytes are of, and never takes a second request."""
    bucket, key, _ = filesystem.split_path(path)
    response = await filesystem._call_s3("get_object", Bucket=bucket, Key=key, **span)
    with closing(response["Body"]) as body:
        data = await body.read()
    return data, stat_in(response, _size(response.get("ContentRange", ""), len(data)))


def _get(url: str, position: int, headers: Mapping[str, str]) -> tuple[Any, FileStat]:
    """`requests` follows redirects, and leaves the hub's token out of those that go to another host."""
    response = requests.get(
        url,
        headers={**headers, "Range": f"bytes={position}-", "Accept-Encoding": "identity"},
        stream=True,
        timeout=_TIMEOUT_SECONDS,
        verify=ssl.get_default_verify_paths().cafile or True,  # the system's certificates, or SSL_CERT_FILE
    )
    if response.status_code == 416:  # the file ends before the position
        return io.BytesIO(), FileStat(_size(response.headers.get("Content-Range", ""), 0))
    response.raise_for_status()
    is_range = response.status_code == 206
    if not is_range:
        with suppress(EOFError):
            discard(response.raw, position)
    size = _size(response.headers.get("Content-Range" if is_range else "Content-Length", ""), -1)
    return response.raw, stat_in(response.headers, size)


def _size(header: str, default: int) -> int:
    size = header.rpartition("/")[2]
    return int(size) if size.isdigit() else default


def connect(url: str, position: int) -> tuple[Any, FileStat | None]:
    """Opens a stream at `position`. The stat is None for a file of a hub commit, which cannot change.

    Nothing is retried here, since the caller connects again wherever the stream fails.
    """
    if is_http(url):
        return _get(url, position, {})
    if found := _HUB_COMMIT_FILE.fullmatch(url):
        from huggingface_hub import hf_hub_url

        # One download, where the hub's file system makes API calls and then one for every block.
        name, commit, file = found.groups()
        address = hf_hub_url(name, file, repo_type="dataset", revision=commit)
        return _get(address, position, _hub_headers())[0], None
    filesystem, path = filesystem_of(url)
    if url.startswith("hf://"):
        # A branch can move, and one download is of one commit.
        stream = _get(filesystem.url(path), position, _hub_headers())[0]
        return stream, _present_stat(filesystem, path)
    version = _present_stat(filesystem, path)
    return _Ranges(url, position, version), version


def _hub_headers() -> Mapping[str, str]:
    from huggingface_hub.utils import build_hf_headers

    return build_hf_headers()


class _Ranges(io.RawIOBase):
    """Reads a file in a bucket from `start` on. It fetches ahead by an eighth of what it has read in a row.

    So a long read needs few requests, and one that soon seeks elsewhere, as Parquet's do, wastes few bytes.
    """

    def __init__(self, url: str, start: int, version: FileStat) -> None:
        self._url = url
        self._start = start
        self._end = start
        self._version = version
        self._held = io.BytesIO()

    def read(self, count: int = -1) -> bytes:
        if not (data := self._held.read(count)) and self._end < self._version.size:
            ahead = min((self._end - self._start) // 8, _MOST_BYTES_AHEAD)
            end = min(self._end + max(count, ahead), self._version.size)
            fetched = _fetch(self._url, self._end, end, self._version)
            self._held = io.BytesIO(fetched)
            self._end += len(fetched)
            data = self._held.read(count)
        return data


def open_version(file: PathLike) -> io.BufferedReader:
    """Opens the file's present version for reading and seeking."""
    return io.BufferedReader(_Version(file), _MOST_BYTES_AHEAD)


class _Version(io.RawIOBase):
    def __init__(self, file: PathLike) -> None:
        self._file = file
        self._version = stat_of(file)
        if self._version.size < 0:
            raise cannot_be_read_in_parts(file)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._version.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._next(self._version.size)

    def _next(self, count: int) -> bytes:
        data = read(
            self._file, self._position, min(self._position + count, self._version.size), self._version
        )
        self._position += len(data)
        return data


def discard(stream: Any, count: int) -> None:
    """Moves forward in a stream that cannot seek."""
    while count > 0:
        block = stream.read(min(count, 1 << 20))
        if not block:
            raise EOFError("the file ends too early")
        count -= len(block)
