"""Where the assistant's turns stand in a rendered conversation.

A turn is what the template adds between the generation prompt and the end of the conversation up to
that turn. That needs no marks in the template. Where later turns change an earlier one or its context,
the conversation up to that turn is a document of its own, unless `{% generation %}` marks show the turns.
"""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from torchtitan_packing.data.documents.messages import Conversation, Message
from torchtitan_packing.data.documents.template import (
    CLOSE,
    END_OF_CONTEXT,
    OPEN,
    PROBE_QUESTION,
    PROBE_TURN,
    STAND_IN,
    Template,
    probe_call,
    unmarked,
)
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer, any_of
from torchtitan_packing.data.sources.records import BrokenRecord

Span = tuple[int, int]

_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")  # all that <think> and </think> share


class Rendered(NamedTuple):
    """A document as text. Special tokens' strings that users wrote have an ESCAPE after their first character."""

    text: str
    spans: dict[int, Span]
    """The targets, by the number of their message."""


class TurnFinder:
    def __init__(self, template: Template, tokenizer: HuggingFaceTokenizer) -> None:
        self._template, self._eos = template, tokenizer.eos_token
        self.stops = (*tokenizer.special_tokens, *template.closing_tokens)
        self._stop = any_of(self.stops)

    def documents(self, chat: Conversation) -> list[Rendered]:
        """The last is the whole conversation, which has no target if every turn needs its own document."""
        marked = self._template.render(chat, chat.messages)
        whole, own = Rendered(unmarked(marked), {}), []
        for turn in chat.targets:
            messages = chat.messages[: turn + 1]
            through = whole.text if messages == chat.messages else self._template.text(chat, messages)
            start = self._start(chat, messages, through)
            end = None if start is None else self._end(chat, messages, through, start, whole.text)
            if end is None and (spans := self._marked_spans(chat, marked)):
                return [Rendered(whole.text, spans)]
            if start is None:
                raise BrokenRecord(
                    f"the chat template does not show where message {turn + 1}, an assistant's turn, begins. "
                    "Give data.chat_template one that puts each assistant turn in {% generation %} marks"
                )
            if end is None:
                own.append(
                    Rendered(
                        through, {turn: (start, self._end(chat, messages, through, start, through) or start)}
                    )
                )
            else:
                whole.spans[turn] = start, end
        return [*own, whole]

    def end_tokens(self) -> list[str]:
        """The stop tokens that end this template's answers and tool calls, and stand inside none."""
        answer = {"role": "assistant", "content": "!", "reasoning_content": "!"}
        last, inside = [], set()
        for messages in (
            [PROBE_QUESTION, answer] * 2,
            [PROBE_QUESTION, probe_call({})],
            [PROBE_QUESTION, probe_call("{}")],
        ):
            chat = Conversation(messages, list(range(1, len(messages), 2)), [], {})
            with suppress(BrokenRecord):
                for text, spans in self.documents(chat):
                    for start, end in spans.values():
                        found = self._stop.findall(text, start, end)
                        last += [found.pop()] if text.endswith(self.stops, start, end) else []
                        inside.update(found)
        return [token for token in dict.fromkeys(last) if token not in inside]

    def _start(self, chat: Conversation, messages: list[Message], through: str) -> int | None:
        """Where the last of `messages` begins in `through`, which is their text."""
        text, (*earlier, turn) = self._template.text, messages
        prompted = False
        if earlier:
            prompt = text(chat, earlier, prompt=True)
            prompted = prompt != text(chat, earlier)
            if prompted and through.startswith(prompt):
                return len(prompt)
            # With no generation prompt that fits, the texts are compared from the end of the context on.
            earlier[-1] = earlier[-1] | {"content": earlier[-1]["content"] + END_OF_CONTEXT}
        _, found, tail = text(chat, [*earlier, turn]).rpartition(END_OF_CONTEXT)
        header, has_content, _ = text(chat, [*earlier, PROBE_TURN]).partition(STAND_IN)
        if not (has_content and through.endswith(tail) and (found or tail.startswith(header.rstrip()))):
            return None
        others = [header, text(chat, earlier, prompt=True)] if prompted and found else [header]
        shared = os.path.commonprefix([tail, *(other.rpartition(END_OF_CONTEXT)[2] for other in others)])
        return len(through) - len(tail) + len(_HALF_A_TAG.sub("", shared))

    def _end(
        self, chat: Conversation, messages: list[Message], through: str, start: int, text: str
    ) -> int | None:
        """Where the last of `messages` ends in `text`, or None if the template has rewritten it there."""
        closed = len(through)
        if through == text or not text.startswith(through):
            # Some templates close a conversation that gets no generation prompt with one more EOS.
            unclosed = through.rstrip().removesuffix(self._eos)
            goes_on = text if through != text else self._template.text(chat, messages, prompt=True)
            if goes_on.startswith(unclosed) and not goes_on.startswith(through.rstrip()):
                through = unclosed
        if not text.startswith(through):
            return None
        if end := self._last_stop(through, start, len(through)):
            return end
        # Where that EOS stood for the end token of the last turn, an earlier turn has its own there.
        own = self._stop.match(text, len(through)) if len(through) < closed else None
        return own.end() if own else len(through)

    def _last_stop(self, text: str, start: int, end: int) -> int | None:
        """The end of the stop token that only white space follows."""
        ends = [match.end() for match in self._stop.finditer(text, start, end)]
        return ends[-1] if ends and not text[ends[-1] : end].strip() else None

    def _marked_spans(self, chat: Conversation, marked: str) -> dict[int, Span]:
        """Empty unless the template marks each assistant turn once."""
        text, spans = unmarked(marked), []
        for i, match in enumerate(re.finditer(f"{OPEN}[^{OPEN}{CLOSE}]*{CLOSE}", marked)):
            start, end = match.start() - 2 * i, match.end() - 2 * i - 2
            after = self._stop.match(text, end)  # the marks may leave the end token out
            spans.append((start, self._last_stop(text, start, end) or (after.end() if after else end)))
        turns = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
        return {
            turn: span
            for turn, span in zip(turns, spans)
            if turn in chat.targets and len(spans) == len(turns)
        }
