"""Packs pieces into rows, given only their lengths.

Two algorithms are tried, and the better result is kept. Closing each row with a piece or pair that fits exactly
works best when rows hold many pieces. The other algorithm is plain best-fit decreasing.

A loader state is resumed by packing its block again, so **what these functions return is part of the state's
format and must never change**. They use integer arithmetic and stable sorts only, and tests pin them. A better
packer needs a new name, which only new states use.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from torchtitan_packing.errors import UserError

Rows = list[list[int]]

# `_close_exactly` keeps one bit for each possible length, which is too slow for longer pieces.
_MAX_EXACT_LENGTH = 1 << 20


class _Packed(NamedTuple):
    rows: Rows  # each starts with the piece that opened it: the longest, or an overdue one
    gaps: list[int]  # the room left in each row


def pack(lengths: Any, seq_len: int) -> Rows:
    """Returns rows of indices into `lengths` (a list, array or tensor). Each row sums to at most `seq_len`.

    Every index appears once, and there are never more rows than best-fit decreasing needs. Indices ascend
    within a row, and rows follow the indices of their longest pieces, so nothing is sorted by length.
    """
    return in_arrival_order(fewest_rows(_checked(lengths, seq_len), int(seq_len), overdue=0).rows)


def pack_at_most(lengths: list[int], seq_len: int, most: int) -> Rows:
    """Like `pack`, with at most `most` pieces in a row. Every length must be above 0.

    A row takes the longest piece left. It then always takes the longest piece that still leaves room for the
    shortest ones in all its other slots, because short pieces that are left to the end could not fill a row.
    """
    rows = pack(lengths, seq_len)
    if max(map(len, rows), default=0) <= most:
        return rows
    left = sorted(range(len(lengths)), key=lengths.__getitem__)
    rows = []
    sizes = [lengths[index] for index in left]
    while left:
        row = [left.pop()]
        gap = seq_len - sizes.pop()
        while left and len(row) < most and sizes[0] <= gap:
            shortest = list(accumulate(sizes[: most - len(row)], initial=0))
            slots = bisect_right(shortest, gap) - 1
            at = bisect_right(sizes, gap - shortest[slots - 1]) - 1
            row.append(left.pop(at))
            gap -= sizes.pop(at)
        rows.append(row)
    return in_arrival_order(rows)


def _checked(lengths: Any, seq_len: int) -> list[int]:
    if seq_len < 1:
        raise UserError(f"seq_len is {seq_len}; it must be at least 1.")
    array = np.asarray(lengths.tolist() if hasattr(lengths, "tolist") else list(lengths))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UserError(f"lengths must be a flat sequence of integers, not {array.ndim}-D {array.dtype}.")
    wrong = np.flatnonzero((array < 0) | (array > seq_len))
    if wrong.size:
        raise UserError(
            f"lengths[{wrong[0]}] is {array[wrong[0]]}; a length must be from 0 to seq_len ({seq_len}). "
            "Split or drop longer documents before packing."
        )
    return array.tolist()


def in_arrival_order(rows: Rows) -> Rows:
    rows.sort(key=lambda row: row[0])
    for row in rows:
        row.sort()
    return rows


def fewest_rows(lengths: list[int], seq_len: int, overdue: int) -> _Packed:
    """Returns the best packing. The first `overdue` pieces open rows; only migrating an old state uses that."""
    if not 0 < max(lengths, default=0) <= _MAX_EXACT_LENGTH:
        return _best_fit(lengths, seq_len)
    exact = _close_exactly(lengths, seq_len, overdue, slack=0)
    room = sum(exact.gaps)
    if room < seq_len and room - max(exact.gaps) <= len(exact.rows) * seq_len // 8192:
        return exact  # no row can be saved, and nearly all the room is in one row
    results = [exact, _best_fit(lengths, seq_len)]
    if len(lengths) < 3 * len(exact.rows) and seq_len >= 256:
        # Short pieces are scarce, so also try saving them for rows that no single piece nearly fills.
        results.append(_close_exactly(lengths, seq_len, overdue, slack=seq_len // 256))

    def cost(result: _Packed) -> tuple[int, int]:
        # With equally many rows, prefer the result whose free space is concentrated in a few rows.
        return len(result.rows), -sum(gap * gap for row, gap in zip(*result) if gap and min(row) >= overdue)

    return min(results, key=cost)


def _best_fit(lengths: list[int], seq_len: int) -> _Packed:
    """Puts each piece, longest first, into the fullest row that has room for it."""
    rows: Rows = []
    gaps: list[int] = []
    rows_by_gap: dict[int, list[int]] = {}
    open_gaps: list[int] = []  # the keys of rows_by_gap, ascending
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        at = bisect_left(open_gaps, length)
        if at == len(open_gaps):
            number = len(rows)
            gap = seq_len - length
            rows.append([index])
            gaps.append(gap)
        else:
            waiting = rows_by_gap[open_gaps[at]]
            number = waiting.pop()
            if not waiting:
                del rows_by_gap[open_gaps.pop(at)]
            rows[number].append(index)
            gap = gaps[number] = gaps[number] - length
        if gap in rows_by_gap:
            rows_by_gap[gap].append(number)
        else:
            rows_by_gap[gap] = [number]
            insort(open_gaps, gap)
    return _Packed(rows, gaps)


def _close_exactly(lengths: list[int], seq_len: int, overdue: int, slack: int) -> _Packed:
    """Open each row with the longest piece left, and close it with a piece or a pair that fits exactly.

    A single piece that leaves at most `slack` counts as exact. The first `overdue` pieces open the first
    rows, which keeps them out of the last and emptiest row. At least one length must be above 0.
    """
    waiting: dict[int, list[int]] = defaultdict(list)  # by length; the earliest piece is popped first
    for index in range(len(lengths) - 1, -1, -1):
        waiting[lengths[index]].append(index)
    empty = waiting.pop(0, [])
    sizes = sorted(waiting)  # the distinct lengths of the remaining pieces
    # `sizes` as a bit set and as its mirror image. A shift and an AND find all pairs with a given sum.
    span = 2 * sizes[-1]
    digits = bytearray(b"0" * (span + 1))
    for size in sizes:
        digits[size] = ord("1")
    bits = int(digits[::-1], 2)
    mirrored = int(digits, 2)

    def shorter_of_pair(total: int) -> int:
        """Returns the shorter of the most even pair that sums to `total`, or 0. Short pieces are scarce."""
        half = total // 2
        if 2 * half == total and len(waiting.get(half, ())) < 2:
            half -= 1
        return max((bits & ((2 << half) - 1) & (mirrored >> (span - total))).bit_length() - 1, 0)

    rows: Rows = []
    gaps: list[int] = []
    urgent = sorted(set(lengths[:overdue]) - {0})
    while sizes:
        while urgent and not (waiting[urgent[-1]] and waiting[urgent[-1]][-1] < overdue):
            urgent.pop()
        row: list[int] = []
        gap = seq_len
        size = (urgent or sizes)[-1]
        while True:
            pieces = waiting[size]
            row.append(pieces.pop())
            gap -= size
            if not pieces:
                del sizes[bisect_left(sizes, size)]
                bits ^= 1 << size
                mirrored ^= 1 << (span - size)
            if not sizes or gap < sizes[0]:
                break
            size = sizes[bisect_right(sizes, gap) - 1]
            if gap - size <= slack or gap > 3 * sizes[-1]:
                continue
            if gap <= 2 * sizes[-1] and (shorter := shorter_of_pair(gap)):
                size = gap - shorter
            elif size == sizes[-1]:
                # The row cannot be closed yet. Leave room for two fairly short pieces, which pair up easily.
                fitting = bisect_right(sizes, gap - 2 * sizes[len(sizes) // 4])
                size = sizes[fitting - 1] if fitting else size
        rows.append(row)
        gaps.append(gap)
    rows[0] += empty
    return _Packed(rows, gaps)
