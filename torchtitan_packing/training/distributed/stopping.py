"""Requests to stop, and the lock that keeps a second job out of a folder."""

import errno
import fcntl
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)


def stopping_signals() -> list[str]:
    """The names of those that torchrun passes on to its workers. Under nohup, a hang-up is not one."""
    names = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT")
    ignored = {"SIGHUP"} if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else set()
    named = {"SIGTERM", "SIGINT", *map(str.strip, names.split(","))}
    return sorted(named.intersection(signal.Signals.__members__) - ignored)


class StopRequest:
    """Set by a stopping signal, or when torchrun is gone: its workers would otherwise train on unseen."""

    def __init__(self) -> None:
        self._signalled = False
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def is_set(self) -> bool:
        return self._signalled or self._torchrun not in (None, os.getppid())

    def listen(self) -> None:
        for name in stopping_signals():
            signal.signal(signal.Signals[name], self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C ends the process at once.


@contextmanager
def locked(lock: Path, folder: Path) -> Iterator[None]:
    """Holds a POSIX lock, which ends with this process however it dies, and which no child inherits."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a+") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"Another job ({lock.read_text()}) is using {folder}. "
                    "Wait for it to end, or give this job its own job.dump_folder."
                ) from None
            logger.warning("%s cannot be locked (%s): make sure that no other job uses it.", folder, error)
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        yield
