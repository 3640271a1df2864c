"""Renders and tokenizes conversations. The targets are the assistant's turns and their end tokens."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, chain, groupby, pairwise
from typing import Any

import numpy as np

from torchtitan_packing.data.documents.messages import (
    KNOWN_ROLES,
    Conversation,
    is_plain,
    map_calls,
)
from torchtitan_packing.data.documents.template import RESERVED, Template
from torchtitan_packing.data.documents.tokenizer import ESCAPE, HuggingFaceTokenizer
from torchtitan_packing.data.documents.tools import function_names, with_arguments_as
from torchtitan_packing.data.documents.turns import Rendered, TurnFinder
from torchtitan_packing.data.documents.values import as_text, weighted
from torchtitan_packing.data.sources.columns import MEDIA_NAME
from torchtitan_packing.data.sources.records import BrokenRecord, Tokens
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.segments import IGNORE_INDEX

# These only tie a call to its result, which their order does too. `inspect` lists them, with no warning.
_LINKS = {"tool_call_id", "tool_calls.id", "tool_calls.type", "tool_calls.index"}
_TOOL_FIELDS = {"tools", "functions", "function_calls"}
_GROUP_CHARS = 1 << 20
_TAG_AT_END = re.compile(r"<[^<>]+>\s*\Z")


class Audit:
    """Refuses a chat template that drops tools, context or reasoning, and reports what else it leaves out.

    It makes two tests, since either can miss: each value is in the text, and the text changes without its field.
    """

    def __init__(self, template: Template, source: Source) -> None:
        self._template = template
        self._notes = source.notes
        self._source = source
        self._tried: set[tuple[Any, ...]] = set()

    def check(self, chat: Conversation, documents: list[Rendered]) -> None:
        self._check_options(chat)
        # The generation prompt may hold an answer's first tag, such as <think>.
        answers = {
            turn: _last_tag(text, start) + text[start:end]
            for text, spans, _ in documents
            for turn, (start, end) in spans.items()
        }
        whole, spans, _ = documents[-1]
        edges = [0, *chain.from_iterable(spans.values()), len(whole)]
        gaps = (whole[start:end] for start, end in zip(edges[::2], edges[1::2]))
        gap = next(gaps)
        texts = [text for text, _, _ in reversed(documents)]
        for number, message in enumerate(chat.messages):
            role = message["role"]
            if role not in KNOWN_ROLES:
                self._warn(
                    f"role {role}",
                    f"the role {role!r} is none of {', '.join(KNOWN_ROLES)}. Its messages go to the "
                    "chat template as they are, and are no targets. data.transform can rename it.",
                )
            # A target must hold its own parts. Those of other messages may stand anywhere, but mostly in the
            # gap between two targets. A field that was reported is not searched for again.
            gap = next(gaps) if number in spans else gap
            is_target = number in answers
            reported = self._notes.unused
            is_routine = len(message) == 2 and (role, "content", is_target, number == 0) in self._tried
            if is_routine and message["content"] in answers.get(number, gap):
                continue
            lost = {
                path: value
                for path, value in _leaves(message)
                if path != "role"
                and (is_target or f"{role}.{path}" not in reported)
                and not any(
                    _holds(text, value) for text in ([answers[number]] if is_target else [gap, *texts])
                )
            }
            if is_target and lost.keys() & {"tool_calls.name", "tool_calls.function.name"}:
                raise BrokenRecord("the chat template leaves its tool_calls out; see data.chat_template")
            if (
                is_target
                and len(calls := message.get("tool_calls", ())) > 1
                and self._template.shows_one_call
            ):
                raise BrokenRecord(
                    f"a turn has {len(calls)} calls, and the chat template shows only one; see data.chat_template"
                )
            unread = self._unread_fields(chat, number, is_target)
            needed = "reasoning_content" if is_target else None if role == "assistant" else "content"
            if needed in unread and needed in lost:
                self._refuse(f"{role}.{needed}")
            for field in unread:
                if field in _TOOL_FIELDS or MEDIA_NAME.fullmatch(field):
                    self._refuse(f"{role}.{field}")
            if lost := unread | lost:
                self._report(role, lost)

    def _check_options(self, chat: Conversation) -> None:
        if chat.tools and self._unread(("tools", chat.messages[0]["role"]), chat, replace(chat, tools=[])):
            self._refuse("tools")
        if ("functions",) not in self._tried and function_names(chat.tools):
            # A template may look for a tool's name and parameters elsewhere than in its `function`.
            others = [tool | {"function": {}} if function_names([tool]) else tool for tool in chat.tools]
            if self._unread(("functions",), chat, replace(chat, tools=others)):
                self._refuse("tools")
        for key in chat.variables:
            if not self._template.mentions(key):
                self._notes.unused.add(f"chat_template_kwargs.{key}")
                self._warn(
                    f"variable {key}", f"the chat template does not read {key!r} of chat_template_kwargs."
                )

    def _refuse(self, name: str) -> None:
        if name not in self._source.config.ignore_columns:
            self._tried.clear()  # so that the next attempt meets the same error
            raise UserError(
                f"{self._source.name} has {name}, which the chat template leaves out. Set data.chat_template "
                f'to a template that renders it, or add "{name}" to data.ignore_columns.'
            )
        self._notes.unused.add(name)

    def _unread_fields(self, chat: Conversation, number: int, is_target: bool) -> dict[str, Any]:
        message = chat.messages[number]
        unread = {}
        for field, value in message.items():
            kind = (message["role"], field, is_target, number == 0)
            if field != "role" and kind not in self._tried and any(_leaves(value)):
                earlier = chat.messages[:number]
                later = [] if is_target else chat.messages[number + 1 :]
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
        self._notes.warn(topic, f"{self._source.name}: {message}")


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


class ChatRenderer:
    """Turns one source's conversations into the texts of their documents."""

    def __init__(self, text: str, tokenizer: HuggingFaceTokenizer, source: Source) -> None:
        self.template = Template(text, tokenizer)
        self._finder = TurnFinder(self.template, tokenizer)
        self._audit = Audit(self.template, source)
        self._tokenizer = tokenizer
        self._source = source

    def render(self, chat: Conversation) -> list[Rendered]:
        if not chat.targets:
            return []
        messages = chat.messages
        if any("tool_calls" in message for message in messages):
            messages = map_calls(messages, lambda call: with_arguments_as(call, self.template.argument_type))
        messages, tools, variables = map(self._escaped, (messages, chat.tools, chat.variables))
        chat = Conversation(messages, chat.targets, tools, variables, chat.weights)
        documents = self._finder.documents(chat)
        self._audit.check(chat, documents)
        for text, _, _ in documents:
            as_text(text, "conversation")
        return [
            Rendered(text + self.template.trailer, spans, chat.weights)
            for text, spans, _ in documents
            if spans
        ]

    def _escaped(self, value: Any) -> Any:
        """Marks special tokens' strings in users' text, so that they are encoded as text."""
        if isinstance(value, str):
            if not value.isascii() and (reserved := RESERVED.search(value)):
                raise BrokenRecord(f"a message holds the noncharacter {reserved[0]!a}")
            if self._source.config.special_tokens == "ids" or not note_special_text(
                value, self._tokenizer, self._source
            ):
                return value
            return self._tokenizer.special_pattern.sub(
                lambda match: match[0][0] + ESCAPE + match[0][1:], value
            )
        if isinstance(value, dict):
            if is_plain(value):  # Most messages are, and only their content is the user's text.
                return value | {"content": self._escaped(value["content"])}
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value


def note_special_text(text: str, tokenizer: HuggingFaceTokenizer, source: Source) -> bool:
    """Returns whether the text holds a special token's string, and says so unless the user has chosen."""
    found = tokenizer.find_special(text)
    if found and not source.config.special_tokens:
        source.notes.warn(
            "special",
            f"{source.name} holds the string of the special token {found!r}, which is encoded as ordinary text. "
            'If the data is already templated, set data.special_tokens = "ids".',
        )
    return bool(found)


def chat_tokens(documents: list[Rendered], tokenizer: HuggingFaceTokenizer) -> Iterator[Tokens]:
    """Tokenizes and labels the documents in groups, which bounds the memory that their offsets take."""
    ends = accumulate(len(document.text) for document in documents)
    for _, group in groupby(documents, lambda _: next(ends) // _GROUP_CHARS):
        yield from _labelled(list(group), tokenizer)


def _labelled(documents: list[Rendered], tokenizer: HuggingFaceTokenizer) -> list[Tokens]:
    """A token is a target if any of its characters is, but not a role's token that strips the white space."""
    texts = [document.text for document in documents]
    encoded = tokenizer.encode_markup(texts)
    at_char = [0, *accumulate(map(len, texts))]
    # From here on the documents are one text, since many small numpy calls would cost more than tokenizing.
    text = "".join(texts)
    counts = [len(ids) for ids, _ in encoded]
    ids, offsets = map(np.concatenate, zip(*encoded))
    starts, ends = offsets.T + np.repeat(at_char[:-1], counts)
    spans = [(at + a, at + b) for at, document in zip(at_char, documents) for a, b in document.spans.values()]
    firsts = ends.searchsorted([start for start, _ in spans], "right").tolist()
    lasts = starts.searchsorted([end for _, end in spans]).tolist()
    labels = np.full_like(ids, IGNORE_INDEX)
    weights = np.ones(len(ids)) if any(document.weights for document in documents) else None
    span_weights = (document.weights.get(turn, 1) for document in documents for turn in document.spans)
    for (start, _), first, last in zip(spans, firsts, lasts):
        if first < last and text[starts[first] : start].strip() in tokenizer.markup_tokens:
            first += 1
        labels[first:last] = ids[first:last]
        if weights is not None:
            weights[first:last] = next(span_weights)
    own = [slice(*pair) for pair in pairwise([0, *accumulate(counts)])]
    found = [Tokens(ids[span], labels[span]) for span in own]
    return found if weights is None else [weighted(tokens, weights[span]) for tokens, span in zip(found, own)]
