"""Locks that hold across machines: on a file system whose `flock` does not, and in a bucket."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from torchtitan_packing.errors import UserError
from torchtitan_packing.storage.retries import AlreadyExists, NoSuchFile, briefly
from torchtitan_packing.storage.writing import create

logger = logging.getLogger(__name__)

LEASE_SECONDS = 60.0
"""A holder that gives no sign of life for this long is taken for dead."""

_RENEWALS_PER_LEASE = 12


class SharedLock:
    """A lock in a local or mounted folder.

    On GPFS, and on Lustre with `localflock`, `flock` holds only within a machine, so a lease keeps the other
    machines out. A waiter times a dead holder's lease from this object's first try, so keep the object.
    """

    def __init__(self, file: Path) -> None:
        self._flock = FileLock(file)
        self._lease = SoftFileLease(f"{file}.lease", lease_duration=LEASE_SECONDS)

    @contextmanager
    def held(self, wait: bool = True) -> Iterator[None]:
        """Without `wait`, a lock that is taken raises filelock's `Timeout`."""
        with self._flock.acquire(blocking=wait), self._lease.acquire(blocking=wait, poll_interval=0.2):
            yield


@contextmanager
def locked(lock: Path, folder: Path, advice: str) -> Iterator[None]:
    """Keeps other jobs out of a local `folder`. One that died on another machine does until its lease ends."""
    with ExitStack() as stack:
        lock.parent.mkdir(parents=True, exist_ok=True)
        lease = SoftFileLease(f"{lock}.lease", lease_duration=LEASE_SECONDS)
        try:
            # A soft lock would outlive a killed job, and refuse its restart.
            stack.enter_context(FileLock(lock, blocking=False, fallback_to_soft=False))
            stack.enter_context(lease.acquire(timeout=1.25 * LEASE_SECONDS))
        except Timeout:
            raise _in_use(lock.read_text(), folder, advice) from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s): make sure that no other job uses it.", folder, error)
        lock.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield


def _in_use(holder: str, folder: Path, advice: str) -> UserError:
    return UserError(f"Another job ({holder}) is using {folder}. Wait for it to end, or {advice}.")


class BucketLease:
    """A file in a bucket that its holder keeps rewriting. It holds a line that names the job, and a note."""

    def __init__(self, file: Path, folder: Path, advice: str) -> None:
        self._file = file
        self._folder = folder
        self._advice = advice
        self._holder = f"process {os.getpid()} on {socket.gethostname()}, {uuid.uuid4().hex[:8]}"
        self._writing = threading.Lock()
        self.note = ""
        """For a job that takes the lease over. It starts as the note of the job that this one took it from."""

    @contextmanager
    def held(self) -> Iterator[None]:
        """Refuses if the holder is alive. After a block that ends with a note, the file stays with that note."""
        self._take()
        done = threading.Event()
        renewing = threading.Thread(target=self._keep_renewing, args=(done,), daemon=True)
        renewing.start()
        with ExitStack() as stack:
            stack.callback(self._release)
            stack.callback(renewing.join)
            stack.callback(done.set)
            yield

    def renew(self) -> None:
        """Writes the note, or raises if another job has taken the lease over."""
        with self._writing:
            self._check()
            self._file.write_bytes(self._content())

    def _content(self) -> bytes:
        return f"{self._holder}\n{time.time_ns()}\n{self.note}".encode()

    def _read(self) -> str | None:
        try:
            return self._file.read_text(errors="replace")
        except NoSuchFile:
            return None

    def _refusal(self, content: str | None) -> UserError:
        holder = (content or "now ended").partition("\n")[0]
        return _in_use(holder, self._folder, self._advice)

    def _check(self) -> None:
        content = self._read()
        if not (content or "").startswith(self._holder):
            raise self._refusal(content)

    def _take(self) -> None:
        with suppress(AlreadyExists):
            with create(self._file) as stream:
                stream.write(self._content())
            return
        content = self._read()
        if content is None:
            raise self._refusal(content)
        holder, _, note = [*content.split("\n", 2), "", ""][:3]
        for _ in range(2 * _RENEWALS_PER_LEASE if holder else 0):
            time.sleep(LEASE_SECONDS / _RENEWALS_PER_LEASE / 2)
            if self._read() != content:
                raise self._refusal(content)
        # An empty file is a plain mark of unfinished work.
        self.note = note if content else "unfinished"
        self._file.write_bytes(self._content())

    def _keep_renewing(self, done: threading.Event) -> None:
        while not done.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with suppress(UserError), briefly():  # The holder's own next `renew` reports it.
                self.renew()

    def _release(self) -> None:
        with suppress(UserError), briefly():
            self._check()
            if self.note:
                self._file.write_text(f"\n\n{self.note}")
            else:
                self._file.unlink()
