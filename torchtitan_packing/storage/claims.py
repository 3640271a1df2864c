"""Tells which job has a folder in a bucket."""

import os
import socket
import uuid
from pathlib import Path

from torchtitan_packing.errors import UserError

_claims: dict[Path, str] = {}


def claim(folder: Path) -> None:
    """Takes over a folder in a bucket. The newest job wins, as a machine that vanishes cannot release it."""
    _claims[folder] = f"process {os.getpid()} on {socket.gethostname()}, {uuid.uuid4().hex[:8]}"
    (folder / ".lock").write_text(_claims[folder])


def check_claim(folder: Path) -> None:
    if folder in _claims and (owner := (folder / ".lock").read_text()) != _claims[folder]:
        raise UserError(f"Another job ({owner}) has taken over {folder}")
