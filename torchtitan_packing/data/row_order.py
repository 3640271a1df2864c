"""The order of a window's rows, and how a step's rows are dealt to ranks."""

import heapq
from collections import Counter
from collections.abc import Sequence

import numpy as np

from torchtitan_packing.data.pieces import Row
from torchtitan_packing.data.reading_order import seeded
from torchtitan_packing.data.recipe import Recipe

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio


def attention_cost(row: Row, seq_len: int) -> int:
    """The sum of squared segment lengths, padding included. All other work is the same for every row."""
    lengths = [piece.length for piece in row]
    return sum(n * n for n in lengths) + (seq_len - sum(lengths)) ** 2


def order_rows(rows: list[Row], recipe: Recipe, lane: int, first_row: int) -> list[Row]:
    packing = recipe.packing
    if packing.shuffle:
        rows = [
            rows[i]
            for i in seeded("rows", packing.seed, recipe.stage, lane, first_row).permutation(len(rows))
        ]
    turns = first_row + np.arange(len(rows))
    if packing.group_rows:
        # The run's number picks its rank in cost, so lanes agree on it without a word between them.
        runs = (turns * packing.lanes + lane) // packing.group_rows
        return _spread(sorted(rows, key=lambda row: attention_cost(row, recipe.seq_len)), runs, packing.seed)
    if len(recipe.sources) > 1 and (packing.shuffle or packing.strategy == "bfd"):
        # Chance alone would put the shares of a few hundred rows off by several percent.
        return _spread(sorted(rows, key=_main_source), turns * packing.lanes + lane, packing.seed)
    return rows


def _spread(ranked: list[Row], turns: np.ndarray, seed: int) -> list[Row]:
    """Orders rows so that any stretch samples the ranking evenly, and equal turns get neighbours in it."""
    keys = (turns.astype(np.uint64) + np.uint64(seed % 2**32)) * np.uint64(_GOLDEN) % np.uint64(2**32)
    return [ranked[i] for i in np.argsort(np.argsort(keys, kind="stable"), kind="stable")]


def _main_source(row: Row) -> tuple[int, int]:
    tokens: Counter[int] = Counter()
    for piece in row:
        tokens[piece.document.source] += piece.length
    return tokens.most_common(1)[0]


def deal(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Equally many rows for each rank: the dearest row left goes to the rank with the least work.

    Each rank's rows come dearest first, so the ranks' micro-batches are alike too.
    """
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for row in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, rank = heapq.heappop(loads)
        hands[rank].append(row)
        if len(hands[rank]) < len(costs) // ranks:
            heapq.heappush(loads, (load + costs[row], rank))
    return hands
