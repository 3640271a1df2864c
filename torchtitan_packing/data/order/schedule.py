"""The arithmetic that orders rows: which source gives row `g`, grouping by cost, and dealing rows to ranks.

A loader state names rows by number, so the schedule and the grouping must never change.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from torchtitan_packing.data.packing.permutation import Permutation

GROUPED_RUNS = 16  # runs of `group_rows` that are sorted by cost together; fewer would not be alike
_STRIP_ROWS = 64  # Wider runs are sorted in strips, which bounds the costs that a rank looks up for a row.


class _Phase(NamedTuple):
    """A stretch of rows in which no source runs out."""

    given: Sequence[int]
    """Each source's rows before it."""

    sums: list[int]
    """The running sums of the sources' weights, from 0."""


def _halve(sums: list[int], rows: int, low: int, high: int) -> tuple[int, int, bool]:
    """The middle of some sources, how many of their first `rows` lie below it, and whether the next does."""
    middle = (low + high) // 2
    half = sums[middle] - sums[low]
    both = sums[high] - sums[low] or 1
    below, rest = divmod(rows * half + both // 2, both)
    return middle, below, rest + half >= both


class Schedule:
    """Maps a row of a mix to its source, by integer arithmetic alone.

    The sources are halved again and again. Of any first `n` rows, a half gives its share, rounded. So a source is
    never off by more than half a row for each halving. `totals` has each source's rows, or is None for no end.
    """

    def __init__(self, weights: Sequence[int], totals: Sequence[int] | None) -> None:
        start = [0] * len(weights)
        if totals is None:
            self.rows = None
            self._phases = [_Phase(start, [0, *accumulate(weights)])]
        else:
            # What all sources have given whenever one runs out. Between two of these, the rows are the weights.
            ends = [
                [min(total, last * weight // last_weight) for total, weight in zip(totals, weights)]
                for last, last_weight in zip(totals, weights)
            ]
            ends.sort(key=sum)
            self.rows = sum(totals)
            self._phases = [
                _Phase(before, [0, *accumulate(b - a for a, b in zip(before, after))])
                for before, after in zip([start, *ends], ends)
            ]
        self._firsts = [sum(phase.given) for phase in self._phases]

    def __getitem__(self, row: int) -> tuple[int, int]:
        """The row's source, and how many rows that source gave before it."""
        phase, row = self._phase(row)
        low = 0
        high = len(phase.given)
        while high - low > 1:
            middle, below, is_below = _halve(phase.sums, row, low, high)
            if is_below:
                row = below
                high = middle
            else:
                row = row - below
                low = middle
        return low, phase.given[low] + row

    def given(self, rows: int) -> list[int]:
        """How many of the first `rows` each source gives."""
        phase, rows = self._phase(rows if self.rows is None else min(rows, self.rows))

        def shared(rows: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [phase.given[low] + rows]
            middle, below, _ = _halve(phase.sums, rows, low, high)
            return shared(below, low, middle) + shared(rows - below, middle, high)

        return shared(rows, 0, len(phase.given))

    def _phase(self, row: int) -> tuple[_Phase, int]:
        number = bisect_right(self._firsts, row) - 1
        return self._phases[number], row - self._firsts[number]


def sorted_strip(
    group: range,
    row: int,
    run_rows: int,
    runs: int,
    key: str,
    kind_and_cost: Callable[[int], tuple[int, int]],
) -> dict[int, int]:
    """Reorders the rows of `group` that lie where `row` does in their runs, so that a run has rows of like cost.

    Returns, for each of those rows, the row that takes its place. That is always one of the same kind, so
    the weights of a mix hold.
    """
    strips = -(-run_rows // _STRIP_ROWS)
    strip = row % run_rows * strips // run_rows
    columns = range(-(-strip * run_rows // strips), -(-(strip + 1) * run_rows // strips))
    order = Permutation(runs, key)
    first = row - row % (runs * run_rows)
    rows = [first + order[rank] * run_rows + column for rank in range(runs) for column in columns]
    rows = [row for row in rows if row in group]
    keys = {row: kind_and_cost(row) for row in rows}
    places = sorted(rows, key=lambda row: keys[row][0])
    return dict(zip(places, sorted(rows, key=keys.__getitem__)))


def deal(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Equally many rows for each rank: the costliest row left goes to the rank with the least work.

    Each rank's rows come costliest first, so the ranks' micro-batches are alike too.
    """
    rows_of_rank: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for row in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, rank = heapq.heappop(loads)
        rows_of_rank[rank].append(row)
        if len(rows_of_rank[rank]) < len(costs) // ranks:
            heapq.heappush(loads, (load + costs[row], rank))
    return rows_of_rank
