"""Lets torch collate rows of which only some have `loss_weights` or `shared_lens`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.utils.data import default_collate

from torchtitan_packing.compat import register_collate
from torchtitan_packing.segments import IGNORE_INDEX

_OPTIONAL_KEYS = ("loss_weights", "shared_lens")


class RowInputs(dict[str, torch.Tensor]):
    """A single row's `input_dict`, which knows what the absence of an optional key means."""

    labels: torch.Tensor

    def neutral(self, key: str) -> torch.Tensor:
        if key == "loss_weights":
            return (self.labels != IGNORE_INDEX).float()
        return torch.zeros_like(self["seq_lens"])

    def __missing__(self, key: str) -> NoReturn:
        """A collate_fn that takes the first row's keys must fail, as it drops the weights of other batches."""
        if key not in _OPTIONAL_KEYS:
            raise KeyError(key)
        raise KeyError(
            f"Only some rows have {key}, and this one does not. In a collate_fn of your own, pass the rows to "
            "torch.utils.data.default_collate first, which gives them all the same keys."
        )


def with_same_keys(rows: Sequence[RowInputs]) -> None:
    """Gives each row every key that one of them has. Collators take the keys of the first row."""
    for key in _OPTIONAL_KEYS:
        if any(key in row for row in rows):
            for row in rows:
                if key not in row:
                    row[key] = row.neutral(key)


def _collate_rows(rows: Sequence[RowInputs]) -> dict[str, Any]:
    with_same_keys(rows)
    return default_collate(list(map(dict, rows)))


register_collate(RowInputs, _collate_rows)
