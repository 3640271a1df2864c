"""Remote files that outlast dropped connections, server errors and rate limits."""

import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import io
import logging
import threading
import time
import urllib.request
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import IO, Any, TypeVar

import fsspec

from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)
T = TypeVar("T")

BACKOFF_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0, 30.0)
_LONGEST_RETRY_AFTER = 600.0
_TIMEOUT_SECONDS = 60.0

# Python joins a pool's threads before it runs `atexit`, so one that waits to retry would hold up the exit.
_exiting = threading.Event()
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def shown(url: str) -> str:
    """A URL's query can hold a credential, so messages leave it out."""
    return url.partition("?")[0] if is_http(url) else url


def with_retries(action: Callable[[], T], url: str, *, first_contact: bool = False) -> T:
    """At `first_contact`, a host that gives no answer at all is given up on early: it is likely a typo."""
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
                passing = status in (408, 429) or status >= 500
            else:
                final = isinstance(error, FileNotFoundError | PermissionError | ImportError | ValueError)
                passing = not final and not (first_contact and attempt == 2)
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            if not passing or attempt == len(BACKOFF_SECONDS):
                raise UserError(f"Cannot read {shown(url)}: {cause}") from error
            wait = max(BACKOFF_SECONDS[attempt], _retry_after(getattr(response, "headers", None)))
            logger.warning("Reading %s failed (%s); trying again in %.1f s.", shown(url), cause, wait)
            if _exiting.wait(wait):
                raise
            attempt += 1


def _retry_after(headers: Any) -> float:
    value = (headers.get("Retry-After") if headers else None) or "0"
    try:
        seconds = (
            float(value) if value[0].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
        )
    except ValueError:
        return 0.0
    return min(seconds, _LONGEST_RETRY_AFTER)


def _get(url: str, byte_range: str) -> Any:
    request = urllib.request.Request(url, headers={"Range": f"bytes={byte_range}"})
    return urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)


def http_size(url: str) -> int:
    """The size in bytes, or -1 where the server does not tell. It asks by GET: signed URLs refuse HEAD."""

    def ask() -> int:
        with _get(url, "0-") as response:
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            size = size or response.headers.get("Content-Length", "")
            return int(size) if size.isdigit() else -1

    return with_retries(ask, url, first_contact=True)


def discard(stream: IO[bytes], count: int) -> None:
    """Moves forward in a stream that cannot seek."""
    while count > 0:
        block = stream.read(min(count, 1 << 20))
        if not block:
            raise EOFError("the file ends too early")
        count -= len(block)


class RemoteFile(io.RawIOBase):
    """A seekable file that reconnects at the byte where a read failed."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size = url, size
        self._position = 0
        self._stream: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position != self._position:
            self._disconnect()
            self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if not len(buffer) or 0 <= self._size <= self._position:
            return 0
        block = with_retries(lambda: self._read(len(buffer)), self._url)
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read(self, count: int) -> bytes:
        try:
            if self._stream is None:
                self._connect()
            block = self._stream.read(count)
            if not block and self._position < self._size:
                raise ConnectionError(f"the connection ended at byte {self._position} of {self._size}")
            return block
        except Exception:
            self._disconnect()
            raise

    def _connect(self) -> None:
        if is_http(self._url):
            self._stream = _get(self._url, f"{self._position}-")
            if self._stream.status != 206:  # the server ignores ranges
                discard(self._stream, self._position)
        else:
            filesystem, path = fsspec.url_to_fs(self._url)
            self._stream = filesystem.open(path, "rb")
            self._stream.seek(self._position)

    def _disconnect(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()
