"""Keeps two jobs out of one folder."""

import logging
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)

_claims: dict[Path, str] = {}


@contextmanager
def locked(lock: Path, folder: Path, advice: str) -> Iterator[None]:
    """Keeps other jobs out of a local `folder`. The lock ends with this process, however it dies."""
    with ExitStack() as stack:
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            # A soft lock would outlive a killed job, and refuse its restart.
            stack.enter_context(FileLock(lock, blocking=False, fallback_to_soft=False))
        except Timeout:
            raise UserError(
                f"Another job ({lock.read_text()}) is using {folder}. Wait for it to end, or {advice}."
            ) from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s): make sure that no other job uses it.", folder, error)
        lock.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield


def claim(folder: Path) -> None:
    """Takes over a folder in a bucket. The newest job wins, as a machine that vanishes cannot release it."""
    _claims[folder] = f"process {os.getpid()} on {socket.gethostname()}, {uuid.uuid4().hex[:8]}"
    (folder / ".lock").write_text(_claims[folder])


def check_claim(folder: Path) -> None:
    if folder in _claims and (owner := (folder / ".lock").read_text()) != _claims[folder]:
        raise UserError(f"Another job ({owner}) has taken over {folder}")
