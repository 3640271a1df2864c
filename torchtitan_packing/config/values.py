"""Checks one setting's value, from a TOML file or from the words after a flag."""

import difflib
import json
from collections.abc import Iterable
from dataclasses import is_dataclass
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import tomli
from pydantic import ConfigDict, TypeAdapter, ValidationError

from torchtitan_packing.config.schema import alternatives
from torchtitan_packing.errors import UserError


def checked(key: str, kind: Any, value: Any) -> Any:
    """`value` as a `kind`. Nothing is coerced: `"8"` is no number, and 1 is not `true`."""
    if value == "None" and NoneType in alternatives(kind):  # Neither TOML nor a shell has a word for it.
        return None
    adapter = TypeAdapter(tuple[kind], config=ConfigDict(extra="forbid"))
    try:
        # Through JSON, where even strict checks let arrays become tuples, and tables dataclasses.
        return adapter.validate_json(json.dumps([value], default=str), strict=True)[0]
    except ValidationError as error:
        first = error.errors()[0]
        inside = "".join(f"{part}: " for part in first["loc"][1:] if str(part).isidentifier())
        problem = first["msg"].replace("Input should", "it should").replace("String should", "it should")
        raise UserError(f"{key} is {value!r}; {inside}{problem}.") from None


def from_words(kind: Any, words: list[str]) -> Any:
    """What the words after a flag stand for. Words that do not fit stay text, for `checked` to refuse."""
    first, text = alternatives(kind)[0], ",".join(words)
    if text == "None":
        return text
    if get_origin(first) in (tuple, list) and not text.startswith("["):
        return [from_words(get_args(first)[0], [item.strip()]) for item in text.split(",") if item.strip()]
    if first is str or get_origin(first) is Literal:
        return text
    try:
        if get_origin(first) in (tuple, list, dict) or is_dataclass(first):
            return tomli.loads(f"value = {text}")["value"]
        return TypeAdapter(first).validate_python(text)
    except ValueError:
        return text


def unknown_key(key: str, where: str, known: Iterable[str]) -> UserError:
    names = list(known)
    elsewhere = [name for name in names if name.rpartition(".")[2] == key.rpartition(".")[2]]
    close = difflib.get_close_matches(key, elsewhere, 1, 0) or difflib.get_close_matches(
        key.lower(), names, 1
    )
    advice = f"Did you mean {close[0]}?" if close else "--help lists the settings."
    return UserError(f"{key} {where} is not a setting. {advice}")
