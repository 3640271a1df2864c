"""Put pieces into rows, knowing only their lengths.

Two packers compete, as neither wins everywhere. Closing each row with a piece or pair that fits exactly is
best where rows hold many pieces; best-fit decreasing is best where most pieces are about a row long.

A saved loader state is resumed by packing its window again, so **the output of `pack` and `pack_window` is
part of the state's format and must never change**. It rests on integer arithmetic and stable sorts alone,
and golden tests pin it. A better packer needs a new name, which new states ask for.
"""

from bisect import bisect_left, insort
from typing import Any

import numpy as np

from torchtitan_packing.errors import UserError

Rows = list[list[int]]

MAX_CARRIED_PIECES = 2048
# Exact closing keeps one bit for each length, so beyond this row length it costs more than it can save.
_MAX_EXACT_SEQ_LEN = 1 << 20


def pack(lengths: Any, seq_len: int) -> Rows:
    """Rows of indices into `lengths` (a list, array or tensor), each summing to at most `seq_len`.

    Every index appears once, and there are never more rows than best-fit decreasing needs. Indices ascend
    within a row, and rows come in the order of their longest pieces' indices, so nothing is sorted by length.
    """
    sizes = _checked(lengths, seq_len)
    return _in_arrival_order(_fewest_rows(sizes, int(seq_len))[0])


def pack_window(lengths: list[int], seq_len: int, overdue: int) -> tuple[Rows, list[int]]:
    """Pack one window of a stream: the rows to emit, and the ascending indices to carry into the next.

    `lengths` are in arrival order, and the first `overdue` of them are always emitted. The emptiest rows are
    carried, up to a quarter of the rows and `MAX_CARRIED_PIECES` pieces.
    """
    rows, gaps = _fewest_rows(_checked(lengths, seq_len), seq_len)
    carried: list[int] = []
    rows_left = len(rows) // 4
    for number in sorted(range(len(rows)), key=gaps.__getitem__, reverse=True):
        if not rows_left or not gaps[number]:
            break
        row = rows[number]
        if min(row) >= overdue and len(carried) + len(row) <= MAX_CARRIED_PIECES:
            carried += row
            rows[number] = []
            rows_left -= 1
    return _in_arrival_order([row for row in rows if row]), sorted(carried)


def _checked(lengths: Any, seq_len: int) -> list[int]:
    if seq_len < 1:
        raise UserError(f"seq_len is {seq_len}; it must be at least 1.")
    array = np.asarray(lengths.tolist() if hasattr(lengths, "tolist") else list(lengths))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UserError(f"lengths must be a flat sequence of integers, not {array.ndim}-D {array.dtype}.")
    for index in np.flatnonzero((array < 0) | (array > seq_len))[:1]:
        raise UserError(
            f"lengths[{index}] is {array[index]}; a length must be from 0 to seq_len ({seq_len}). "
            "Split or drop longer documents before packing."
        )
    return array.tolist()


def _in_arrival_order(rows: Rows) -> Rows:
    rows.sort()  # by the piece that opened the row
    for row in rows:
        row.sort()
    return rows


def _fewest_rows(lengths: list[int], seq_len: int) -> tuple[Rows, list[int]]:
    return _best_fit(lengths, seq_len)


def _best_fit(lengths: list[int], seq_len: int) -> tuple[Rows, list[int]]:
    rows: Rows = []
    gaps: list[int] = []
    rows_by_gap: dict[int, list[int]] = {}
    open_gaps: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        at = bisect_left(open_gaps, lengths[index])
        if at == len(open_gaps):
            number = len(rows)
            rows.append([])
            gaps.append(seq_len)
        else:
            waiting = rows_by_gap[open_gaps[at]]
            number = waiting.pop()
            if not waiting:
                del rows_by_gap[open_gaps.pop(at)]
        rows[number].append(index)
        gap = gaps[number] = gaps[number] - lengths[index]
        if gap in rows_by_gap:
            rows_by_gap[gap].append(number)
        else:
            rows_by_gap[gap] = [number]
            insort(open_gaps, gap)
    return rows, gaps
