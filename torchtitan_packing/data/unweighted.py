"""Refuses loss weights and shared prefixes for transformers' and torchtitan's loops, which would ignore them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.sources.columns import TOKEN_WEIGHTS, WEIGHT_COLUMNS, as_weight
from torchtitan_packing.errors import UserError

_OWN_TRAINER = "Train with `torchtitan-packing train`"


def weights_refused(finding: str, remedy: str) -> UserError:
    return UserError(
        f"{finding}, but this loop gives every target the same weight. {_OWN_TRAINER}, or {remedy}."
    )


def weight_columns(names: Iterable[str]) -> list[str]:
    """Of all the columns of a record, those that our trainer would read as weights."""
    names = list(names)
    known = TOKEN_WEIGHTS if "input_ids" in names else WEIGHT_COLUMNS
    return [name for name in names if name.strip().casefold() in known]


def is_neutral(weight: Any) -> bool:
    """Whether a record's weight is 1 or missing."""
    return weight in (None, "") or as_weight(weight) == 1


def check_settings(data: OpenData) -> None:
    """Refuses the settings that can bring weights or branches into any later batch."""
    if data.loss_reduction != "token":
        raise weights_refused(f"loss_reduction is {data.loss_reduction!r}", "leave it unset")
    if data.packing.share_prefixes in ("merge", "tree"):
        raise weights_refused(
            f"packing.share_prefixes is {data.packing.share_prefixes!r}, which weights shared targets",
            "leave it unset, which merges only where no weights arise",
        )


def check_unbranched(inputs: Mapping[str, Any]) -> None:
    if "shared_lens" in inputs and np.any(np.asarray(inputs["shared_lens"])):
        raise UserError(
            "A row has shared_lens, but this loop cannot let documents share tokens. "
            f"{_OWN_TRAINER}, or leave packing.share_prefixes unset."
        )


def check_batch(inputs: Mapping[str, Any]) -> None:
    """Takes the inputs of a batch of the stream, or of one row."""
    check_unbranched(inputs)
    if "loss_weights" in inputs:
        raise weights_refused(
            "A row has loss_weights",
            "give records and turns only the weights 0 and 1, and leave packing.share_prefixes and "
            "loss_reduction unset. data.ignore_columns can leave out a column of weights",
        )
