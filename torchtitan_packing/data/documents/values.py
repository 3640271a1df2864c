"""A column's value as the type that its role needs, or a `BrokenRecord` that says why not."""

import json
from typing import Any, TypeVar

from torchtitan_packing.data.sources.records import BrokenRecord

_Nested = TypeVar("_Nested", list[Any], dict[str, Any])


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
