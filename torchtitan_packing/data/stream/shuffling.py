"""The order of a window's rows."""

from collections import Counter

import numpy as np

from torchtitan_packing.data.packing.balance import attention_cost
from torchtitan_packing.data.packing.pieces import Row
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.stream.reading_order import seeded

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio


def order_rows(rows: list[Row], recipe: Recipe, lane: int, first_row: int) -> list[Row]:
    packing = recipe.packing
    if packing.shuffle:
        rows = [
            rows[i]
            for i in seeded("rows", recipe.shuffle_seed, recipe.stage, lane, first_row).permutation(len(rows))
        ]
    turns = first_row + np.arange(len(rows))
    if packing.group_rows:
        # A run's rank in cost follows from its number alone, so all lanes compute the same order.
        runs = (turns * packing.lanes + lane) // packing.group_rows
        return _spread(
            sorted(rows, key=lambda row: attention_cost(row, recipe.seq_len)), runs, recipe.shuffle_seed
        )
    if len(recipe.sources) > 1 and (packing.shuffle or packing.strategy == "bfd"):
        # Chance alone would put the shares of a few hundred rows off by several percent.
        return _spread(sorted(rows, key=_main_source), turns * packing.lanes + lane, recipe.shuffle_seed)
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
