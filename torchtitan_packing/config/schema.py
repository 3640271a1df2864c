"""The sections as one flat table of dotted keys, which parsing, `--help` and the manual all read."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from itertools import pairwise
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from torchtitan_packing.config.sections import JobConfig, Model, Validation, ValidationSet
from torchtitan_packing.data.sources.settings import ReadOptions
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
    return {setting.key: setting for setting in section_settings(JobConfig)}


def alternatives(kind: Any) -> list[Any]:
    """The plain types that `kind` allows, without their bounds."""
    if get_origin(kind) is Annotated:
        return alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [plain for member in get_args(kind) for plain in alternatives(member)]
    return [kind]


@cache
def _field_docs(section: type) -> dict[str, str]:
    docs = {}
    for base in reversed(section.__mro__[:-1]):
        definition: Any = ast.parse(inspect.getsource(base)).body[0]
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(doc))):
                    docs[name] = " ".join(doc.split())
    return docs
