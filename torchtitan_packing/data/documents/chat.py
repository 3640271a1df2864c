"""Conversations through a chat template, with the assistant's turns and their end token as targets."""

from dataclasses import replace
from typing import Any

import numpy as np

from torchtitan_packing.data.documents.audit import Audit
from torchtitan_packing.data.documents.messages import conversation, with_parsed_arguments
from torchtitan_packing.data.documents.template import RESERVED, Template
from torchtitan_packing.data.documents.tokenizer import ESCAPE, HuggingFaceTokenizer
from torchtitan_packing.data.documents.turns import Rendered, TurnFinder
from torchtitan_packing.data.documents.values import as_text
from torchtitan_packing.data.sources.records import BrokenRecord, Tokens
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.segments import IGNORE_INDEX


class ChatRenderer:
    """Turns one source's conversations into the texts of their documents."""

    def __init__(self, text: str, tokenizer: HuggingFaceTokenizer, source: Source) -> None:
        self._template = Template(text, tokenizer)
        self._finder = TurnFinder(self._template, tokenizer)
        self._audit = Audit(self._template, source.notes, source.name)
        self._tokenizer, self._source = tokenizer, source

    def render(self, values: dict[str, Any]) -> list[Rendered]:
        chat = conversation(values, self._template.mentions("tool_calls"))
        if not chat.targets:
            return []
        messages = chat.messages
        if (
            any("tool_calls" in message for message in messages)
            and not self._template.takes_arguments_as_text
        ):
            messages = list(map(with_parsed_arguments, messages))
        chat = replace(
            chat,
            messages=self._escaped(messages),
            tools=self._escaped(chat.tools),
            variables=self._escaped(chat.variables),
        )
        documents = self._finder.documents(chat)
        self._audit.check(chat, documents)
        for text, spans in documents:
            as_text(text, "conversation")
            for start, end in spans.values():
                if not text.endswith(self._finder.stops, start, end):
                    self._source.notes.warn(
                        "stop",
                        f"{self._source.name}: an answer ends in {text[start:end][-40:]!r} and in no stop token, "
                        "so the model does not learn to stop. Let the template (data.chat_template) end each "
                        "of the assistant's turns in a special token, such as {{ eos_token }}.",
                    )
        return [Rendered(text + self._template.trailer, spans) for text, spans in documents if spans]

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            if reserved := RESERVED.search(value):
                raise BrokenRecord(f"a message holds the noncharacter {reserved[0]!a}")
            if self._source.config.special_tokens == "ids" or not note_special_text(
                value, self._tokenizer, self._source
            ):
                return value
            return self._tokenizer.special_pattern.sub(
                lambda match: match[0][0] + ESCAPE + match[0][1:], value
            )
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value


def note_special_text(text: str, tokenizer: HuggingFaceTokenizer, source: Source) -> bool:
    """Whether a special token's string is in the text, which is warned of."""
    if found := tokenizer.find_special(text):
        source.notes.warn(
            "special",
            f"{source.name} holds the string of the special token {found!r}, which is encoded as ordinary text. "
            'If the data is already templated, set data.special_tokens = "ids".',
        )
    return bool(found)


def chat_tokens(documents: list[Rendered], tokenizer: HuggingFaceTokenizer) -> list[Tokens]:
    """A token is a target if any of its characters is."""
    result = []
    for (_, spans), (ids, offsets) in zip(
        documents, tokenizer.encode_with_offsets([d.text for d in documents], True)
    ):
        starts, ends = offsets.T
        labels = np.full_like(ids, IGNORE_INDEX)
        for start, end in spans.values():
            np.copyto(labels, ids, where=(ends > start) & (starts < end))
        result.append(Tokens(ids, labels))
    return result
