"""Gives all rows of a dataset the same keys, so that no batch loses `loss_weights` or `shared_lens`.

Collators take the keys of a batch's first row. torch's own leaves out again a key that changes nothing.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.data import default_collate

from torchtitan_packing.compat import register_collate
from torchtitan_packing.errors import UserError
from torchtitan_packing.segments import IGNORE_INDEX

OPTIONAL_KEYS = ("loss_weights", "shared_lens")


def neutral(key: str, inputs: Mapping[str, Tensor], labels: Tensor) -> Tensor:
    """What the absence of an optional key means."""
    if key == "loss_weights":
        return (labels != IGNORE_INDEX).float()
    return torch.zeros_like(inputs["seq_lens"])


def matters(key: str, inputs: Mapping[str, Tensor], labels: Tensor) -> bool:
    return key in inputs and not torch.equal(inputs[key], neutral(key, inputs, labels))


class RowInputs(dict[str, Tensor]):
    """A single row's `input_dict`."""

    labels: Tensor
    joined_keys: Sequence[str] = ()
    """Those that the row's batch must keep, because it will be joined with batches that need them."""

    may_be_copied = False
    """Whether its keys have been listed, as any way of copying a subclass of `dict` does."""

    def fill(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key not in self:
                self[key] = neutral(key, self, self.labels)

    def __iter__(self) -> Any:
        return iter(self.keys())

    def keys(self) -> Any:
        self.may_be_copied = True
        return super().keys()

    def items(self) -> Any:
        self.may_be_copied = True
        return super().items()


class SameKeys:
    """The optional keys of one pass over a dataset. A stream can bring the first weight at any time."""

    def __init__(self) -> None:
        self._keys: list[str] = []
        self._living: WeakValueDictionary[int, RowInputs] = WeakValueDictionary()
        self._last: RowInputs | None = None

    def give(self, rows: Sequence[RowInputs], expected: Iterable[str]) -> None:
        """Takes the next rows, whose batches may be joined, and the keys that later rows may need."""
        needed = _keys_of(rows)
        if new := sorted({*needed, *expected} - {*self._keys}):
            self._refuse_copies(new[0])
            self._keys += new
            for earlier in self._living.values():  # They may be waiting for the rest of their batch.
                earlier.fill(new)
        for row in rows:
            row.joined_keys = needed if len(rows) > 1 else ()
            row.fill(self._keys)
            self._living[id(row)] = row
        self._last = rows[-1]

    def _refuse_copies(self, key: str) -> None:
        if self._last is not None and self._last.may_be_copied:
            raise UserError(
                f"The rows have {key} from here on, but your code copies the rows' dicts, and a batch that "
                "begins with an earlier copy would lose the key. Change the dicts in place, or copy them after "
                'torch.utils.data.default_collate. With packing.order = "global", all rows have the key.'
            )


def _keys_of(rows: Sequence[RowInputs]) -> list[str]:
    return [key for key in OPTIONAL_KEYS if any(key in row for row in rows)]


def _collate_rows(rows: Sequence[RowInputs]) -> dict[str, Any]:
    present = _keys_of(rows)
    for row in rows:  # They may come from several datasets.
        row.fill(present)
    batch = default_collate([dict(dict.items(row)) for row in rows])
    for key in present:
        if not any(key in row.joined_keys or matters(key, row, row.labels) for row in rows):
            del batch[key]
    return batch


register_collate(RowInputs, _collate_rows)
