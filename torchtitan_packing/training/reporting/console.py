"""What a job prints: its log, and the log's copy in the dump folder."""

import io
import logging
import os
import re
import sys
import time
from collections import deque
from contextlib import suppress
from typing import TextIO

from torchtitan_packing.progress import local_rank
from torchtitan_packing.quoting import printable, shown
from torchtitan_packing.storage import Mirror


class _Formatter(logging.Formatter):
    """Messages quote users' paths and text, so they are escaped first and coloured afterwards."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        message = printable(shown(record.message))
        if record.levelno >= logging.WARNING:
            message = f"Warning: {message}"
        if colours := getattr(record, "colours", None):
            fields = re.split(r"(?<=[^:\s])  (?=\w+:)", message)
            message = "  ".join(f"\x1b[{colour}m{field}\x1b[0m" for colour, field in zip(colours, fields))
        rank = f"[rank{os.environ.get('RANK', 0)}] " if "," in os.environ.get("LOG_RANK", "") else ""
        return f"{rank}{self.formatTime(record, '%H:%M:%S')}  {message}"


class _LogFile(logging.Handler):
    """Holds the lines back until the job knows its dump folder, and has locked it."""

    def __init__(self) -> None:
        super().__init__()
        self.folder: Mirror | None = None
        self.held: deque[str] = deque(maxlen=10_000)

    def emit(self, record: logging.LogRecord) -> None:
        self.write(f"{'Warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}")

    def write(self, message: str) -> None:
        self.held.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {printable(shown(message))}\n")
        if self.folder is not None:
            # A full disk is reported where it matters: by the metrics, and by the next save.
            with suppress(OSError), (self.folder.local / "train.log").open("a", encoding="utf-8") as file:
                file.writelines(self.held)
                self.held.clear()


_log_file = _LogFile()


def keep_log(folder: Mirror) -> None:
    """Appends all that has been logged, and all that follows, to `train.log` in `folder`."""
    _log_file.folder = folder


def set_up_logging(stream: TextIO | None = None) -> logging.Handler:
    """Only rank 0 prints, unless `LOG_RANK` lists the local ranks that print on every node."""
    if listed := os.environ.get("LOG_RANK"):
        speaks = str(local_rank()) in listed.replace(" ", "").split(",")
    else:
        speaks = os.environ.get("RANK", "0") == "0"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may hold what the locale cannot print.
    handler = logging.StreamHandler(stream or sys.stdout) if speaks else logging.NullHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("torchtitan_packing")
    logger.handlers = [handler, _log_file]
    logger.propagate = False
    _log_file.folder = None
    _log_file.held.clear()
    logger.setLevel(logging.INFO)
    return handler


def print_error(message: object) -> None:
    print(f"error: {printable(shown(str(message)))}", file=sys.stderr, flush=True)
    _log_file.write(f"error: {message}")
    if _log_file.folder is not None:
        _log_file.folder.try_upload()
