"""Finds the assistant's turns in a rendered conversation.

A turn is what the template adds between the generation prompt and the end of the conversation up to
that turn, so the template needs no marks. If later turns change a turn or its context, the conversation up
to that turn becomes a document of its own, unless `{% generation %}` marks show the turns.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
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

TextSpan = tuple[int, int]

_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")  # all that <think> and </think> share
_WINDOW_TURNS = 8
# Each rewritten turn repeats all that came before it, so time and memory grow with the square of the turns.
_MAX_REWRITTEN_TURNS = 256
_MAX_REWRITTEN_CHARS = 32_000_000


class Rendered(NamedTuple):
    """A document as text. Special tokens' strings that users wrote have an ESCAPE after their first character."""

    text: str
    spans: dict[int, TextSpan]
    """The targets, by the number of their message."""

    weights: dict[int, float] = {}
    """Those of its conversation."""


class TurnFinder:
    def __init__(self, template: Template, tokenizer: HuggingFaceTokenizer) -> None:
        self._template = template
        self._eos = tokenizer.eos_token
        self.stops = (*tokenizer.special_tokens, *template.closing_tokens)
        self._stop = any_of(self.stops)
        self._next_stop = re.compile(rf"\s*(?:{self._stop.pattern})")
        self._frame: tuple[str, str, str] | None = None
        with suppress(BrokenRecord):
            self._frame = self._find_frame()

    def documents(self, chat: Conversation) -> list[Rendered]:
        """Returns a document for each rewritten turn, and then the whole conversation with the other turns."""
        return [self._with_stops(chat, document) for document in self._find_turns(chat)]

    def _with_stops(self, chat: Conversation, document: Rendered) -> Rendered:
        """Makes each turn end in the token at which generation stops, where the template closes it with none.

        That is the token that opens the next message, as in GLM's templates, or else an added EOS.
        """
        text = document.text
        spans = {}
        added = 0
        for turn, (start, end) in document.spans.items():
            start = start + added
            end = end + added
            if text.endswith(self.stops, start, end):
                stop = ""
            elif found := self._next_stop.match(text, end):
                stop = found[0]
            else:
                is_call = "tool_calls" in chat.messages[turn]
                stop = self._eos if text[end:].strip() else self._stops_at_the_end[is_call]
                text = text[:end] + stop + text[end:]
                added = added + len(stop)
            spans[turn] = start, end + len(stop)
        return Rendered(text, spans)

    @cached_property
    def _stops_at_the_end(self) -> list[str]:
        """The stop tokens that would follow an answer and a tool call if the conversation went on."""
        stops = [self._eos] * 2
        for number, (turn, role) in enumerate([(PROBE_TURN, "user"), (probe_call({"a": STAND_IN}), "tool")]):
            chat = Conversation([PROBE_QUESTION, turn, PROBE_QUESTION | {"role": role}], [], [], {})
            with suppress(BrokenRecord):
                own, tail = (self._template.text(chat, chat.messages[:n]).split(STAND_IN)[-1] for n in (2, 3))
                if found := self._next_stop.match(tail.removeprefix(own)):
                    stops[number] = found[0]
        return stops

    def _find_turns(self, chat: Conversation) -> list[Rendered]:
        marked = self._template.render(chat, chat.messages)
        whole = Rendered(unmarked(marked), {})
        own_chars = 0
        own: list[Rendered] = []
        with suppress(BrokenRecord):  # a template may refuse a window, and still take the conversation
            if len(chat.targets) > _WINDOW_TURNS and (spans := self._spans_by_windows(chat, whole.text)):
                return [Rendered(whole.text, spans)]
        for turn in chat.targets:
            through, start, end = self._locate(chat, turn, whole.text)
            if start is not None and end is not None:
                whole.spans[turn] = start, end
                continue
            if not own and (spans := self._marked_spans(chat, marked)):
                return [Rendered(whole.text, spans)]
            if start is None:
                raise BrokenRecord(
                    f"the chat template does not show where message {turn + 1}, an assistant's turn, begins. "
                    "Give data.chat_template one that puts each assistant turn in {% generation %} marks"
                )
            own_chars += len(through)
            if len(chat.targets) > _MAX_REWRITTEN_TURNS or own_chars > _MAX_REWRITTEN_CHARS:
                raise BrokenRecord(
                    f"the chat template rewrites earlier turns, so each of these {len(chat.targets)} assistant "
                    f"turns may repeat the conversation before it. The limit is {_MAX_REWRITTEN_TURNS} turns and "
                    f"{_MAX_REWRITTEN_CHARS:,} characters in all. Split the conversation, or give "
                    "data.chat_template a template that only appends or has {% generation %} marks"
                )
            end = self._end(chat, chat.messages[: turn + 1], through, start, through)
            own.append(Rendered(through, {turn: (start, end or start)}))
        return [*own, whole]

    def end_tokens(self) -> list[str]:
        """The stop tokens that end this template's answers and tool calls, and stand inside none."""
        answer = {"role": "assistant", "content": "!", "reasoning_content": "!"}
        last = []
        inside = set()
        for messages in (
            [PROBE_QUESTION, answer] * 2,
            [PROBE_QUESTION, probe_call({})],
            [PROBE_QUESTION, probe_call("{}")],
        ):
            chat = Conversation(messages, list(range(1, len(messages), 2)), [], {})
            with suppress(BrokenRecord):
                for text, spans, _ in self.documents(chat):
                    for start, end in spans.values():
                        found = self._stop.findall(text, start, end)
                        last += [found.pop()] if text.endswith(self.stops, start, end) else []
                        inside.update(found)
        return [token for token in dict.fromkeys(last) if token not in inside]

    def _spans_by_windows(self, chat: Conversation, text: str) -> dict[int, TextSpan] | None:
        """Finds the turns of a long conversation in linear time. Returns None if the template rewrites any.

        A window is a short conversation: the opening messages, the last turn that was found, and the next few
        turns. What follows that last turn in the window's text must also follow it in `text`.
        """
        opening = next(i for i, message in enumerate(chat.messages) if message["role"] == "assistant")
        spans: dict[int, TextSpan] = {}
        for first in range(0, len(chat.targets), _WINDOW_TURNS):
            turns = chat.targets[max(first - 1, 0) : first + _WINDOW_TURNS]
            following = chat.targets[first + _WINDOW_TURNS : first + _WINDOW_TURNS + 1]
            resume = turns[0] if first else opening
            stop = following[0] + 1 if following else None
            window = replace(chat, messages=chat.messages[:opening] + chat.messages[resume:stop])
            window_text = self._template.text(window, window.messages)
            done = 0
            at = spans[turns[0]][1] if first else 0
            for turn in turns:
                _, start, end = self._locate(window, turn - resume + opening, window_text)
                if start is None or end is None:
                    return None
                if turn not in spans:
                    begin = _skip(window_text[done:start], text, at)
                    finish = None if begin is None else _skip(window_text[start:end], text, begin)
                    if begin is None or finish is None:
                        return None
                    spans[turn] = (begin, finish)
                    at = finish
                done = end
        return spans

    def _locate(self, chat: Conversation, turn: int, text: str) -> tuple[str, int | None, int | None]:
        """Returns the text through message `turn`, the turn's start in it, and its end in the whole `text`."""
        messages = chat.messages[: turn + 1]
        through = text if len(messages) == len(chat.messages) else self._template.text(chat, messages)
        is_plain = turn and len(messages[-1]) == 2 and not chat.variables
        if self._frame and is_plain and text.startswith(through):
            prompt, stop, rest = self._frame
            answer = messages[-1]["content"] + stop
            if through.endswith(prompt + answer + rest):  # the usual case, which needs no more renderings
                return through, len(through) - len(answer + rest), len(through) - len(rest)
        start = self._start(chat, messages, through)
        return through, start, None if start is None else self._end(chat, messages, through, start, text)

    def _find_frame(self) -> tuple[str, str, str] | None:
        """Returns the generation prompt, what ends a plain answer, and what follows it, if they never vary."""
        chat = Conversation([PROBE_QUESTION, PROBE_TURN] * 2, [1, 3], [], {})
        text = self._template.text(chat, chat.messages)
        frames = set()
        for turn in chat.targets:
            through, start, end = self._locate(chat, turn, text)
            bare, prompt = (self._template.text(chat, chat.messages[:turn], asked) for asked in (False, True))
            if start != len(prompt) or end is None or not through.startswith(prompt + STAND_IN):
                return None
            frames.add((prompt.removeprefix(bare), through[start + 1 : end], through[end:]))
        frame = frames.pop()
        return frame if not frames and frame[0] and frame[1].endswith(self.stops) else None

    def _start(self, chat: Conversation, messages: list[Message], through: str) -> int | None:
        """Where the last of `messages` begins in `through`, which is their text."""
        text = self._template.text
        (*earlier, turn) = messages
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

    def _marked_spans(self, chat: Conversation, marked: str) -> dict[int, TextSpan]:
        """Empty unless the template marks each assistant turn once."""
        text = unmarked(marked)
        spans = []
        for i, match in enumerate(re.finditer(f"{OPEN}[^{OPEN}{CLOSE}]*{CLOSE}", marked)):
            start = match.start() - 2 * i
            end = match.end() - 2 * i - 2
            after = self._stop.match(text, end)  # the marks may leave the end token out
            spans.append((start, self._last_stop(text, start, end) or (after.end() if after else end)))
        turns = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
        span_of = dict(zip(turns, spans))
        return {turn: span_of[turn] for turn in chat.targets} if len(spans) == len(turns) else {}


def _skip(piece: str, text: str, at: int) -> int | None:
    """Returns the end of `piece` if `text` has it at `at`. Numbers may differ: a template may count turns."""
    if text.startswith(piece, at):
        return at + len(piece)
    match = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", piece)))).match(text, at)
    return match.end() if match else None
