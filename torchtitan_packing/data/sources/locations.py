"""Where the built-in files lie, what a hub id looks like, and where tokens can be written."""

import re
from pathlib import Path

from torchtitan_packing.errors import UserError

ASSETS = Path(__file__).resolve().parents[2] / "assets"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def local_folder(location: str, setting: str) -> Path:
    """A folder for files that are mapped into memory."""
    if "://" in location:
        raise UserError(
            f"{setting} is {location}. Tokens are mapped into memory: give a local or mounted folder."
        )
    return Path(location).expanduser()
