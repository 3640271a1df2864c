"""The `[packing]` section."""

from dataclasses import dataclass
from typing import Literal

from torchtitan_packing.data.sources.settings import Overflow, check_settings
from torchtitan_packing.errors import UserError

Strategy = Literal["bfd", "wrapped", "none"]

NEWEST_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class PackingConfig:
    """How documents become rows."""

    order: Literal["stream", "global"] = "stream"
    """`stream` starts at once. `global` first indexes the data, and shuffles all rows of each source."""

    strategy: Strategy = "bfd"
    """`bfd` packs whole documents by best fit, `wrapped` concatenates and cuts, `none` gives each a row."""

    overflow: Overflow = "split"
    """What happens to a document that is longer than a row."""

    mask_documents: bool = True
    """Keep attention inside each document. Off gives plain causal attention over the row."""

    reset_positions: bool = True
    """Start each document at position 0. Off lets positions run on through the row."""

    shuffle: bool = True
    """Shuffle each epoch: all rows in global order, or else the files and the rows of each window."""

    seed: int = 0
    """The seed of the shuffle."""

    shuffle_files: int = 8
    """How many files of a source are read in turn when shuffling."""

    window_rows: int = 512
    """Rows that a lane packs at a time (fewer above 8,192 tokens). More fill rows better; fewer start sooner."""

    lanes: int = 1
    """Independent streams over disjoint parts of the data, so that ranks share the tokenizing."""

    group_rows: int = 0
    """With N, rows of like attention cost come in runs of N. Set it to the global batch size."""

    balance: bool = True
    """Deal the rows of a global batch to the ranks by attention cost. The batch stays the same."""

    version: int | None = None
    """The rules that decide the rows, 1 or 2. Unset, a new run takes the newest and a resumed run its own."""

    def __post_init__(self) -> None:
        if self.version not in (None, *range(1, NEWEST_VERSION + 1)):
            raise UserError(f"packing.version is {self.version}; this release has 1 to {NEWEST_VERSION}.")
        check_settings(self, "packing", seed=0, shuffle_files=1, window_rows=1, lanes=1, group_rows=0)
