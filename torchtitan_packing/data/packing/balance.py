"""What a row costs, and how a step's rows are shared among ranks."""

import heapq
from collections.abc import Sequence

from torchtitan_packing.data.packing.pieces import Row


def attention_cost(row: Row, seq_len: int) -> int:
    """The sum of squared segment lengths, padding included. All other work is the same for every row."""
    lengths = [piece.length for piece in row]
    return sum(n * n for n in lengths) + (seq_len - sum(lengths)) ** 2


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
