"""Where the built-in files lie, and what a hub id looks like."""

import re
from pathlib import Path

ASSETS = Path(__file__).resolve().parents[2] / "assets"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
