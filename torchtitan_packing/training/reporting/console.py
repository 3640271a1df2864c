"""What a job prints, and from which ranks."""

import io
import logging
import os
import re
import sys
from typing import TextIO

from torchtitan_packing.errors import printable
from torchtitan_packing.training.distributed.ranks import local_rank


class _Formatter(logging.Formatter):
    """Messages quote users' paths and text, so they are escaped first and coloured afterwards."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        message = printable(record.message)
        if record.levelno >= logging.WARNING:
            message = f"Warning: {message}"
        if colours := getattr(record, "colours", None):
            fields = re.split(r"(?<=[^:\s])  (?=\w+:)", message)
            message = "  ".join(f"\x1b[{colour}m{field}\x1b[0m" for colour, field in zip(colours, fields))
        rank = f"[rank{os.environ.get('RANK', 0)}] " if "," in os.environ.get("LOG_RANK", "") else ""
        return f"{rank}{self.formatTime(record, '%H:%M:%S')}  {message}"


def set_up_logging(stream: TextIO | None = None) -> logging.Handler:
    """Rank 0 speaks; or, on every node, the local ranks that `LOG_RANK` lists."""
    if listed := os.environ.get("LOG_RANK"):
        speaks = str(local_rank()) in listed.replace(" ", "").split(",")
    else:
        speaks = os.environ.get("RANK", "0") == "0"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may hold what the locale cannot print.
    handler = logging.StreamHandler(stream or sys.stdout) if speaks else logging.NullHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("torchtitan_packing")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    return handler


def print_error(message: object) -> None:
    print(f"error: {printable(str(message))}", file=sys.stderr, flush=True)
