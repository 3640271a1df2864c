"""Checks on the rendered text that what a conversation holds has reached it, and tells the user what has not."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchtitan_packing.data.documents.messages import KNOWN_ROLES, Conversation
from torchtitan_packing.data.documents.template import Template
from torchtitan_packing.data.documents.tokenizer import ESCAPE
from torchtitan_packing.data.documents.turns import Rendered
from torchtitan_packing.data.sources.notes import Notes
from torchtitan_packing.data.sources.records import BrokenRecord

# These only tie a call to its result, which their order does too. `inspect` lists them, with no warning.
_LINKS = {"tool_call_id", "tool_calls.id", "tool_calls.type", "tool_calls.index"}
_TAG_AT_END = re.compile(r"<[^<>]+>\s*\Z")


class Audit:
    """Two tests, since either can miss: each value is in the text, and the text changes without its field."""

    def __init__(self, template: Template, notes: Notes, source_name: str) -> None:
        self._template, self._notes, self._source_name = template, notes, source_name
        self._tried: set[tuple[Any, ...]] = set()

    def check(self, chat: Conversation, documents: list[Rendered]) -> None:
        self._check_options(chat)
        # The generation prompt may hold an answer's first tag, such as <think>.
        answers = {
            turn: _last_tag(text, start) + text[start:end]
            for text, spans in documents
            for turn, (start, end) in spans.items()
        }
        for number, message in enumerate(chat.messages):
            role = message["role"]
            if role not in KNOWN_ROLES:
                self._warn(
                    f"role {role}",
                    f"the role {role!r} is none of {', '.join(KNOWN_ROLES)}. Its messages go to the "
                    "chat template as they are, and are no targets. data.transform can rename it.",
                )
            # A target must hold its own parts. Those of other messages may stand anywhere.
            texts = [answers[number]] if number in answers else [text for text, _ in reversed(documents)]
            lost = {
                path: value
                for path, value in _leaves(message)
                if path != "role" and not any(_holds(text, value) for text in texts)
            }
            if number in answers and lost.keys() & {"tool_calls.name", "tool_calls.function.name"}:
                raise BrokenRecord("the chat template leaves its tool_calls out; see data.chat_template")
            self._report(role, self._unread_fields(chat, number) | lost)

    def _check_options(self, chat: Conversation) -> None:
        if chat.tools and self._unread(("tools", chat.messages[0]["role"]), chat, replace(chat, tools=[])):
            self._notes.unused.add("tools")
            self._warn(
                "tools", "the data has tools, and the chat template leaves them out. See data.chat_template."
            )
        for key in chat.variables:
            if not self._template.mentions(key):
                self._notes.unused.add(f"chat_template_kwargs.{key}")
                self._warn(
                    f"variable {key}", f"the chat template does not read {key!r} of chat_template_kwargs."
                )

    def _unread_fields(self, chat: Conversation, number: int) -> dict[str, Any]:
        message, is_target = chat.messages[number], number in chat.targets
        earlier, later = chat.messages[:number], [] if is_target else chat.messages[number + 1 :]
        unread = {}
        for field, value in message.items():
            kind = (message["role"], field, is_target, number == 0)
            if field != "role" and kind not in self._tried and any(_leaves(value)):
                without = {"content": ""} | {key: item for key, item in message.items() if key != field}
                full, bare = (replace(chat, messages=[*earlier, one, *later]) for one in (message, without))
                if self._unread(kind, full, bare):
                    unread[field] = value
        return unread

    def _unread(self, kind: tuple[Any, ...], full: Conversation, bare: Conversation) -> bool:
        """Whether both give the same text. Each kind of part is tried once."""
        if kind in self._tried:
            return False
        self._tried.add(kind)
        try:
            return self._template.render(full, full.messages) == self._template.render(bare, bare.messages)
        except BrokenRecord:
            return False

    def _report(self, role: str, lost: dict[str, Any]) -> None:
        new = sorted(path for path in lost if f"{role}.{path}" not in self._notes.unused)
        self._notes.unused.update(f"{role}.{path}" for path in new)
        parts = [path for path in new if path not in _LINKS and (role, path) != ("tool", "name")]
        if parts:
            examples = ", ".join(f"{path} {str(lost[path]).replace(ESCAPE, '')[:60]!r}" for path in parts[:8])
            self._warn(
                f"{role} {parts[0].partition('.')[0]}",
                f"the chat template leaves out some or all of a message of the role {role!r}: its {examples}. "
                "It may do so to others, too. See data.chat_template.",
            )

    def _warn(self, topic: str, message: str) -> None:
        self._notes.warn(topic, f"{self._source_name}: {message}")


def _last_tag(text: str, end: int) -> str:
    found = _TAG_AT_END.search(text, max(end - 64, 0), end)
    return found[0] if found else ""


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each text and number inside, with the keys that lead to it. A call's arguments count as one field."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, path if path.endswith("arguments") else f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, path)
    elif value is not None and str(value).strip():
        yield path, value


def _holds(text: str, value: Any) -> bool:
    """Templates may trim a text, change its white space, and quote it as JSON or Python does."""
    wanted = str(value).strip()
    if wanted in text or isinstance(value, bool):  # a switch shows only in what it changes
        return True
    forms = wanted, json.dumps(wanted, ensure_ascii=False)[1:-1], json.dumps(wanted)[1:-1], repr(wanted)[1:-1]
    squashed = "".join(text.split())
    return any("".join(form.split()) in squashed for form in forms)
