"""Opens remote files, and retries after dropped connections, server errors and rate limits."""

import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import io
import logging
import re
import ssl
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

import fsspec
import requests
import urllib3

from torchtitan_packing.errors import UserError
from torchtitan_packing.quoting import shown

logger = logging.getLogger(__name__)
T = TypeVar("T")

BACKOFF_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0, 30.0)
_LONGEST_RETRY_AFTER = 600.0
_MOST_BYTES_AHEAD = 1 << 23
_TIMEOUT_SECONDS = 60.0
_SLEEP_SECONDS = 0.2
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")  # as in RateLimit: "api";r=0;t=240
_HUB_COMMIT_FILE = re.compile(r"hf://datasets/([^@]+)@([0-9a-f]{40})/(.+)")
# The fields that change with a file's content, the most reliable first.
_TAGS = ("ETag", "etag", "blob_id", "Last-Modified", "mtime", "created")


class FileStat(NamedTuple):
    """What can be learnt of a file without reading it."""

    size: int
    """In bytes; -1 where a server does not tell."""

    tag: str | None = None
    """The ETag or mtime. It changes on every write, and may change without one."""


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def with_retries(action: Callable[[], T], url: str, *, first_contact: bool = False) -> T:
    """Repeats `action` with backoff, be it a request, a read of a body or a call to fsspec or the hub.

    At `first_contact`, a host that does not answer gets only three tries, as its name is likely mistyped.
    """
    attempt = 0
    while True:
        try:
            return action()
        except UserError:
            raise
        except Exception as error:
            response = getattr(error, "response", error)
            status = getattr(response, "status_code", None) or getattr(response, "status", None)
            if isinstance(status, int):
                transient = status in (408, 429) or status >= 500
            else:
                final = isinstance(error, FileNotFoundError | PermissionError | ImportError | ValueError)
                transient = not final and not (first_contact and attempt == 2)
            # The libraries' errors quote URLs with their queries, so those errors are not chained either.
            cause = re.sub(r"\?\S+", "", shown(f"{type(error).__name__}: {error}").strip().splitlines()[0])
            if not transient or attempt == len(BACKOFF_SECONDS):
                raise UserError(f"Cannot read {url}: {cause}") from None
            wait = max(BACKOFF_SECONDS[attempt], _retry_after(getattr(response, "headers", None) or {}))
            logger.warning("Reading %s failed (%s); trying again in %.1f s.", shown(url), cause, wait)
            if not _sleep(wait):
                raise
            attempt += 1


def _sleep(seconds: float) -> bool:
    """Returns False as soon as Python begins to exit, which waits for the threads that read ahead."""
    end = time.monotonic() + seconds
    with ThreadPoolExecutor(1) as pool:
        while (left := end - time.monotonic()) > 0:
            try:
                pool.submit(time.sleep, min(left, _SLEEP_SECONDS)).result()
            except (
                RuntimeError
            ):  # A pool takes no more work then. `atexit` would tell us only after the wait.
                return False
    return True


def _retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds that `Retry-After` asks for, or those until a used-up `RateLimit` is renewed."""
    seconds = [0.0, *map(float, _USED_UP.findall(headers.get("RateLimit", "")))]
    with suppress(urllib3.exceptions.InvalidHeader):
        seconds.append(urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0")))
    return min(max(seconds), _LONGEST_RETRY_AFTER)


def seen_in(info: Mapping[str, Any], size: int) -> FileStat:
    """`info` is an entry of an fsspec listing, a file's `info`, or the headers of a response."""
    tag = next((info[key] for key in _TAGS if info.get(key)), None)
    # A store may write the same tag in two ways, in a listing and for one file.
    return FileStat(size, tag and str(tag.timestamp() if isinstance(tag, datetime) else tag).strip('"'))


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
    return response.raw, seen_in(response.headers, size)


def _size(header: str, default: int) -> int:
    size = header.rpartition("/")[2]
    return int(size) if size.isdigit() else default


def connect(url: str, position: int) -> tuple[Any, FileStat | None]:
    """Opens a stream at `position`. The stat is None for a file of a hub commit, which cannot change."""
    if is_http(url):
        return _get(url, position, {})
    if found := _HUB_COMMIT_FILE.fullmatch(url):
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        # One download, where the hub's file system makes API calls and then one for every block.
        name, commit, file = found.groups()
        address = hf_hub_url(name, file, repo_type="dataset", revision=commit)
        return _get(address, position, build_hf_headers())[0], None
    filesystem, path = fsspec.url_to_fs(url)
    filesystem.invalidate_cache(path)
    info = filesystem.info(path)
    return _Ranges(partial(filesystem.cat_file, path), position, info["size"]), seen_in(info, info["size"])


class _Ranges(io.RawIOBase):
    """Reads a file in a bucket from `start` on. It fetches ahead by an eighth of what it has read in a row.

    So a long read needs few requests, and one that soon seeks elsewhere, as Parquet's do, wastes few bytes.
    """

    def __init__(self, fetch: Callable[..., bytes], start: int, size: int) -> None:
        self._fetch = fetch
        self._start = start
        self._end = start
        self._size = size
        self._held = io.BytesIO()

    def read(self, count: int = -1) -> bytes:
        if not (data := self._held.read(count)) and self._end < self._size:
            ahead = min((self._end - self._start) // 8, _MOST_BYTES_AHEAD)
            fetched = self._fetch(start=self._end, end=min(self._end + max(count, ahead), self._size))
            self._held = io.BytesIO(fetched)
            self._end += len(fetched)
            data = self._held.read(count)
        return data


def http_state(url: str) -> FileStat:
    """Uses GET, because signed URLs refuse HEAD."""
    stream, seen = with_retries(lambda: _get(url, 0, {}), url, first_contact=True)
    stream.close()
    return seen


def discard(stream: Any, count: int) -> None:
    """Moves forward in a stream that cannot seek."""
    while count > 0:
        block = stream.read(min(count, 1 << 20))
        if not block:
            raise EOFError("the file ends too early")
        count -= len(block)
