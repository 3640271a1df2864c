"""Conversations through a chat template, with the assistant's turns and their end token as targets.

A turn is what the template adds between the generation prompt and the end of the conversation up to
that turn. That needs no marks in the template, but holds only if later turns leave earlier ones as
they were, which is checked. Where they do not, `{% generation %}` marks are used, or it is refused.
"""

import json
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.sources.records import BrokenRecord
from torchtitan_packing.errors import UserError
from torchtitan_packing.segments import IGNORE_INDEX

logger = logging.getLogger(__name__)


# Unicode sets these noncharacters aside for a program's own use.
_OPEN, _CLOSE, _ESCAPE, _STAND_IN = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_RESERVED = re.compile("[\ufdd0-\ufdd3]")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_PROBE_TURN = {"role": "assistant", "content": _STAND_IN}
_TODAY = datetime(2025, 1, 1)  # the real date would change the stream from one day to the next

Span = tuple[int, int]


def template_text(setting: str | None, tokenizer: HuggingFaceTokenizer | None) -> str | None:
    """The template that `data.chat_template` selects."""
    if setting is None:
        return tokenizer.chat_template if tokenizer else None
    if setting.lower() == "none":
        return None
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.chat_template is neither a Jinja template nor a readable file: {error}"
        ) from error


class _GenerationMarks(Extension):
    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_wrap"), [], [], body).set_lineno(line)

    def _wrap(self, caller: Callable[[], str]) -> str:
        return _OPEN + caller() + _CLOSE


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML
    return text.replace(ascii(_ESCAPE)[1:-1], _ESCAPE) if ensure_ascii else text


class ChatTemplate:
    @dataclass(frozen=True)
    class Rendered:
        text: str
        """Special tokens' strings that users wrote have an escape after their first character."""

        spans: list[Span]

    def __init__(self, text: str, tokenizer: HuggingFaceTokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            tokenizer.named_tokens, raise_exception=_raise, strftime_now=_TODAY.strftime
        )
        try:
            self._template = environment.from_string(text)
        except jinja2.TemplateError as error:
            raise UserError(f"The chat template (data.chat_template) is not valid Jinja: {error}") from error
        self._tokenizer = tokenizer
        self._special = re.compile("|".join(map(re.escape, sorted(tokenizer.special_tokens, key=len)[::-1])))
        self._warn_of_tools = not re.search(r"\btools\b", text)
        self._warn_of_loss = True
        self._trailer = ""  # _apply reads it
        self._trailer = self._standing_prompt()

    def render(self, messages: list[Any], tools: list[Any], first_target: int) -> Rendered:
        """Assistant turns before message number `first_target` are context only."""
        messages, tools = self._escaped([_message(m) for m in messages]), self._escaped(tools)
        if tools and self._warn_of_tools:
            self._warn_of_tools = False
            logger.warning(
                "The data has tools, and the chat template leaves them out. See data.chat_template."
            )
        marked = self._apply(messages, tools)
        text = _unmarked(marked)
        if self._warn_of_loss and (lost := next((m for m in messages if _left_out(m, text)), None)):
            self._warn_of_loss = False
            logger.warning(
                "The chat template leaves out some or all of a message of the role %r: %r. It may do so to "
                "others, too. See data.chat_template.",
                *(lost["role"], lost["content"][:60]),
            )
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        spans = [self._span(messages[: i + 1], tools, text) for i in turns]
        if None in spans:
            spans = list(self._marked_spans(marked, text))
            if len(spans) != len(turns):
                raise BrokenRecord(
                    "the chat template rewrites earlier turns once later ones follow, so the assistant's "
                    "tokens cannot be told. Give data.chat_template one that does not, or that puts each "
                    "assistant turn in {% generation %} marks"
                )
        targets = [(i, span) for i, span in zip(turns, spans) if span and i >= first_target]
        for i, (start, end) in targets:
            calls = [call.get("function", call) for call in messages[i].get("tool_calls", [])]
            if any(str(call.get("name", "")) not in text[start:end] for call in calls):
                raise BrokenRecord("the chat template leaves its tool_calls out; see data.chat_template")
        return self.Rendered(text, [span for _, span in targets])

    def encode(self, chats: list[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        result = []
        encoded = self._tokenizer.encode_with_offsets([chat.text for chat in chats], True)
        for chat, (tokens, offsets) in zip(chats, encoded):
            spans = chat.spans
            if _ESCAPE in chat.text:
                tokens, offsets = self._encode_escaped(chat.text)
                spans = [
                    (a - chat.text.count(_ESCAPE, 0, a), b - chat.text.count(_ESCAPE, 0, b)) for a, b in spans
                ]
            starts, ends = offsets.T
            labels = np.full_like(tokens, IGNORE_INDEX)
            for start, end in spans:
                np.copyto(labels, tokens, where=(ends > start) & (starts < end))
            result.append((tokens, labels))
        return result

    def _encode_escaped(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Only the template's own special tokens become ids. Offsets count the text without escapes."""
        ids, offsets, at = [], [], 0
        for i, part in enumerate(re.split(f"({self._special.pattern})", text)):
            part = part.replace(_ESCAPE, "")
            [(tokens, spans)] = self._tokenizer.encode_with_offsets([part], markup=i % 2 == 1)
            ids.append(tokens)
            offsets.append(spans + at)
            at += len(part)
        return np.concatenate(ids), np.concatenate(offsets)

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            if reserved := _RESERVED.search(value):
                raise BrokenRecord(f"a message holds the noncharacter {reserved[0]!a}")
            return self._special.sub(lambda match: match[0][0] + _ESCAPE + match[0][1:], value)
        if isinstance(value, dict):
            return {key: self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _apply(self, messages: list[Any], tools: list[Any], prompt: bool = False) -> str:
        try:
            text = self._template.render(messages=messages, tools=tools or None, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can raise anything
            raise BrokenRecord(f"the chat template refuses it: {error}") from None
        return text if prompt else text.removesuffix(self._trailer)

    def _standing_prompt(self) -> str:
        """The generation prompt, if the template ends with it unasked. It is no part of the last turn."""
        try:
            probe = self._apply([{"role": "user", "content": "?"}, _PROBE_TURN], [])
        except BrokenRecord:
            return ""
        header, _, tail = probe.partition(_STAND_IN)
        rests = (tail[match.end() :] for match in self._special.finditer(tail))
        return next((rest for rest in rests if rest.strip() and header.endswith(rest)), "")

    def _span(self, messages: list[Any], tools: list[Any], text: str) -> Span | None:
        """Where the last of `messages` stands in `text`, or None if the template has rewritten it there."""
        through = _unmarked(self._apply(messages, tools))
        closed = len(through)
        if through == text or not text.startswith(through):
            # Some templates close a conversation that gets no generation prompt with one more EOS.
            unclosed = through.rstrip().removesuffix(self._tokenizer.eos_token)
            goes_on = text if through != text else _unmarked(self._apply(messages, tools, prompt=True))
            if goes_on.startswith(unclosed) and not goes_on.startswith(through.rstrip()):
                through = unclosed
        if not text.startswith(through):
            return None
        start = self._turn_start(messages, tools, through)
        if start is None:
            return None
        ends = [match.end() for match in self._special.finditer(through, start)]
        if ends and not through[ends[-1] :].strip():
            return start, ends[-1]
        # Where that EOS stood for the end token of the last turn, an earlier turn has its own there.
        own = self._special.match(text, len(through)) if len(through) < closed else None
        return start, own.end() if own else len(through)

    def _turn_start(self, messages: list[Any], tools: list[Any], through: str) -> int | None:
        earlier = messages[:-1]
        if earlier:
            prompt = _unmarked(self._apply(earlier, tools, prompt=True))
            if through.startswith(prompt) and prompt != _unmarked(self._apply(earlier, tools)):
                return len(prompt)
        # With no generation prompt that fits, the turn starts where its content would.
        probe = _unmarked(self._apply([*earlier, _PROBE_TURN], tools))
        header, found, _ = probe.partition(_STAND_IN)
        fits = found and through.startswith(header.rstrip())
        return len(os.path.commonprefix([header, through])) if fits else None

    def _marked_spans(self, marked: str, text: str) -> list[Span]:
        spans = []
        for i, match in enumerate(re.finditer(f"{_OPEN}[^{_OPEN}{_CLOSE}]*{_CLOSE}", marked)):
            start, end = match.start() - 2 * i, match.end() - 2 * i - 2
            inside = list(self._special.finditer(text, start, end))
            if inside and not text[inside[-1].end() : end].strip():
                end = inside[-1].end()
            elif after := self._special.match(text, end):  # the marks may leave the end token out
                end = after.end()
            spans.append((start, end))
        return spans


def _unmarked(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def _left_out(message: dict[str, Any], text: str) -> bool:
    """Templates may trim a message, and quote a tool's as JSON."""
    content = message["content"].strip()
    if content in text or _to_json(content)[1:-1] in text:
        return False
    return "".join(content.split()) not in "".join(text.split())


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise BrokenRecord(f"a message is {type(message).__name__}, not an object with a role and content")
    # A table holds null in place of the keys that a message lacks.
    fields = {key.lower(): value for key, value in message.items() if value is not None}
    role, content = (
        fields.pop("from", None) or fields.get("role"),
        fields.pop("value", fields.get("content", "")),
    )
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise BrokenRecord("a message needs a role, and content that is text or null")
    if not ({"content", "value", "tool_calls"} & {key.lower() for key in message}):
        raise BrokenRecord(f"a message has no content; its keys are {list(message)}")
    calls = fields.get("tool_calls", [])
    if not isinstance(calls, list) or not all(
        isinstance(c, dict) and isinstance(c.get("function", c), dict) for c in calls
    ):
        raise BrokenRecord("its tool_calls are not a list of objects")
    role = role.strip().lower()
    return fields | {"role": _ROLES.get(role, role), "content": content}
