"""Lets torch collate rows of which only some have `loss_weights` or `shared_lens`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from torchtitan_packing.compat import register_collate
from torchtitan_packing.segments import IGNORE_INDEX


class RowInputs(dict[str, torch.Tensor]):
    """A single row's `input_dict`. Looking up an optional key that it lacks gives what that absence means."""

    labels: torch.Tensor

    def __missing__(self, key: str) -> torch.Tensor:
        if key == "loss_weights":
            return (self.labels != IGNORE_INDEX).float()
        if key == "shared_lens":
            return torch.zeros_like(self["seq_lens"])
        raise KeyError(key)


def with_same_keys(rows: Sequence[dict[str, torch.Tensor]]) -> None:
    """Gives each row every key that one of them has. Collators take the keys of the first row."""
    for key in dict.fromkeys(key for row in rows for key in row):
        for row in rows:
            row[key] = row[key]  # which looks a missing key up


def _collate_rows(rows: Sequence[RowInputs]) -> dict[str, Any]:
    with_same_keys(rows)
    return default_collate(list(map(dict, rows)))


register_collate(RowInputs, _collate_rows)
