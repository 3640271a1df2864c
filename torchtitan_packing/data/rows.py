"""Rows of pieces to tensors. Only here are a token store's tokens read."""

from collections.abc import Sequence

import numpy as np
import torch

from torchtitan_packing.data.chat import IGNORE
from torchtitan_packing.data.documents import check_ids
from torchtitan_packing.data.pieces import Row
from torchtitan_packing.data.readers.records import place
from torchtitan_packing.data.recipe import Recipe
from torchtitan_packing.segments import positions_from_seq_lens

Tensors = tuple[dict[str, torch.Tensor], torch.Tensor]


def to_arrays(rows: Sequence[Row], recipe: Recipe) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The inputs and labels, each `[len(rows), seq_len]`. Padding is token 0, in a segment of its own."""
    seq_len, packing = recipe.seq_len, recipe.packing
    shape = (len(rows), seq_len)
    inputs_BT, labels_BT = np.empty(shape, np.int64), np.empty(shape, np.int64)
    seq_lens_BT = np.zeros(shape, np.int64)
    for b, row in enumerate(rows):
        inputs, labels, seq_lens = inputs_BT[b], labels_BT[b], seq_lens_BT[b]
        at = 0
        for segment, (document, start, length, _) in enumerate(row):
            inputs[at : at + length] = document.ids[start : start + length]
            labels[at : at + length] = document.labels[start + 1 : start + length + 1]
            seq_lens[segment] = length
            at += length
        if at < seq_len:
            inputs[at:], labels[at:], seq_lens[len(row)] = 0, IGNORE, seq_len - at

    # Stored tokens meet the vocabulary only here. As unsigned numbers, negative ids are too large as well.
    if recipe.vocab_size and max(int(inputs_BT.view(np.uint64).max()), labels_BT.max()) >= recipe.vocab_size:
        for document in (piece.document for row in rows for piece in row):
            name = recipe.sources[document.source].shards[document.file].name
            check_ids(document[:2], recipe.vocab_size, place(name, document.record, document.line))

    arrays = {"input": inputs_BT, "seq_lens": seq_lens_BT}
    if not packing.reset_positions:
        arrays["positions"] = np.tile(np.arange(seq_len), (len(rows), 1))
    elif not packing.mask_documents:
        arrays["positions"] = positions_from_seq_lens(torch.from_numpy(seq_lens_BT)).numpy()
    if not packing.mask_documents:
        seq_lens_BT[:, 0], seq_lens_BT[:, 1:] = seq_len, 0
    return arrays, labels_BT


def batch_tensors(rows: Sequence[Row], recipe: Recipe) -> Tensors:
    arrays, labels = to_arrays(rows, recipe)
    return {key: torch.from_numpy(array) for key, array in arrays.items()}, torch.from_numpy(labels)


def row_tensors(row: Row, recipe: Recipe) -> Tensors:
    arrays, labels = to_arrays([row], recipe)
    return {key: torch.from_numpy(array[0]) for key, array in arrays.items()}, torch.from_numpy(labels[0])
