"""The sections as one flat table of dotted keys, and the check of a key's value."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import tomli
from pydantic import ConfigDict, TypeAdapter, ValidationError

from torchtitan_packing.config.sections import JobConfig, Model, Validation, ValidationSet
from torchtitan_packing.data.sources.settings import ReadOptions
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.config import DecoderConfig

# A section's `overrides` holds those fields of another dataclass that the user has set in that section.
OVERRIDDEN: dict[type, type] = {Model: DecoderConfig, Validation: ReadOptions, ValidationSet: ReadOptions}


@dataclass(frozen=True)
class Setting:
    key: str
    kind: Any
    default: Any
    """`MISSING` for an override, whose value otherwise comes from elsewhere."""
    owner: type

    @property
    def doc(self) -> str:
        return _field_docs(self.owner)[self.key.rpartition(".")[2]]


@cache
def field_types(section: type) -> dict[str, Any]:
    hints = get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in fields(section)}


def section_settings(section: type, prefix: str = "") -> Iterator[Setting]:
    for field in fields(section):
        kind = field_types(section)[field.name]
        if field.name == "overrides":
            if section is Model:  # Any other model's fields are known only to its spec.
                yield Setting(prefix + field.name, kind, None, section)
            yield from override_settings(OVERRIDDEN[section], prefix)
        elif isinstance(kind, type) and is_dataclass(kind):
            yield from section_settings(kind, f"{prefix}{field.name}.")
        else:
            yield Setting(prefix + field.name, kind, field.default, section)


def override_settings(owner: type, prefix: str = "") -> Iterator[Setting]:
    for name, kind in field_types(owner).items():
        yield Setting(prefix + name, kind, MISSING, owner)
        if is_dataclass(table := alternatives(kind)[0]) and isinstance(table, type):
            yield from override_settings(table, f"{prefix}{name}.")


@cache
def settings() -> dict[str, Setting]:
    return {setting.key: setting for setting in section_settings(JobConfig) if setting.key != "given"}


def alternatives(kind: Any) -> list[Any]:
    """The plain types that `kind` allows, without their bounds."""
    if get_origin(kind) is Annotated:
        return alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [plain for member in get_args(kind) for plain in alternatives(member)]
    return [kind]


@cache
def _field_docs(section: Any) -> dict[str, str]:
    adapter = TypeAdapter(tuple[section], config=ConfigDict(use_attribute_docstrings=True))
    properties = adapter.json_schema()["$defs"][section.__name__]["properties"]
    return {name: " ".join(entry.get("description", "").split()) for name, entry in properties.items()}


def checked(key: str, kind: Any, value: Any) -> Any:
    """Validates `value` as a `kind`. Nothing is coerced: `"8"` is not a number, and 1 is not `true`."""
    if value == "None" and NoneType in alternatives(kind):  # Neither TOML nor a shell has a word for it.
        return None
    adapter = TypeAdapter(tuple[kind], config=ConfigDict(extra="forbid"))
    try:
        # Through JSON, where even strict checks let arrays become tuples, and tables dataclasses.
        return adapter.validate_json(json.dumps([value], default=str), strict=True)[0]
    except ValidationError as error:
        first = error.errors()[0]
        inside = "".join(f"{part}: " for part in first["loc"][1:] if str(part).isidentifier())
        problem = re.sub("^(Input|String) ", "it ", first["msg"]).removeprefix("Value error, ").rstrip(".")
        raise UserError(f"{key} is {value!r}; {inside}{problem}.") from None


def from_words(kind: Any, words: list[str]) -> Any:
    """Converts the words after a flag to a `kind`. Words that do not fit stay text, for `checked` to refuse."""
    first = alternatives(kind)[0]
    text = ",".join(words)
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
