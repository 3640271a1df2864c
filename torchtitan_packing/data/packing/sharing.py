"""Finds the tokens that neighbouring documents begin with alike, and lays such documents out together.

    document        B 1 2 3 E    B 1 2 3 E 4 E    B 1 2    B 1 2 7 8 E
    input tokens        4              6            2           5
    shared              0              4            2           2

Each document is compared with the one in the last segment. The second continues the first and the third is a
prefix of the second, so these three merge into one segment. The fourth branches off, in a segment of its own.
The documents that hang together in this way are a family, which the packer sees as one length.

A loader state names rows by number, so what these functions return must never change.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from torchtitan_packing.data.packing.layout import Layout, Spans, cut, lay_out, packing_blocks
from torchtitan_packing.data.packing.packer import pack_at_most
from torchtitan_packing.segments import IGNORE_INDEX

ReadBeginnings = Callable[[Spans], Iterable[tuple[int, np.ndarray, np.ndarray]]]
"""Gives the number, ids and unshifted labels of each span that begins a document, in the files' order."""

# A branch must share this many tokens, or this part of the shorter document. A short system prompt would
# otherwise chain all records together, and they would no longer be shuffled.
_LEAST_BRANCH_TOKENS = 32
_LEAST_BRANCH_PART = 4

# A family that fills a row costs one part in this many more than its tokens, since smaller families pack and
# shuffle better. The later numbers are tried while the rows have more padding than one part in `_PADDING_PART`.
_LUMP_PARTS = (8, 4, 2)
_PADDING_PART = 64


class _Compared(NamedTuple):
    """Each array has an entry for each piece that may share."""

    numbers: np.ndarray
    common: np.ndarray
    """The input tokens in common with the document in the last segment."""

    opens_segment: np.ndarray


class _Families(NamedTuple):
    """Each array has an entry for each piece. Those of one family are in the order in which they share."""

    pieces: Spans
    shared: np.ndarray
    opens_segment: np.ndarray
    family: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        """The tokens that each family takes in a row."""
        return np.bincount(self.family, self.pieces.lengths - self.shared).astype(np.int64)


def lay_out_sharing(
    spans: Spans, layout: Layout, read: ReadBeginnings
) -> tuple[Spans, np.ndarray, np.ndarray]:
    """As `lay_out`, and also how many leading tokens of each piece its row already holds."""
    if layout.share_prefixes != "off":
        pieces = cut(spans, layout.seq_len)
        compared = _compare(read(pieces), layout)
        merged = _families(pieces, compared, np.zeros(compared.opens_segment.sum(), np.int64))
        tried = _pack_trees(pieces, compared, layout) if layout.share_prefixes == "tree" else []
        # Trees that save little may leave more of their rows empty than they save.
        may_save_a_row = all(merged.lengths.sum() <= (len(rows) - 1) * layout.seq_len for _, rows in tried)
        if may_save_a_row and (tried or merged.shared.any()):
            tried.append((merged, _pack(merged, layout)))
        if tried:
            return _in_rows(*min(tried, key=lambda way: len(way[1])))
    pieces, firsts = lay_out(spans, layout)
    return pieces, firsts, np.zeros_like(pieces.lengths)


def _pack_trees(
    pieces: Spans, compared: _Compared, layout: Layout
) -> list[tuple[_Families, list[list[int]]]]:
    """Ways to share, each with its rows, until one fills them well."""
    tried = []
    for found in _ways_to_branch(pieces, compared, layout):
        if not found.shared.any():
            break
        rows = _pack(found, layout)
        tried.append((found, rows))
        padding = (len(rows) - 1) * layout.seq_len - found.lengths.sum()
        if padding * _PADDING_PART <= len(rows) * layout.seq_len:
            break
    return tried


def _ways_to_branch(pieces: Spans, compared: _Compared, layout: Layout) -> Iterator[_Families]:
    """The first way shares most. The others cut trees elsewhere, which may fill the rows better."""
    firsts = np.flatnonzero(compared.opens_segment)
    if not len(firsts):
        return
    lengths = np.maximum.reduceat(pieces.lengths[compared.numbers], firsts)
    shorter = np.minimum(lengths, np.roll(lengths, 1))
    common = compared.common[firsts]
    common[(common < _LEAST_BRANCH_TOKENS) & (common * _LEAST_BRANCH_PART < shorter)] = 0
    cheapest: list[Callable[..., list[int]]] = [partial(_cheapest_roots, lump_part=n) for n in _LUMP_PARTS]
    for choose_roots in (*cheapest, _filling_roots):
        branches = common.copy()
        branches[choose_roots(lengths, common, layout)] = 0
        yield _families(pieces, compared, branches)


def _compare(documents: Iterable[tuple[int, np.ndarray, np.ndarray]], layout: Layout) -> _Compared:
    found = []
    longest = np.empty(0, np.int64)
    is_taken = np.empty(0, bool)  # which tokens of the segment are targets
    for number, ids, labels in documents:
        is_target = labels[1:] != IGNORE_INDEX
        targets = np.count_nonzero(is_target)
        # Plain text is left alone. So is a document with other labels than its ids: a token can have only one.
        if targets == len(is_target) or targets != np.count_nonzero(labels[1:] == ids[1:]):
            continue
        size = min(len(ids), len(longest))
        differs = np.flatnonzero(ids[:size] != longest[:size])
        # The last token before they differ has two labels, so it stands twice.
        common = max((int(differs[0]) if len(differs) else size) - 1, 0)
        merges = size > 0 and common == size - 1
        if layout.share_prefixes == "merge_unweighted":
            merges = merges and not (is_taken[:common] & is_target[:common]).any()
            if merges:
                both = is_taken[:common] | is_target[:common]
                is_target = np.concatenate([both, is_taken[common:], is_target[common:]])
            is_taken = is_target
        if not merges or len(ids) > len(longest):
            longest = ids
        found.append((number, common, not merges))
    numbers, commons, opens_segment = np.array(found, np.int64).reshape(-1, 3).T
    return _Compared(numbers, commons, opens_segment.astype(bool))


def _families(pieces: Spans, compared: _Compared, branches: np.ndarray) -> _Families:
    """`branches` has the tokens that each of the compared segments shares."""
    others = np.delete(np.arange(len(pieces.starts)), compared.numbers)
    numbers = np.append(compared.numbers, others)
    opens_segment = np.append(compared.opens_segment, np.ones(len(others), bool))
    shared = np.append(compared.common, np.zeros_like(others))
    shared[np.flatnonzero(compared.opens_segment)] = branches
    is_root = shared == 0
    in_arrival_order = np.argsort(np.argsort(numbers[is_root]))
    return _Families(pieces.only(numbers), shared, opens_segment, in_arrival_order[np.cumsum(is_root) - 1])


def _cheapest_roots(lengths: np.ndarray, shared: np.ndarray, layout: Layout, lump_part: int) -> list[int]:
    """The segments at which to cut, so that each family fits a row and all together cost least.

    `lengths` are those of the segments' whole documents.
    """
    ends = np.cumsum(lengths - shared)
    begins = ends - lengths  # These never fall. A family from `a` to `b` has `ends[b] - begins[a]` tokens.
    numbers = np.arange(len(lengths))
    earliest = np.maximum.accumulate(np.where(shared, 0, numbers))
    earliest = np.maximum(earliest, begins.searchsorted(ends - layout.seq_len))
    earliest = np.maximum(earliest, numbers - _most_segments(layout) + 1)

    costs = np.zeros(len(lengths) + 1, np.int64)  # of all segments before each one
    root_of = []
    for last, first in enumerate(earliest.tolist()):
        sizes = ends[last] - begins[first : last + 1]
        choices = costs[first : last + 1] + sizes * (sizes + lump_part * layout.seq_len)
        best = int(choices.argmin())
        costs[last + 1] = choices[best]
        root_of.append(first + best)

    roots = [root_of[-1]]
    while roots[-1]:
        roots.append(root_of[roots[-1] - 1])
    return roots


def _filling_roots(lengths: np.ndarray, shared: np.ndarray, layout: Layout) -> list[int]:
    """Cuts wherever a row would be full if the segments followed each other."""
    roots = []
    room = segments = 0
    for number, (length, common) in enumerate(zip(lengths.tolist(), shared.tolist())):
        room -= length - common
        segments += 1
        if room < 0 or segments > _most_segments(layout):
            roots.append(number)
            room = layout.seq_len - length
            segments = 1
    return roots


def _most_segments(layout: Layout) -> int:
    return 1 if layout.strategy == "none" else layout.max_documents or layout.seq_len


def _pack(found: _Families, layout: Layout) -> list[list[int]]:
    """Rows of families. Those that would give a row too many segments are packed again."""
    lengths = found.lengths
    segments = np.bincount(found.family[found.opens_segment])
    most = _most_segments(layout)
    rows = []
    for left in packing_blocks(len(lengths)):
        while len(left):
            packed = [left[row] for row in pack_at_most(lengths[left].tolist(), layout.seq_len, most)]
            fitting = [np.cumsum(segments[row]).searchsorted(most, "right") for row in packed]
            rows += [row[:count].tolist() for row, count in zip(packed, fitting)]
            left = np.concatenate([row[count:] for row, count in zip(packed, fitting)])
    return rows


def _in_rows(found: _Families, rows: list[list[int]]) -> tuple[Spans, np.ndarray, np.ndarray]:
    places = np.argsort(np.fromiter(chain.from_iterable(rows), np.int64))[found.family]
    order = np.argsort(places, kind="stable")
    firsts = places[order].searchsorted(np.cumsum([0, *map(len, rows)]))
    return found.pieces.only(order), firsts, found.shared[order]
