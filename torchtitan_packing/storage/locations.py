"""What a path or URL names: a file system, a path in it, and a version of a file."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import fsspec

from torchtitan_packing.errors import UserError
from torchtitan_packing.storage.retries import with_retries

T = TypeVar("T")
Item = TypeVar("Item")
PathLike = str | os.PathLike[str]

_THREADS = 10  # botocore keeps this many connections
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# The fields that change with a file's content, the most reliable first.
_TAGS = ("ETag", "etag", "blob_id", "Last-Modified", "mtime", "created")


class FileStat(NamedTuple):
    """What can be learnt of a file without reading it."""

    size: int
    """In bytes; -1 where a server does not tell."""

    tag: str | None = None
    """The ETag or mtime. It changes on every write, and may change without one."""


def stat_in(info: Mapping[str, Any], size: int | None) -> FileStat:
    """`info` is an entry of an fsspec listing, a file's `info`, or the headers of a response."""
    tag = next((info[key] for key in _TAGS if info.get(key)), None)
    # A store may write the same tag in two ways, in a listing and for one file.
    tag = tag and str(tag.timestamp() if isinstance(tag, datetime) else tag).strip('"')
    # GCS unpacks such an object on the way and ignores ranges, so its listed size is not that of its content.
    is_unpacked = info.get("contentEncoding") == "gzip"
    return FileStat(-1 if size is None or is_unpacked else size, tag)


def is_url(location: object) -> bool:
    return "://" in str(location)


def is_http(location: object) -> bool:
    return str(location).lower().startswith(("http://", "https://"))


def is_s3(location: object) -> bool:
    return str(location).startswith(("s3://", "s3a://"))


def child(folder: PathLike, name: str) -> str:
    return f"{str(folder).rstrip('/')}/{name}"


def filesystem_of(location: PathLike) -> tuple[Any, str]:
    """The fsspec file system of a URL or a local path, and the path in it. A bucket's listings are not cached."""
    if not is_url(location):
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(location))
    protocol = str(location).partition("://")[0]
    # The hub's file system builds its answers in that cache.
    options = {} if protocol == "hf" else {"use_listings_cache": False}
    try:
        return fsspec.url_to_fs(str(location), **options)
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(protocol)
        advice = f"Run: pip install 'torchtitan-packing[{extra}]'" if extra else error
        raise UserError(f"Cannot open {location}. {advice}") from None


def local_path(location: str) -> str | None:
    """The absolute path that a path or a `file://` URL names. None for any other URL."""
    filesystem, path = filesystem_of(location) if is_url(location) else fsspec.url_to_fs(location)
    return path if "file" in filesystem.protocol else None


def canonical(url: str) -> str:
    """One spelling for each place, such as `gs://` for `gcs://`. Loader states name files by it."""
    filesystem, path = filesystem_of(url)
    return filesystem.unstrip_protocol(path)


def request(location: PathLike, verb: str, action: Callable[[Any, str], T], first_contact: bool = False) -> T:
    """Calls `action` with the file system and the path: once for a local path, and with retries for a URL."""
    if not is_url(location):
        return action(*filesystem_of(location))
    return with_retries(
        lambda: action(*filesystem_of(location)), location, verb=verb, first_contact=first_contact
    )


def call_s3(filesystem: Any, path: str, method: str, **arguments: Any) -> dict[str, Any]:
    """One request about an object. s3fs's own methods add others, and pass over the failures of some."""
    bucket, key, _ = filesystem.split_path(path)
    return filesystem.call_s3(method, Bucket=bucket, Key=key, **arguments)


def in_parallel(action: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """Makes the requests of `action` for each item. After a failure, those that have not begun are left out."""
    if len(items) <= 1:
        return list(map(action, items))
    pool = ThreadPoolExecutor(_THREADS)
    try:
        futures = [pool.submit(copy_context().run, action, item) for item in items]
        return [future.result() for future in futures]
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for retries.
