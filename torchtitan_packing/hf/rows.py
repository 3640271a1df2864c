"""Reads the rows that a collator is given, those of `pack_dataset` and those of the stream, as pieces."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtitan_packing.data import unweighted
from torchtitan_packing.data.packing.collate import OPTIONAL_KEYS, matters
from torchtitan_packing.data.sources.columns import TOKEN_MASKS
from torchtitan_packing.errors import UserError
from torchtitan_packing.segments import IGNORE_INDEX, positions_from_seq_lens

TokenizedRow = Mapping[str, Any]
StreamRow = tuple[Mapping[str, Tensor], Tensor]


def pieces_of(row: TokenizedRow, column: str = "input_ids") -> list[Tensor]:
    if "seq_lengths" not in row:
        raise UserError(
            "A row has no seq_lengths, so its documents cannot be told apart. Pack the data with pack_dataset, "
            "and set remove_unused_columns=False, or the Trainer removes that column."
        )
    values = torch.from_numpy(np.asarray(row[column]).astype(np.int64))
    lengths = [int(length) for length in row["seq_lengths"] if length]
    if sum(lengths) != len(values) or min(lengths, default=0) < 0:
        raise UserError(
            f"A row has {len(values)} {column}, which its seq_lengths {lengths} do not add up to."
        )
    return list(values.split(lengths)) if lengths else []


def masked_pieces(row: TokenizedRow, column: str) -> list[Tensor]:
    """The pieces of `column`, with -100 for each token that one of the row's masks leaves out."""
    result = pieces_of(row, column)
    if row.get("attention_mask") is not None and not np.all(np.asarray(row["attention_mask"])):
        raise UserError("A row's attention_mask holds zeros, so it is padded. Tokenize without padding.")
    unweighted.check_unbranched(row)
    masks = [name for name in TOKEN_MASKS if row.get(name) is not None]
    for name in masks:
        check_mask(name, np.asarray(row[name]))
    for name in masks + _weights_as_masks(row):
        result = [piece.where(mask == 1, IGNORE_INDEX) for piece, mask in zip(result, pieces_of(row, name))]
    return result


def _weights_as_masks(row: TokenizedRow) -> list[str]:
    """The columns that give each token the weight 0 or 1. Any other weight is refused."""
    masks = []
    for name in unweighted.weight_columns(row):
        if row[name] is None:
            continue
        values = np.asarray(row[name])
        if not np.isin(values, (0, 1) if values.ndim else 1).all():
            raise unweighted.weights_refused(f"A row has weights in its column {name}", "remove the column")
        if values.ndim:
            masks.append(name)
    return masks


def label_pieces(row: TokenizedRow) -> list[Tensor]:
    return masked_pieces(row, "labels" if "labels" in row else "input_ids")


def check_mask(name: str, values: np.ndarray) -> None:
    if values.ndim != 1 or not np.isin(values, (0, 1)).all():
        raise UserError(
            f"{name} must be a list with a 0 or a 1 for each token: a token counts or it does not, and has no "
            "weight. Mend the column, or remove it."
        )


def unshifted(row: StreamRow) -> TokenizedRow:
    """A row of the stream in the form of `pack_dataset`'s.

    Its labels are shifted already, and a model shifts them again. So each moves one column to the right, and
    the last gets a column of padding to stand on. Not every model would take `shift_labels` instead.
    """
    inputs, labels = row
    unweighted.check_batch({key: inputs[key] for key in OPTIONAL_KEYS if matters(key, inputs, labels)})
    seq_lens = inputs["seq_lens"]
    positions = inputs.get("positions")
    if positions is not None and not torch.equal(positions, positions_from_seq_lens(seq_lens[None])[0]):
        raise UserError(
            "transformers takes documents from positions, so packing.mask_documents and "
            "packing.reset_positions must be both on or both off."
        )
    return {
        "input_ids": torch.cat([inputs["input"], inputs["input"].new_zeros(1)]),
        "labels": torch.cat([labels.new_full((1,), IGNORE_INDEX), labels]),
        "seq_lengths": [*seq_lens[seq_lens > 0].tolist(), 1],
    }
