"""Which columns of a record hold its content."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable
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
    ("completion", {"prompt": "query", "completion": "response"}),
    ("calls", {"prompt": "query", "calls": "answers", "tools": "tools"}),
    ("messages", {"messages": "contents"}),
)
# A 0 in one of these says that its token is no target, and in one of these that its turn is none.
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "label_mask")
TURN_FLAGS = ("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "train", "training", "trainable")
FLAG_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
WEIGHT_COLUMNS = ("weight", "loss_weight", "loss_weights", "loss_scale", "sample_weight")
# Beside input_ids, these may also hold a list, with a weight for each token.
TOKEN_WEIGHTS = (*WEIGHT_COLUMNS, "weights")
WEIGHT_RULE = "a finite number from 0 up, such as 0.5"
GEMINI_SYSTEM = ("system_instruction", "systeminstruction")
SYSTEM_COLUMNS = ("system", "system_prompt", *GEMINI_SYSTEM, "instructions")
MEDIA_NAME = re.compile(
    r"(image|img|picture|photo|audio|video)s?(_?(url|path|file|bytes|base64|data|\d+)s?)?", re.IGNORECASE
)

_CHAT = ("system", "system_prompt", *GEMINI_SYSTEM, "tools", "functions", "chat_template_kwargs")
_OPTIONAL = {
    "input_ids": ("labels", "attention_mask", "seq_lengths", *TOKEN_MASKS),
    "messages": _CHAT,
    "completion": (*_CHAT, "history", "reasoning_content"),
    "calls": _CHAT,
    "preference": (*_CHAT, "history"),
    "text": (),
}
_WITHOUT_TURNS = ("text", "input_ids")
_BESIDE_INSTRUCTION = ("input", "context")
_BESIDE_INPUT = ("instructions",)  # as in OpenAI's Responses
# Beside a conversation, these columns bear on what is learnt, so each is honoured or refused.
_RATINGS = {"label", "kto_tag", "reward", *TURN_FLAGS} - {"loss_scale"}
_CONTEXT = {
    *_BESIDE_INSTRUCTION,
    "history",
    "documents",
    "reasoning",
    "reasoning_content",
    "thinking",
    "chosen",
}
_NO_SEPARATORS = str.maketrans("", "", " _-")
_WEIGHTS_BY_LETTERS = {name.translate(_NO_SEPARATORS): name for name in TOKEN_WEIGHTS}
_SWITCHES = {"true": True, "false": False}
_MODES = {"on": True, "off": False}


def _shapes(options: ReadOptions) -> list[tuple[str, dict[str, str]]]:
    """Naming a column rules out the other kinds."""
    all_roles = {role for _, roles in _SHAPES for role in roles}
    named = {role: name for role in all_roles if (name := getattr(options, f"{role}_column", None))}
    return [
        (kind, {role: named.get(role, name) for role, name in roles.items()})
        for kind, roles in _SHAPES
        if (not named or named.keys() & roles)
        and not ("completion" in named and kind in ("preference", "calls"))
    ]


def content_columns(options: ReadOptions) -> set[str]:
    return {name.casefold() for _, roles in _shapes(options) for name in roles.values()}


def columns_to_read(names: list[str], options: ReadOptions) -> list[str]:
    """Those of a table that matter. With no content among them, all: the error about it then lists them.

    Beside a conversation, any column may hold its tools or a variable of the chat template.
    """
    columns = Columns(options, SourceWarnings(), "")
    layouts = columns.layouts(tuple(names))
    needed = {
        key
        for layout in layouts
        for key in (*layout.keys.values(), *layout.checked, *layout.others, *layout.weights)
    }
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


def is_quoted(value: Any, content: list[Any]) -> bool:
    """Whether the content already holds this text, or each of these texts."""
    texts = value if isinstance(value, list) else [value]
    whole = json.dumps(content, default=str)
    return all(isinstance(text, str) and json.dumps(text.strip())[1:-1] in whole for text in texts)


def not_honoured(key: str, problem: str) -> BrokenRecord:
    return BrokenRecord(
        f"its column {key!r} {problem}. If it does not matter, add it to data.ignore_columns; otherwise "
        "apply it with data.transform"
    )


def has_weight_column(columns: Iterable[Any]) -> bool:
    return any(map(_weight_name, columns))


def _weight_name(key: Any) -> str:
    """The one of `TOKEN_WEIGHTS` that a column spells, perhaps as `Sample Weight` or `lossWeight`, if any."""
    return _WEIGHTS_BY_LETTERS.get(_plain(key).translate(_NO_SEPARATORS), "")


def as_weight(value: Any) -> float | None:
    """A number from 0 up, or a switch, perhaps as the text of a CSV cell. None if the value is neither."""
    word = _plain(value)
    with suppress(ValueError):
        number = float(_SWITCHES.get(word, word))
        if 0 <= number < math.inf:
            return number
    return None


def _variable(value: Any) -> Any:
    """A CSV cell holds a switch or a list only as text."""
    if not isinstance(value, str):
        return value
    if value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return _SWITCHES.get(_plain(value), value)


class _ColumnRoles(NamedTuple):
    """A shape, as the records with one set of columns have it."""

    kind: str
    content: tuple[str, ...]
    keys: dict[str, str]
    """The column of each role that is there, content or not."""

    checked: tuple[str, ...]
    """The columns that have no role, and whose values may not be passed over."""

    variables: tuple[str, ...]
    """Beside a conversation, the columns that the chat template reads."""

    others: tuple[str, ...]
    """Beside a conversation, all remaining columns."""

    unused: frozenset[str]
    weights: tuple[str, ...]
    """The columns that weight the loss."""

    def null_share(self, record: dict[str, Any]) -> float:
        return sum(record[key] is None for key in self.content) / len(self.content)


class Columns:
    """Looks up columns by role, and notes the ones that play none."""

    def __init__(
        self,
        options: ReadOptions,
        notes: SourceWarnings,
        source_name: str,
        template_variables: Callable[[], Collection[str]] = tuple,
        reads_weights: bool = True,
    ) -> None:
        self._reads_weights = reads_weights
        self._template_variables = template_variables  # called only once a conversation is met
        self._noted: set[frozenset[str]] = set()
        self._shapes = _shapes(options)
        self._is_named = bool(options.text_column or options.messages_column)
        self._labels = options.labels_column
        self._notes = notes
        self._source_name = source_name
        self._ignored = {name.casefold() for name in options.ignore_columns}
        self.layouts = lru_cache(256)(self._layouts)  # a file has few sets of columns, and many records
        self.text_column = lru_cache(256)(self._text_column)

    def read(self, record: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The record's kind, and its values by role. Null content is empty, and other nulls are left out.

        A record that rates its own answer as bad is an empty text. A conversation may also have `variables`
        for the chat template and `others`, the columns with no role. Both are values by column.
        `record_weight` is the product of the weight columns that hold one number.
        """
        layouts = self.layouts(tuple(record))
        if not layouts:
            raise BrokenRecord(self._no_content(record))
        # Tables hold null in the columns of other shapes.
        best = layouts[0]
        if len(layouts) > 1:
            best = min(layouts, key=lambda fit: fit.null_share(record))
        kind, content, keys, checked, variables, others, unused, weights = best
        if content == ("contents",) and isinstance(_variable(record["contents"]), str) and not self._is_named:
            raise BrokenRecord(
                self._no_content(record)
            )  # Pyserini's corpora have plain text under Gemini's name.
        self._note(unused)
        is_good = all(self._passes(key, record, keys, kind) for key in checked)
        if kind == "preference" or not is_good:
            self._notes.warn(
                "preference",
                f"{self._source_name} is preference data. Only its chosen or positive answers are trained on.",
            )
        if not is_good:
            return "text", {"text": ""}
        values = {
            role: "" if record[key] is None else record[key]
            for role, key in keys.items()
            if record[key] is not None or key in content
        }
        if weights:
            values |= self._weights({key: record[key] for key in weights}, kind)
        if others:
            values["others"] = {key: record[key] for key in others}
        if (variables or checked) and (given := self._variables(record, variables, checked)):
            values["variables"] = given
        return kind, values

    def _text_column(self, columns: tuple[str, ...]) -> str | None:
        """The column of plain text, if a record with these columns can be nothing else, whatever their values."""
        layouts = self.layouts(columns)
        if len(layouts) != 1 or layouts[0].kind != "text" or layouts[0].checked or layouts[0].weights:
            return None
        self._note(layouts[0].unused)
        return layouts[0].keys["text"]

    def _weights(self, columns: dict[str, Any], kind: str) -> dict[str, Any]:
        """The `record_weight`, and each list of the tokens' weights under its column's name."""
        values: dict[str, Any] = {"record_weight": 1.0}
        for key, given in columns.items():
            value = given.tolist() if hasattr(given, "tolist") else _variable(given)
            if value is None or (isinstance(value, str) and not value.strip()):
                continue
            weight = None
            if kind == "input_ids" and isinstance(value, list):
                values[_weight_name(key)] = value
            elif (weight := as_weight(value)) is None:
                raise not_honoured(key, f"is {str(value)[:40]!r}, and a loss weight is {WEIGHT_RULE}")
            else:
                values["record_weight"] *= weight
            if weight != 1:
                self._notes.warn(
                    f"weight {key}",
                    f"{self._source_name}: the column {key!r} weights the loss. If it means something else, "
                    "add it to data.ignore_columns.",
                )
        return values

    def _note(self, unused: frozenset[str]) -> None:
        if unused not in self._noted:
            self._noted.add(unused)
            self._notes.unused |= unused
            if not self._reads_weights and has_weight_column(unused):
                self._notes.warn(
                    "weights",
                    f"{self._source_name} has a column of loss weights, which stays ignored: an earlier release "
                    "began this run or token store without them.",
                )

    def has_turns(self, record: dict[str, Any]) -> bool:
        """Whether the record has the columns of a conversation, or of a prompt and its answer."""
        return any(layout.kind not in _WITHOUT_TURNS for layout in self.layouts(tuple(record)))

    def has_weights(self, record: dict[str, Any]) -> bool:
        return any(layout.weights for layout in self.layouts(tuple(record)))

    def _variables(
        self, record: dict[str, Any], keys: tuple[str, ...], checked: tuple[str, ...]
    ) -> dict[str, Any]:
        variables = {}
        for key in checked:  # Nemotron's data has `reasoning: "off"` for the switch that most templates read.
            is_mode = _plain(key) in ("reasoning", "thinking") and _plain(record[key]) in _MODES
            if is_mode and "enable_thinking" in self._template_variables():
                variables["enable_thinking"] = _MODES[_plain(record[key])]
                self._notes.unused.discard(key)
        for key in keys:
            value = _variable(record[key])
            is_text = isinstance(value, str)
            if key == "thinking" and is_text and value:  # The template's is a switch, and this is reasoning.
                if _plain(value) not in _MODES:
                    raise not_honoured(key, "reaches no token")
                value = _MODES[_plain(value)]
            if value is not None and not (is_text and value == ""):
                variables[key] = value
        return variables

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
            if roles.get("prompt", "").casefold() == "input":
                optional += _BESIDE_INPUT
            others = tuple(key for key in columns if key not in content.values())
            names = {role: (role == "labels" and self._labels) or role for role in optional}
            keys = content | {role: key for role, name in names.items() if (key := _key(others, name))}
            unused = [key for key in others if key not in keys.values()]
            has_turns = kind not in _WITHOUT_TURNS
            variables = tuple(key for key in unused if has_turns and key in self._template_variables())
            unused = [key for key in unused if key not in variables]
            weight_names = TOKEN_WEIGHTS if kind == "input_ids" else WEIGHT_COLUMNS
            weights = tuple(
                key for key in unused if self._reads_weights and _weight_name(key) in weight_names
            )
            unused = [key for key in unused if key not in weights]
            watched = {*TOKEN_MASKS, *(_RATINGS | _CONTEXT if has_turns else ())}
            checked = tuple(key for key in unused if _plain(key) in watched)
            rest = tuple(key for key in unused if has_turns and key not in checked)
            left = frozenset(str(key) for key in unused if key not in checked or _plain(key) not in _RATINGS)
            found.append(
                _ColumnRoles(kind, tuple(content.values()), keys, checked, variables, rest, left, weights)
            )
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
        elif word in _MODES or is_quoted(value, [record[used] for used in keys.values()]):
            return True
        problem = f"is {str(value)[:40]!r}, not a verdict" if name in _RATINGS else "reaches no token"
        raise not_honoured(key, problem)

    def _no_content(self, record: dict[str, Any]) -> str:
        by_kind = sorted(
            (s for s in self._shapes if s[0] not in ("preference", "calls")), key=lambda shape: shape[0]
        )
        shapes = dict.fromkeys(" with ".join(map(repr, roles.values())) for _, roles in by_kind)
        return (
            f"it has no column {' or '.join(shapes)}; its columns are "
            f"{', '.join(map(repr, list(record)[:20])) or 'none'}. "
            "Name the right one with data.text_column, data.messages_column or the like"
        )
