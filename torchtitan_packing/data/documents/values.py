"""Checks that a record's values have the types that their roles need, including its token ids and weights."""

import json
from array import array
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from torchtitan_packing.data.sources.columns import TOKEN_MASKS, TOKEN_WEIGHTS
from torchtitan_packing.data.sources.records import BrokenRecord, Tokens
from torchtitan_packing.segments import IGNORE_INDEX

_Nested = TypeVar("_Nested", list[Any], dict[str, Any])
_WEIGHTS = (*TOKEN_WEIGHTS, "loss_mask")


def as_text(text: Any, role: str) -> str:
    if not isinstance(text, str):
        raise BrokenRecord(f"its {role} is {type(text).__name__}, not a string")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise BrokenRecord(f"its {role} holds half a surrogate pair, {text[error.start]!a}") from None
    return text


def as_list(value: Any, role: str) -> list[Any]:
    return _nested(value, role, [], "a list")


def as_dict(value: Any, role: str) -> dict[str, Any]:
    return _nested(value, role, {}, "an object")


def _nested(value: Any, role: str, empty: _Nested, noun: str) -> _Nested:
    """A CSV cell can hold it only as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise BrokenRecord(f"its {role} column is a string that is not {noun} in JSON") from None
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is not None and not isinstance(value, type(empty)):
        raise BrokenRecord(f"its {role} column is {type(value).__name__}, not {noun}")
    return value or empty


def id_array(ids: Iterable[int]) -> np.ndarray:
    return np.frombuffer(array("i", ids), np.int32)  # unlike np.array, it refuses floats


def given_tokens(values: dict[str, Any]) -> Tokens:
    """A token is a target only if the labels and every mask say so. Its weights multiply."""
    columns = {
        role: _column(value, role)
        for role, value in values.items()
        if role == "input_ids" or not _blank(value)
    }
    if len(columns.pop("seq_lengths", ())) > 1:
        raise BrokenRecord("it is a packed row (it has seq_lengths); give the documents before packing")
    ids = columns["input_ids"]
    for role, column in columns.items():
        if len(column) != len(ids):
            raise BrokenRecord(f"it has {len(ids)} input_ids and {len(column)} {role}")
    if "attention_mask" in columns:  # the record says which tokens are padding
        columns = {role: column[columns["attention_mask"] != 0] for role, column in columns.items()}
    ids = columns["input_ids"]
    labels = columns.get("labels", ids)
    if (ids < 0).any() or ((labels < 0) & (labels != IGNORE_INDEX)).any():
        raise BrokenRecord(f"it has a negative token id; only labels may be {IGNORE_INDEX}")
    for role in columns.keys() & TOKEN_MASKS:
        labels = np.where(columns[role], labels, np.int32(IGNORE_INDEX))
    tokens = Tokens(ids, labels)
    for role in _WEIGHTS:
        if role in columns:
            tokens = weighted(tokens, columns[role])
    return tokens


def weighted(tokens: Tokens, factor: float | np.ndarray) -> Tokens:
    """Multiplies a document's weights. A token of weight 0 is no target, and weights of 1 need no array."""
    own = np.ones(len(tokens.ids), np.float32) if tokens.weights is None else tokens.weights
    with np.errstate(over="ignore", invalid="ignore"):  # The encoder refuses what is not finite.
        weights = (own * factor).astype(np.float32)
    labels = tokens.labels
    if not weights[1:].all():
        labels = np.where(weights, labels, np.int32(IGNORE_INDEX))
    is_needed = ((weights != 1) & (labels != IGNORE_INDEX))[1:].any()
    return tokens._replace(labels=labels, weights=weights if is_needed else None)


def _blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _column(value: Any, role: str) -> np.ndarray:
    numbers = as_list(value, role)
    if role in _WEIGHTS:
        with suppress(TypeError, OverflowError):
            weights = np.frombuffer(array("d", numbers))
            if ((weights >= 0) & (weights < np.inf)).all():
                return weights
        raise BrokenRecord(f"its {role} are not all finite numbers from 0 up")
    if role in TOKEN_MASKS:
        if not all(number in (0, 1) for number in numbers):
            raise BrokenRecord(f"its {role} is not all 0 and 1; other weights go in a column loss_weights")
        return np.array(numbers, bool)
    try:
        return id_array(numbers)
    except (TypeError, OverflowError):
        raise BrokenRecord(f"its {role} are not all 32-bit integers") from None
