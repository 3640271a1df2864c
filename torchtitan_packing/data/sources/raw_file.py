"""Reads the bytes of local and remote files, and keeps at most `MAX_OPEN` of them open."""

import io
import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchtitan_packing.storage import FileChanged, FileStat, is_url, with_retries
from torchtitan_packing.storage.reading import connect

MAX_OPEN = 128

# Open streams, least recently used first. A reader removes its stream while it reads, so no lock is needed.
_idle: OrderedDict[object, Any] = OrderedDict()


def local_state(file: str | int) -> FileStat:
    """The tag includes the ctime, because a program can set the mtime back."""
    status = os.stat(file)
    return FileStat(status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}")


class RawFile(io.RawIOBase):
    """A seekable file that reopens at its position after a failed read, or after `MAX_OPEN` closed it.

    `check` is called with the file's stat at the first read, after a failed one, and when the stat changes.
    """

    def __init__(self, url: str, size: int, check: Callable[[FileStat], None]) -> None:
        self._url = url
        self._size = size
        self._check = check
        self._position = 0
        self._key = object()
        self._seen: FileStat | None = None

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
        if not len(buffer):
            return 0
        if not is_url(self._url):
            block = self._read(len(buffer))
        elif 0 <= self._size <= self._position:
            return 0
        else:
            block = self._download(len(buffer))
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _download(self, count: int) -> bytes:
        with suppress(FileChanged):
            return with_retries(lambda: self._read(count), self._url)
        # The new connection gives `check` the new stat.
        return with_retries(lambda: self._read(count), self._url)

    def _read(self, count: int) -> bytes:
        stream = _idle.pop(self._key, None)
        seen = self._seen
        try:
            if not is_url(self._url):
                stream = stream or io.FileIO(self._url)
                block = os.pread(stream.fileno(), count, self._position)
                seen = local_state(stream.fileno())
            else:
                if stream is None:
                    stream, seen = connect(self._url, self._position)
                block = stream.read(count)
            if seen and seen != self._seen:
                self._check(seen)
                self._seen = seen
            if not block and self._position < self._size:
                raise ConnectionError(f"it ended at byte {self._position} of {self._size}")
        except BaseException:
            self._seen = (
                None  # Without a tag, only `check` can tell that the next connection has the same file.
            )
            if stream is not None:
                stream.close()
            raise
        _idle[self._key] = stream
        if len(_idle) > MAX_OPEN:
            _idle.popitem(last=False)[1].close()
        return block

    def _disconnect(self) -> None:
        if (stream := _idle.pop(self._key, None)) is not None:
            stream.close()
