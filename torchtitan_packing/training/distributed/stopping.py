"""Requests to stop. Before the first step they end the process, and from then on the trainer asks for them."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
        self._is_deferred = threading.Event()
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def is_set(self) -> bool:
        return self._signalled or self._torchrun not in (None, os.getppid())

    def listen(self) -> None:
        for name in stopping_signals():
            signal.signal(signal.Signals[name], self._note)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Until `defer` is called, a request ends the process. What it does by then survives a kill.

        A thread does that, because Python runs no signal handler while the main thread waits in a collective.
        """
        reader, writer = socket.socketpair()
        reader.settimeout(0.5)
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        watcher = threading.Thread(target=self._watch, args=[reader], daemon=True)
        with reader, writer:
            watcher.start()
            try:
                yield
            finally:
                self.defer()
                signal.set_wakeup_fd(before)
                writer.shutdown(socket.SHUT_WR)
                watcher.join()

    def defer(self) -> None:
        """From now on, the caller asks `is_set` and saves before it stops."""
        self._is_deferred.set()

    def _watch(self, signals: socket.socket) -> None:
        stopping = {signal.Signals[name] for name in stopping_signals()}
        while not self._is_deferred.is_set():
            arrived = b""
            with suppress(TimeoutError):
                arrived = signals.recv(64)  # one byte for each signal
            is_told = self.is_set() or not stopping.isdisjoint(arrived)
            if is_told and not self._is_deferred.is_set():
                logger.info("Told to stop, with nothing to save.")
                os._exit(0)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C ends the process at once.
