"""Which columns of a record hold its content."""

from typing import Any

from torchtitan_packing.data.sources.records import BrokenRecord
from torchtitan_packing.data.sources.settings import ReadOptions

# The kinds of record, in the order in which they are tried, with the columns that each needs.
KINDS = {
    "input_ids": ("input_ids",),
    "messages": ("messages",),
    "completion": ("prompt", "completion"),
    "text": ("text",),
}
_OPTIONAL = ("labels", "attention_mask", "seq_lengths", "tools")


def _name(role: str, options: ReadOptions) -> str:
    return getattr(options, f"{role}_column", None) or role


def _kinds(options: ReadOptions) -> dict[str, tuple[str, ...]]:
    """Naming a column rules out the other kinds."""
    named = {k: roles for k, roles in KINDS.items() if any(getattr(options, f"{r}_column") for r in roles)}
    return named or KINDS


def content_columns(options: ReadOptions) -> set[str]:
    return {_name(role, options).casefold() for roles in _kinds(options).values() for role in roles}


def is_read(column: str, options: ReadOptions) -> bool:
    optional = {_name(role, options).casefold() for role in _OPTIONAL}
    return column.strip().casefold() in content_columns(options) | optional


def column_value(record: dict[str, Any], name: str, default: Any = None) -> Any:
    """An exact name wins; otherwise letter case does not matter."""
    if name in record:
        return record[name]
    folded = name.casefold()
    return next((value for key, value in record.items() if str(key).strip().casefold() == folded), default)


class Columns:
    """Looks up columns by role."""

    def __init__(self, options: ReadOptions) -> None:
        self._kinds = _kinds(options)
        roles = [role for roles in self._kinds.values() for role in roles]
        self._names = {role: _name(role, options) for role in [*roles, *_OPTIONAL]}

    def read(self, record: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The record's kind, and its values by role. Tables hold null in the columns of other kinds."""
        folded = {str(key).strip().casefold() for key in record}
        values = {
            role: column_value(record, name) if name.casefold() in folded else None
            for role, name in self._names.items()
        }
        for kind, roles in self._kinds.items():
            if all(values[role] is not None for role in roles):
                return kind, values
        wanted = " or ".join(
            " with ".join(repr(self._names[r]) for r in roles) for roles in self._kinds.values()
        )
        found = ", ".join(f"{key!r}{' (null)' * (value is None)}" for key, value in list(record.items())[:20])
        raise BrokenRecord(
            f"it has no column {wanted}; its columns are {found or 'none'}. "
            "Name the right one with data.text_column, data.messages_column or the like"
        )
