"""The `[packing]` section."""

from dataclasses import dataclass
from typing import Literal

from torchtitan_packing.data.sources.settings import Overflow, check_settings
from torchtitan_packing.errors import UserError

Strategy = Literal["bfd", "wrapped", "none"]

LossReduction = Literal["token", "record"]

Order = Literal["stream", "global"]

OverflowOrAuto = Literal["auto", Overflow]

SharePrefixes = Literal["off", "merge", "tree"]


@dataclass(frozen=True, kw_only=True)
class PackingConfig:
    """How documents become rows."""

    order: Literal["auto", "stream", "global"] = "auto"
    """`global` tokenizes a source first and shuffles all its rows; `stream` starts at once; `auto` chooses."""

    strategy: Strategy = "bfd"
    """`bfd` packs whole documents by best fit, `wrapped` concatenates and cuts, `none` gives each a row."""

    overflow: OverflowOrAuto = "auto"
    """For a document longer than a row. `auto` splits text, and truncates chats if at most 1% of targets go."""

    max_documents: int = 0
    """The most documents in a row, not counting its padding. 0 means no limit."""

    share_prefixes: SharePrefixes | None = None
    """Compute tokens once that neighbouring chats begin with. Unset, the trainer chooses `tree` or `merge`."""

    mask_documents: bool = True
    """Keep attention inside each document. Off gives plain causal attention over the row."""

    reset_positions: bool = True
    """Start each document at position 0. Off lets positions run on through the row."""

    shuffle: bool = True
    """Shuffle each epoch: all rows in global order, or the files and each block's rows in stream order."""

    seed: int = 0
    """The seed of the shuffle."""

    shuffle_files: int = 8
    """In stream order, how many files of a source are read side by side when shuffling."""

    window_rows: int = 512
    """In stream order, the rows that are packed and shuffled together. More fill better; fewer start sooner."""

    lanes: int | None = None
    """The parts into which streams are split, so that ranks share the tokenizing. Unset, it follows the data."""

    group_rows: int = 0
    """With N, rows of like attention cost come in runs of N. Set it to the global batch size."""

    balance: bool = True
    """Deal the rows of a global batch to the ranks by attention cost. The batch stays the same."""

    def __post_init__(self) -> None:
        check_settings(self, "packing", seed=0, shuffle_files=1, window_rows=1, group_rows=0, max_documents=0)
        if self.lanes is not None:
            check_settings(self, "packing", lanes=1)
        if self.share_prefixes == "tree" and (reason := self.why_no_trees()):
            raise UserError(f"packing.share_prefixes is 'tree', but {reason}. Set it to 'merge'.")

    def why_no_trees(self) -> str | None:
        """Which of these settings rules out rows with branches, if any does."""
        for key in ("mask_documents", "reset_positions"):
            if not getattr(self, key):
                return f"packing.{key} is off"
        if self.strategy == "wrapped":
            return "packing.strategy is 'wrapped', which cuts documents at the end of each row"
        if self.strategy == "none":
            return "packing.strategy is 'none', which gives each document a row of its own"
        return None
