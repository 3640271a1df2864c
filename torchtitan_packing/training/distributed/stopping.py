"""Requests to stop, and the lock that keeps a second job out of a folder."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType

from filelock import FileLock, Timeout

from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)


def stopping_signals() -> list[str]:
    """The names of the signals that torchrun passes on to its workers. Under nohup, SIGHUP is left out."""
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
    """Keeps other jobs out of a local `folder`. The lock ends with this process, however it dies."""
    with ExitStack() as stack:
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            # A soft lock would outlive a killed job, and refuse its restart.
            stack.enter_context(FileLock(lock, blocking=False, fallback_to_soft=False))
        except Timeout:
            raise UserError(
                f"Another job ({lock.read_text()}) is using {folder}. "
                "Wait for it to end, or give this job its own job.dump_folder."
            ) from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s): make sure that no other job uses it.", folder, error)
        lock.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
