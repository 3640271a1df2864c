"""Finds the keys that each token sees in rows whose documents share prefixes. All of it runs on the host.

    seq_lens     [5, 3, 2]
    shared_lens  [0, 2, 0]
    token        0 1 2 3 4   5 6 7   8 9
    documents    0 1 2 3 4
                 0 1         5 6 7
                                     8 9
    hidden from  8 8 5 5 5   8 8 8   10 10

Tokens are numbered through the whole batch. Their numbers rise along each document.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from torchtitan_packing.segments.lengths import Segments


def visible_ranges(segments: Segments, window: int | None, chunk: int | None) -> Tensor:
    """[2, B, T] columns: the first key that each token sees, and the first later query that does not see it."""
    rows, width = segments.shape
    first = np.empty(rows * width, dtype=np.int64)
    hidden_from = np.empty_like(first)
    for shared, document, left_behind in _documents(segments):
        own = document[shared:]
        first[own] = document[_first_position(np.arange(shared, len(document)), window, chunk)]
        hidden_from[left_behind] = own[-1] + 1
    ranges = np.stack([first, hidden_from]).reshape(2, rows, width)
    return torch.from_numpy(ranges - width * np.arange(rows)[:, None])


def gathered_keys(segments: Segments, window: int | None, chunk: int | None) -> tuple[Tensor, Tensor]:
    """Returns the tokens that each segment sees, which end in its own, and [2, segments] counts.

    The counts are those of its queries and of its keys. With `chunk`, each chunk is a segment.
    """
    keys = []
    query_counts = []
    for shared, document, _ in _documents(segments):
        cuts = range(shared - shared % chunk + chunk, len(document), chunk) if chunk else ()
        for start, end in pairwise([shared, *cuts, len(document)]):
            keys.append(document[_first_position(np.array(start), window, chunk) : end].astype(np.int32))
            query_counts.append(end - start)
    counts = np.array([query_counts, [len(tokens) for tokens in keys]])
    return torch.from_numpy(np.concatenate(keys)), torch.from_numpy(counts)


def _documents(segments: Segments) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields each segment's shared length, its document's tokens, and those that the next one does not share.

    The arrays are views of one buffer, which the next segment overwrites from its shared length on.
    """
    assert segments.shared is not None
    shared_lens = segments.shared.tolist()
    tokens = np.empty(segments.shape[1], dtype=np.int64)
    start = 0
    for length, (shared, next_shared) in zip(segments.lengths.tolist(), pairwise([*shared_lens, 0])):
        document = tokens[: shared + length]
        document[shared:] = np.arange(start, start + length)
        yield shared, document, document[next_shared:]
        start += length


def _first_position(positions: np.ndarray, window: int | None, chunk: int | None) -> np.ndarray:
    """The position of the first key that a query at each of these positions sees."""
    first = np.zeros_like(positions) if chunk is None else positions - positions % chunk
    return first if window is None else np.maximum(first, positions - (window - 1))
