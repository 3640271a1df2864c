"""Lays a run of documents out in rows, from their offsets alone.

A loader state names rows by number, so what these functions return must never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from torchtitan_packing.data.packing.packer import pack, pack_at_most
from torchtitan_packing.data.packing.settings import OverflowOrAuto, SharePrefixes, Strategy
from torchtitan_packing.data.sources.records import Counts

_BLOCK_PIECES = 1 << 16  # packed together, which wastes about one row


@dataclass(frozen=True)
class Layout:
    """The settings that decide a source's rows."""

    seq_len: int
    strategy: Strategy
    overflow: OverflowOrAuto
    max_documents: int = 0
    share_prefixes: Literal[SharePrefixes, "merge_unweighted"] = "off"
    """`merge_unweighted` merges only documents that have no target in common, so that no weights arise."""

    held_out: float = 0.0
    """The share of the records that `validation.fraction` keeps out of the rows."""

    def __repr__(self) -> str:
        """Row indexes are named after this, and keep the names of releases that lacked the last two fields."""
        unset = ("share_prefixes", "off"), ("held_out", 0)
        shown = (f"{key}={value!r}" for key, value in vars(self).items() if (key, value) not in unset)
        return f"Layout({', '.join(shown)})"


class Bounds(NamedTuple):
    """Where a run of records and their documents begin, and the last ends, in tokens from the run's start."""

    records: np.ndarray
    documents: np.ndarray

    def record_at(self, tokens: np.ndarray) -> np.ndarray:
        return self.records.searchsorted(tokens, "right") - 1


class Spans(NamedTuple):
    """Stretches of input tokens, each inside one document. They count tokens as `Bounds` does."""

    starts: np.ndarray
    lengths: np.ndarray

    def only(self, which: np.ndarray) -> "Spans":
        return Spans(self.starts[which], self.lengths[which])


def kept_spans(
    bounds: Bounds, layout: Layout, conversations: Sequence[int] = (), held_out: Sequence[int] = ()
) -> tuple[Spans, Counts]:
    """What the overflow policy leaves of each document, apart from those of the records numbered in `held_out`.

    The documents that start at `conversations` are not split.
    """
    whole = Spans(bounds.documents[:-1], np.diff(bounds.documents) - 1)
    whole = whole.only(whole.lengths > 0)
    if held_out:
        whole = whole.only(~np.isin(bounds.record_at(whole.starts), held_out))
    is_long = whole.lengths > layout.seq_len
    is_truncated = is_long & ((layout.overflow == "truncate") | np.isin(whole.starts, conversations))
    left = np.where(is_truncated, layout.seq_len, 0 if layout.overflow == "drop" else whole.lengths)
    kept = Spans(whole.starts, np.where(is_long, left, whole.lengths))
    kept = kept.only(kept.lengths > 0)
    return kept, Counts(
        documents=len(kept.lengths),
        tokens=int(kept.lengths.sum()),
        empty=int((np.diff(bounds.records) < 2).sum()),
        held_out=len(held_out),
        lost_tokens=int(whole.lengths.sum() - kept.lengths.sum()),
        truncated=int(is_truncated.sum()),
        **{"dropped" if layout.overflow == "drop" else "split": int((is_long & ~is_truncated).sum())},
    )


def without(spans: Spans, consumed: Spans) -> Spans:
    """What is left of the sorted `spans`. No consumed span overlaps another, or starts before its document's."""
    ends = np.append(spans.starts + spans.lengths, 0)
    limits = ends[spans.starts.searchsorted(consumed.starts, "right") - 1]
    inside = consumed.starts < limits
    starts = np.sort(np.append(spans.starts, np.minimum(consumed.starts + consumed.lengths, limits)[inside]))
    lengths = np.sort(np.append(ends[:-1], consumed.starts[inside])) - starts
    return Spans(starts, lengths).only(lengths > 0)


def lay_out(spans: Spans, layout: Layout) -> tuple[Spans, np.ndarray]:
    """The pieces, one row after another, and the number of each row's first piece, with one for the end."""
    if layout.strategy == "none":
        pieces = cut(spans, layout.seq_len)
        return pieces, np.arange(len(pieces.starts) + 1)
    strategy = {"bfd": _best_fit, "wrapped": _wrapped}[layout.strategy]
    return strategy(spans, layout.seq_len, layout.max_documents)


def cut(spans: Spans, seq_len: int, columns: np.ndarray | int = 0) -> Spans:
    """Cuts each span at the ends of rows, as if it began in its row at `columns`."""
    counts = -(-(spans.lengths + columns) // seq_len)
    nth = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    row_starts = np.repeat(spans.starts - columns, counts) + nth * seq_len
    starts = np.maximum(row_starts, np.repeat(spans.starts, counts))
    ends = np.minimum(row_starts + seq_len, np.repeat(spans.starts + spans.lengths, counts))
    return Spans(starts, ends - starts)


def packing_blocks(pieces: int) -> list[np.ndarray]:
    """The numbers of the pieces that are packed together."""
    return np.array_split(np.arange(pieces), pieces // _BLOCK_PIECES + 1)


def _best_fit(spans: Spans, seq_len: int, most: int) -> tuple[Spans, np.ndarray]:
    pieces = cut(spans, seq_len)
    order = []
    sizes = [np.zeros(1, np.int64)]
    for block in packing_blocks(len(pieces.starts)):
        lengths = pieces.lengths[block]
        rows = pack_at_most(lengths.tolist(), seq_len, most) if most else pack(lengths, seq_len)
        order.append(block[np.fromiter(chain.from_iterable(rows), np.int64, len(block))])
        sizes.append(np.fromiter(map(len, rows), np.int64, len(rows)))
    return pieces.only(np.concatenate(order)), np.cumsum(np.concatenate(sizes))


def _wrapped(spans: Spans, seq_len: int, most: int) -> tuple[Spans, np.ndarray]:
    def columns(spans: Spans) -> np.ndarray:
        return (np.cumsum(spans.lengths) - spans.lengths) % seq_len

    pieces = cut(spans, seq_len, columns(spans))
    numbers = np.arange(len(pieces.starts))
    starts_row = columns(pieces) == 0
    if most:  # A row with too many pieces becomes several rows.
        starts_row = (numbers - np.maximum.accumulate(numbers * starts_row)) % most == 0
    return pieces, np.append(numbers[starts_row], len(numbers))
