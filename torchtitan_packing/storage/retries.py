"""Repeats remote requests that fail, and turns the libraries' errors into one kind."""

import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import urllib3

from torchtitan_packing.errors import UserError
from torchtitan_packing.quoting import shown

logger = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_VARIABLE = "TORCHTITAN_PACKING_RETRY_SECONDS"
_RETRY_SECONDS = 180.0
_FIRST_WAIT = 0.5
_LONGEST_WAIT = 15.0
_LONGEST_RETRY_AFTER = 600.0
_FEW_TRIES = 3
_SLEEP_SECONDS = 0.2
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")  # as in RateLimit: "api";r=0;t=240

_answered: set[str] = set()
"""The hosts and buckets that this process has reached."""
_is_brief = ContextVar("is_brief", default=False)


class StorageError(OSError, UserError):
    """A remote request has failed for good. Unless a subclass says more, that tells nothing about the file."""

    def __init__(self, message: object) -> None:
        super().__init__(shown(str(message)))

    def __str__(self) -> str:
        return str(self.args[0])


class NoSuchFile(StorageError, FileNotFoundError):
    """The server has answered that the file or its bucket does not exist."""


class AlreadyExists(StorageError, FileExistsError):
    """A file that was to be created exists, with other content."""


class FileChanged(StorageError):
    """The file is no longer the version that was asked for."""


class Outage(StorageError):
    """A server that has answered before fails or is silent, so the same request may succeed later."""


def is_outage(error: BaseException | None) -> bool:
    """Whether `error` is an `Outage`, or explains one."""
    while error is not None and not isinstance(error, Outage):
        error = error.__cause__ or error.__context__
    return error is not None


@contextmanager
def unless_gone() -> Iterator[None]:
    """Leaves the block if what it reads is missing, damaged or forbidden. An outage is still raised."""
    try:
        yield
    except UserError as error:
        if is_outage(error):
            raise


@contextmanager
def briefly() -> Iterator[None]:
    """In the block, this thread's requests get only a few tries. It is for work that can be left for later."""
    token = _is_brief.set(True)
    try:
        yield
    finally:
        _is_brief.reset(token)


def with_retries(
    action: Callable[[], T], url: object, *, verb: str = "read", first_contact: bool = False
) -> T:
    """Repeats `action` with backoff, be it a request, a read of a body or a call to fsspec or the hub.

    `first_contact` marks a look-up with which the use of a location begins. If that gets no answer from a host
    that has never given one, a name is likely mistyped or credentials are missing, so it gets only a few tries.
    """
    host = _host(url)
    waits = _waits()
    tries = 0
    while True:
        tries += 1
        try:
            result = action()
        except UserError:
            raise
        except Exception as error:
            status = _status(error)
            if status or isinstance(error, FileNotFoundError):
                _answered.add(host)
            is_stranger = first_contact and host not in _answered
            is_brief = is_stranger or _is_brief.get() or _is_denial(error)
            wait = next(waits, None)
            if wait is None or not _may_pass(error) or (is_brief and tries >= _FEW_TRIES):
                raise as_storage_error(error, url, verb) from None
            if not _is_brief.get():
                wait = max(wait, _retry_after(getattr(_response(error), "headers", None) or {}))
            logger.warning(
                "Could not %s %s (%s); trying again in %.1f s.", verb, shown(str(url)), _cause(error), wait
            )
            if not _sleep(wait):
                raise as_storage_error(error, url, verb) from None
        else:
            _answered.add(host)
            return result


def as_storage_error(error: Exception, url: object, verb: str) -> StorageError:
    kind = StorageError
    if isinstance(error, FileNotFoundError) or _status(error) == 404:
        kind = NoSuchFile
    elif isinstance(error, FileExistsError) or _status(error) == 412:
        kind = AlreadyExists
    elif _may_pass(error) and not _is_denial(error) and _host(url) in _answered:
        kind = Outage
    failure = kind(f"Cannot {verb} {url}: {_cause(error)}")
    failure.filename = shown(str(url))
    return failure


def _host(url: object) -> str:
    return "/".join(str(url).split("/")[:3])


def _waits() -> Iterator[float]:
    """The waits between tries. A total below the default shortens each of them, and keeps their number."""
    setting = os.environ.get(RETRY_VARIABLE)
    try:
        left = float(setting or _RETRY_SECONDS)
    except ValueError:
        raise UserError(f"{RETRY_VARIABLE} is {setting!r}. Set it to a number of seconds.") from None
    scale = min(left / _RETRY_SECONDS, 1.0)
    wait = _FIRST_WAIT
    while left > 0:
        yield wait * scale
        left -= wait * scale
        wait = min(2 * wait, _LONGEST_WAIT)


def _cause(error: Exception) -> str:
    """The libraries' errors quote URLs with their queries, which is also why those errors are not chained."""
    return re.sub(r"\?\S+", "", shown(f"{type(error).__name__}: {error}").strip().splitlines()[0])


def _response(error: BaseException) -> Any:
    """s3fs keeps botocore's error as the cause of its own, and so does the hub's client."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((response for response in responses if response is not None), error)


def _status(error: Exception) -> int | None:
    response = _response(error)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    values = (getattr(response, name, None) for name in ("status_code", "status", "code"))
    return next((value for value in values if isinstance(value, int)), None)


def _is_denial(error: Exception) -> bool:
    """A denial may pass while credentials are renewed. gcsfs tells of one only in its message."""
    return isinstance(error, PermissionError) or _status(error) == 403 or str(error).startswith("Forbidden")


def _may_pass(error: Exception) -> bool:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):  # of a download's own disk
        return False
    if _is_denial(error) or isinstance(error, TimeoutError):  # S3 answers a stalled upload with 400.
        return True
    if status := _status(error):
        return status in (408, 409, 429) or (status >= 500 and status != 501)
    return not isinstance(error, FileNotFoundError | FileExistsError | ImportError | ValueError | TypeError)


def _sleep(seconds: float) -> bool:
    """Returns False as soon as Python begins to exit, which waits for the threads that read ahead."""
    end = time.monotonic() + seconds
    with ThreadPoolExecutor(1) as pool:
        while (left := end - time.monotonic()) > 0:
            try:
                pool.submit(time.sleep, min(left, _SLEEP_SECONDS)).result()
            except RuntimeError:
                # A pool takes no more work then. `atexit` would tell us only after the wait.
                return False
    return True


def _retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds that `Retry-After` asks for, or those until a used-up `RateLimit` is renewed."""
    seconds = [0.0, *map(float, _USED_UP.findall(headers.get("RateLimit", "")))]
    with suppress(urllib3.exceptions.InvalidHeader):
        seconds.append(urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0")))
    return min(max(seconds), _LONGEST_RETRY_AFTER)
