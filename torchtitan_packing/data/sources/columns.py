"""Which columns of a record hold its content."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from torchtitan_packing.data.sources.records import BrokenRecord, SourceWarnings
from torchtitan_packing.data.sources.settings import ReadOptions

# The shapes of record in the order in which they are tried: each one's kind, and the column of each role.
_SHAPES = (
    ("input_ids", {"input_ids": "input_ids"}),
    ("preference", {"messages": "messages", "chosen": "chosen"}),
    ("messages", {"messages": "messages"}),
    ("completion", {"prompt": "prompt", "completion": "completion"}),
    ("preference", {"messages": "conversations", "chosen": "chosen"}),
    *(("preference", {"prompt": name, "chosen": "chosen"}) for name in ("prompt", "instruction", "question")),
    ("messages", {"messages": "conversations"}),
    ("completion", {"prompt": "prompt", "completion": "response"}),
    ("completion", {"prompt": "instruction", "completion": "output"}),
    ("completion", {"prompt": "instruction", "completion": "response"}),
    ("text", {"text": "text"}),
    ("messages", {"messages": "conversation"}),
    ("completion", {"prompt": "input", "completion": "output"}),
    ("preference", {"chosen": "chosen"}),
)
# A 0 in one of these says that its token is no target, and in one of these that its turn is none.
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "label_mask")
TURN_FLAGS = ("weight", "loss", "loss_mask", "loss_weight", "train", "training", "trainable")
FLAG_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}

_CHAT = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs")
_OPTIONAL = {
    "input_ids": ("labels", "attention_mask", "seq_lengths", *TOKEN_MASKS),
    "messages": _CHAT,
    "completion": (*_CHAT, "history"),
    "preference": (*_CHAT, "history"),
    "text": (),
}
_BESIDE_INSTRUCTION = ("input", "context")
# Beside a conversation, these columns bear on what is learnt, so each is honoured or refused.
_RATINGS = {"label", "kto_tag", "reward", *TURN_FLAGS}
_CONTEXT = {*_BESIDE_INSTRUCTION, "history", "documents", "reasoning", "thinking", "chosen"}


def _shapes(options: ReadOptions) -> list[tuple[str, dict[str, str]]]:
    """Naming a column rules out the other kinds."""
    all_roles = {role for _, roles in _SHAPES for role in roles}
    named = {role: name for role in all_roles if (name := getattr(options, f"{role}_column", None))}
    return [
        (kind, {role: named.get(role, name) for role, name in roles.items()})
        for kind, roles in _SHAPES
        if (not named or named.keys() & roles) and not ("completion" in named and kind == "preference")
    ]


def content_columns(options: ReadOptions) -> set[str]:
    return {name.casefold() for _, roles in _shapes(options) for name in roles.values()}


def columns_to_read(names: list[str], options: ReadOptions) -> list[str]:
    """Those of a table that matter. With no content among them, all: the error about it then lists them."""
    columns = Columns(options, SourceWarnings(), "")
    layouts = columns.layouts(tuple(names))
    needed = {key for layout in layouts for key in (*layout.keys.values(), *layout.checked)}
    return [name for name in names if name in needed] or names


def column_value(record: dict[str, Any], name: str, default: Any = None) -> Any:
    key = _key(tuple(record), name)
    return default if key is None else record[key]


def _key(keys: tuple[str, ...], name: str) -> str | None:
    """An exact name wins; otherwise letter case does not matter."""
    if name in keys:
        return name
    return next((key for key in keys if _plain(key) == name.casefold()), None)


def _plain(value: Any) -> str:
    return str(value).strip().casefold()


def _is_quoted(value: Any, content: list[Any]) -> bool:
    """Whether the content already holds this text, or each of these texts."""
    texts = value if isinstance(value, list) else [value]
    whole = json.dumps(content, default=str)
    return all(isinstance(text, str) and json.dumps(text.strip())[1:-1] in whole for text in texts)


class _ColumnRoles(NamedTuple):
    """A shape, as the records with one set of columns have it."""

    kind: str
    content: tuple[str, ...]
    keys: dict[str, str]
    """The column of each role that is there, content or not."""

    checked: tuple[str, ...]
    """The columns that have no role, and whose values may not be passed over."""

    unused: frozenset[str]

    def null_share(self, record: dict[str, Any]) -> float:
        return sum(record[key] is None for key in self.content) / len(self.content)


class Columns:
    """Looks up columns by role, and notes the ones that play none."""

    def __init__(self, options: ReadOptions, notes: SourceWarnings, source_name: str) -> None:
        self._shapes = _shapes(options)
        self._labels = options.labels_column
        self._notes = notes
        self._source_name = source_name
        self._ignored = {name.casefold() for name in options.ignore_columns}
        self.layouts = lru_cache(256)(self._layouts)  # a file has few sets of columns, and many records

    def read(self, record: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The record's kind, and its values by role. Null content is empty, and other nulls are left out.

        A record that rates its own answer as bad is an empty text.
        """
        layouts = self.layouts(tuple(record))
        if not layouts:
            raise BrokenRecord(self._no_content(record))
        # Tables hold null in the columns of other shapes.
        best = layouts[0]
        if len(layouts) > 1:
            best = min(layouts, key=lambda fit: fit.null_share(record))
        kind, content, keys, checked, unused = best
        if not unused <= self._notes.unused:
            self._notes.unused |= unused
        is_good = all(self._passes(key, record, keys, kind) for key in checked)
        if kind == "preference" or not is_good:
            self._notes.warn(
                "preference",
                f"{self._source_name} is preference data. Only its chosen or positive answers are trained on.",
            )
        if not is_good:
            return "text", {"text": ""}
        return kind, {
            role: "" if record[key] is None else record[key]
            for role, key in keys.items()
            if record[key] is not None or key in content
        }

    def _layouts(self, columns: tuple[str, ...]) -> list[_ColumnRoles]:
        found = []
        columns = tuple(key for key in columns if _plain(key) not in self._ignored)
        for kind, roles in self._shapes:
            content = {role: key for role, name in roles.items() if (key := _key(columns, name)) is not None}
            if len(set(content.values())) < len(roles):
                continue
            optional = _OPTIONAL[kind]
            if roles.get("prompt", "").casefold() == "instruction":
                optional += _BESIDE_INSTRUCTION
            others = tuple(key for key in columns if key not in content.values())
            names = {role: (role == "labels" and self._labels) or role for role in optional}
            keys = content | {role: key for role, name in names.items() if (key := _key(others, name))}
            unused = [key for key in others if key not in keys.values()]
            watched = {*TOKEN_MASKS, *(() if kind in ("text", "input_ids") else _RATINGS | _CONTEXT)}
            checked = tuple(key for key in unused if _plain(key) in watched)
            left = frozenset(str(key) for key in unused if key not in checked or _plain(key) not in _RATINGS)
            found.append(_ColumnRoles(kind, tuple(content.values()), keys, checked, left))
        return found

    def _passes(self, key: str, record: dict[str, Any], keys: dict[str, str], kind: str) -> bool:
        """Whether the column lets the record be trained on. A value that cannot be honoured is refused."""
        name = _plain(key)
        value = record[key]
        if value is None or (word := _plain(value)) in ("", "[]"):
            return True
        if name in TOKEN_MASKS:
            raise BrokenRecord(
                f"its {key} cannot be honoured: a mask goes with input_ids, and this record is read by its {kind}"
            )
        if name == "reward" and word != "nan":
            with suppress(ValueError):
                return float(word.replace(",", ".")) > 0
        elif name in _RATINGS:
            if word in (("true", "false") if name == "label" else FLAG_VALUES):  # a number may be a class
                return FLAG_VALUES[word]
        elif word in ("on", "off") or _is_quoted(value, [record[used] for used in keys.values()]):
            return True
        problem = f"is {str(value)[:40]!r}, not a verdict" if name in _RATINGS else "reaches no token"
        raise BrokenRecord(
            f"its column {key!r} {problem}. If it does not matter, add it to data.ignore_columns; otherwise "
            "apply it with data.transform"
        )

    def _no_content(self, record: dict[str, Any]) -> str:
        by_kind = sorted((s for s in self._shapes if s[0] != "preference"), key=lambda shape: shape[0])
        shapes = dict.fromkeys(" with ".join(map(repr, roles.values())) for _, roles in by_kind)
        return (
            f"it has no column {' or '.join(shapes)}; its columns are "
            f"{', '.join(map(repr, list(record)[:20])) or 'none'}. "
            "Name the right one with data.text_column, data.messages_column or the like"
        )
