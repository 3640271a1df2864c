"""Rows of pieces to tensors. Only here are a token store's tokens read."""

from collections.abc import Sequence

import numpy as np
import torch

from torchtitan_packing.data.documents.encoder import check_ids
from torchtitan_packing.data.packing.pieces import Row
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.sources.mapped import MappedShard
from torchtitan_packing.data.sources.records import Tokens, place
from torchtitan_packing.segments import IGNORE_INDEX, positions_from_seq_lens

Tensors = tuple[dict[str, torch.Tensor], torch.Tensor]


def _check_maps(rows: Sequence[Row], recipe: Recipe) -> None:
    """A file that was cut since its documents were packed must be noticed before they are read."""
    for source, file in {(piece.document.source, piece.document.file) for row in rows for piece in row}:
        if isinstance(shard := recipe.sources[source].shards[file], MappedShard):
            shard.tokens.check_length()
            if shard.labels:
                shard.labels.check_length()


def _fill(row: Row, inputs: np.ndarray, labels: np.ndarray, seq_lens: np.ndarray) -> None:
    """Padding is token 0, in a segment of its own."""
    at = 0
    for segment, (document, start, length, _) in enumerate(row):
        inputs[at : at + length] = document.ids[start : start + length]
        labels[at : at + length] = document.labels[start + 1 : start + length + 1]
        seq_lens[segment] = length
        at += length
    if at < len(inputs):
        inputs[at:], labels[at:], seq_lens[len(row)] = 0, IGNORE_INDEX, len(inputs) - at


def _tensors(
    rows: Sequence[Row], recipe: Recipe, inputs: np.ndarray, labels: np.ndarray, seq_lens: np.ndarray
) -> Tensors:
    """Takes the filled arrays of one row, or of a batch."""
    # Stored tokens meet the vocabulary only here. As unsigned numbers, negative ids are too large as well.
    if recipe.vocab_size and max(int(inputs.view(np.uint64).max()), labels.max()) >= recipe.vocab_size:
        for document in (piece.document for row in rows for piece in row):
            name = recipe.sources[document.source].shards[document.file].name
            check_ids(
                Tokens(document.ids, document.labels),
                recipe.vocab_size,
                place(name, document.record, document.line),
            )

    batch = {"input": torch.from_numpy(inputs), "seq_lens": torch.from_numpy(seq_lens)}
    if not recipe.packing.reset_positions:
        batch["positions"] = torch.arange(recipe.seq_len).expand(inputs.shape).contiguous()
    elif not recipe.packing.mask_documents:
        batch["positions"] = positions_from_seq_lens(batch["seq_lens"].view(len(rows), -1)).view(inputs.shape)
    if not recipe.packing.mask_documents:
        seq_lens[..., 0], seq_lens[..., 1:] = recipe.seq_len, 0
    return batch, torch.from_numpy(labels)


def batch_tensors(rows: Sequence[Row], recipe: Recipe) -> Tensors:
    inputs_BT, labels_BT = (np.empty((len(rows), recipe.seq_len), np.int64) for _ in range(2))
    seq_lens_BS = np.zeros((len(rows), max(map(len, rows)) + 1), np.int64)
    _check_maps(rows, recipe)
    for b, row in enumerate(rows):
        _fill(row, inputs_BT[b], labels_BT[b], seq_lens_BS[b])
    return _tensors(rows, recipe, inputs_BT, labels_BT, seq_lens_BS)


def row_tensors(row: Row, recipe: Recipe) -> Tensors:
    """Here `seq_lens` is as wide as the row, so that any rows collate."""
    length = recipe.seq_len
    arrays = np.empty(length, np.int64), np.empty(length, np.int64), np.zeros(length, np.int64)
    _check_maps([row], recipe)
    _fill(row, *arrays)
    return _tensors([row], recipe, *arrays)


def token_sources(rows: Sequence[Row], seq_len: int) -> torch.Tensor:
    """The number of each token's source, as `[rows, seq_len]`. Padding has 0."""
    sources_BT = np.zeros((len(rows), seq_len), np.int64)
    for sources_T, row in zip(sources_BT, rows):
        at = 0
        for piece in row:
            sources_T[at : at + piece.length] = piece.document.source
            at += piece.length
    return torch.from_numpy(sources_BT)
