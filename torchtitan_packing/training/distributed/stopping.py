"""Requests to stop, and the lock that keeps a second job out of a folder."""

import logging
import os
import signal
from types import FrameType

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
