"""Records to documents: tokens with their unshifted labels."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from torchtitan_packing.data.documents.blocks import Block, Encoded
from torchtitan_packing.data.documents.chat import ChatRenderer, chat_tokens, note_special_text
from torchtitan_packing.data.documents.messages import (
    calls_as_completion,
    chosen_as_completion,
    paragraphs,
    prompt_text,
)
from torchtitan_packing.data.documents.other_columns import has_tools, refuse_media, whole_conversation
from torchtitan_packing.data.documents.template import template_text, tool_template_text
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.documents.transforms import transformed
from torchtitan_packing.data.documents.turns import Rendered
from torchtitan_packing.data.documents.values import as_text, given_tokens, id_array, weighted
from torchtitan_packing.data.sources.columns import SYSTEM_COLUMNS, Columns, is_quoted, not_honoured
from torchtitan_packing.data.sources.records import Batch, BrokenRecord, Tokens, first_records, parse, place
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.segments import IGNORE_INDEX

# A document before the batch's texts are tokenized together.
_Content = str | Rendered | Tokens


class _Weighted(NamedTuple):
    content: _Content
    weight: float


_Draft = _Content | _Weighted
_SAMPLE_RECORDS = 200


class Encoder:
    """Tokenizes a source's records, a batch at a time. Several threads may share one."""

    def __init__(
        self, source: Source, tokenizer: HuggingFaceTokenizer, vocab_size: int | None, seed: int = 0
    ) -> None:
        self._source = source
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._seed = seed
        self._columns = Columns(
            source.config, source.notes, source.name, self._template_variables, source.reads_weights
        )
        self._as_markup = source.config.special_tokens == "ids"
        self._may_be_templated = not source.config.special_tokens
        self._is_read_as_it_is = not (source.sample_processor or source.transform)

    def encode(self, batch: Batch) -> list[Encoded]:
        """One result a record. It depends on the record, its place and the seed, and not on the epoch."""
        if self._source.stored:
            return [payload for _, (_, _, _, payload) in batch]
        return self._encode_drafts(batch, self._read_all(batch))

    def block(self, batch: Batch) -> Block:
        """The documents that `encode` gives, as arrays. A broken record is refused or skipped here."""
        if self._source.stored:
            return Block.of(self._source, batch, self.encode(batch))
        records = self._read_all(batch)
        texts: list[Any] = [draft for record in records if type(record) is list for draft in record]
        is_plain = {*map(type, records)} == {list} and {*map(type, texts)} == {str}
        if is_plain and not (self._as_markup or self._may_exceed_vocabulary):
            # The usual case in pretraining, which needs no array for each document.
            self._note_special_text(texts)
            self._refuse_if_templated(batch)
            tokens, lengths = self._tokenizer.encode_documents(texts)
            if (lengths > 1).all():
                sizes = list(map(_utf8_size, texts))
                counts = list(map(len, cast(list, records)))
                return Block.from_arrays(self._source, batch, tokens, None, lengths, sizes, counts)
        return Block.of(self._source, batch, self._encode_drafts(batch, records))

    @property
    def _may_exceed_vocabulary(self) -> bool:
        return self._tokenizer.vocab_size > (self._vocab_size or self._tokenizer.vocab_size)

    def _read_all(self, batch: Batch) -> list[list[_Draft] | BrokenRecord]:
        return [self._read(file, record, payload) for file, (record, _, _, payload) in batch]

    def _refuse_if_templated(self, batch: Batch) -> None:
        """Runs once a special token's string has been met. The source's first records decide."""
        if not (self._may_be_templated and "special" in self._source.notes.warnings):
            return
        tokenizer = self._tokenizer
        texts = []
        sample = first_records(self._source.shards, _SAMPLE_RECORDS) or batch[:_SAMPLE_RECORDS]
        for file, (record, _, _, payload) in sample:
            with suppress(BrokenRecord):
                texts += [v.get("text", v.get("prompt")) for _, v in self._values(file, record, payload)]
        framed = [
            text
            for text in (text.strip() for text in texts if isinstance(text, str))
            if tokenizer.special_pattern.match(text) or text.endswith(tokenizer.eos_token)
        ]
        if 2 * len(framed) > sum(text != "" for text in texts):
            raise UserError(
                f"Most texts of {self._source.name} begin or end with a special token's string, such as "
                f'{tokenizer.find_special(framed[0])!r}. Set data.special_tokens to "ids" if they are already '
                'templated, or to "text" to encode those strings as ordinary text.'
            )
        self._may_be_templated = False

    def _encode_drafts(self, batch: Batch, records: list[list[_Draft] | BrokenRecord]) -> list[Encoded]:
        drafts = [_content(draft) for record in records if isinstance(record, list) for draft in record]
        texts = iter(self._text_ids([draft for draft in drafts if isinstance(draft, str)], True, True))
        self._refuse_if_templated(batch)
        chats = chat_tokens([draft for draft in drafts if isinstance(draft, Rendered)], self._tokenizer)
        results: list[Encoded] = []
        for (file, (record, _, line, _)), drafts_or_error in zip(batch, records):
            if isinstance(drafts_or_error, BrokenRecord):
                results.append(drafts_or_error)
                continue
            documents = []
            for given in drafts_or_error:
                draft = _content(given)
                if isinstance(draft, str):
                    ids = next(texts)
                    tokens = Tokens(ids, ids, 0 if self._as_markup else _utf8_size(draft))
                else:
                    tokens = next(chats) if isinstance(draft, Rendered) else draft
                if isinstance(given, _Weighted):
                    tokens = weighted(tokens, given.weight)
                if len(tokens.ids) < 2 or (tokens.has_labels and tokens.labels[1:].max() == IGNORE_INDEX):
                    continue
                if self._vocab_size and (self._may_exceed_vocabulary or isinstance(draft, Tokens)):
                    check_ids(tokens, self._vocab_size, place(self._source.shards[file].name, record, line))
                documents.append(tokens)
            results.append(self._weight_fault(documents) or documents)
        return results

    def _weight_fault(self, documents: list[Tokens]) -> BrokenRecord | None:
        weights = [document.weights for document in documents if document.weights is not None]
        if weights and not self._source.reads_weights:
            return BrokenRecord(
                "it has a weight other than 0 and 1, which the earlier release that began this run or token "
                "store refused. Only a new one reads such weights"
            )
        if not all(np.isfinite(own).all() for own in weights):
            return BrokenRecord("its weight is too large for float32")
        return None

    @cached_property
    def _chat(self) -> ChatRenderer | None:
        text = template_text(self._source.config.chat_template, self._tokenizer)
        return ChatRenderer(text, self._tokenizer, self._source) if text else None

    @cached_property
    def _tool_chat(self) -> ChatRenderer | None:
        """The renderer of conversations with tools."""
        text = tool_template_text(self._source.config.chat_template, self._tokenizer)
        return ChatRenderer(text, self._tokenizer, self._source) if text else self._chat

    def _template_variables(self) -> set[str]:
        return {name for chat in (self._chat, self._tool_chat) if chat for name in chat.template.variables}

    def _read(self, file: int, record: int, payload: Any) -> list[_Draft] | BrokenRecord:
        try:
            if self._is_read_as_it_is and not isinstance(payload, str):
                payload = parse(payload)
                column = self._columns.text_column(tuple(payload))
                if column is not None and type(text := payload[column]) is str and text:
                    return [as_text(text, "text")]  # The usual case, in a third of the time.
            return [draft for found in self._values(file, record, payload) for draft in self._drafts(*found)]
        except BrokenRecord as error:
            return error.with_traceback(None)

    def _values(self, file: int, record: int, payload: Any) -> list[tuple[str, dict[str, Any]]]:
        """The kind and the values by role of each sample that the user's code makes of a record."""
        samples = [payload]
        if not self._is_read_as_it_is:
            samples = transformed(self._source, payload, self._seed, file, record)
        return [
            ("text", {"text": s}) if isinstance(s, str) else self._columns.read(parse(s)) for s in samples
        ]

    def _drafts(self, kind: str, values: dict[str, Any]) -> Sequence[_Draft]:
        weight = values.pop("record_weight", 1)
        contents = self._contents(kind, values) if weight else []
        return contents if weight == 1 else [_Weighted(content, weight) for content in contents]

    def _contents(self, kind: str, values: dict[str, Any]) -> list[_Content]:
        if kind == "preference":
            kind = "completion"
            values = chosen_as_completion(values)
        if kind == "calls":
            kind = "completion"
            values = calls_as_completion(values)
        if kind == "text":
            return [text] if (text := as_text(values["text"], "text")) else []
        if kind == "input_ids":
            return [given_tokens(values)]
        if kind == "completion" and values["completion"] == "":
            return []
        refuse_media(values)
        if self._tool_chat:
            chat = whole_conversation(values, self._tool_chat.template.mentions("tool_calls"), self._source)
            if renderer := self._tool_chat if chat.tools else self._chat:
                return list(renderer.render(chat))
        if (
            kind == "completion"
            and _is_bare(values)
            and not has_tools(values.get("others", {}), self._source)
        ):
            if not is_quoted(values.get("reasoning_content", ""), [values["completion"]]):
                raise not_honoured("reasoning_content", "reaches no token without a chat template")
            system = paragraphs(values, *SYSTEM_COLUMNS)
            prompt = "\n\n".join(filter(None, [system, prompt_text(values)]))
            return [self._joined(prompt, as_text(values["completion"], "completion"))]
        raise UserError(
            f"{self._source.name} holds chat messages, and the tokenizer has no chat template. "
            "Set data.chat_template to a Jinja template or its file."
        )

    def _text_ids(self, texts: list[str], add_bos: bool, add_eos: bool) -> list[np.ndarray]:
        tokenizer = self._tokenizer
        if not self._as_markup:
            self._note_special_text(texts)
            return tokenizer.encode_batch(texts, add_bos, add_eos)
        # A text that is already templated may bring its own BOS and EOS.
        bos = tokenizer.prefix if add_bos else ""
        eos = tokenizer.eos_token if add_eos else ""
        framed = [
            ("" if text.startswith(bos) else bos) + text + ("" if text.rstrip().endswith(eos) else eos)
            for text in texts
        ]
        return [ids for ids, _ in tokenizer.encode_markup(framed)]

    def _note_special_text(self, texts: list[str]) -> None:
        for text in self._tokenizer.that_may_hold_special(texts):
            if note_special_text(text, self._tokenizer, self._source):
                break

    def _joined(self, prompt: str, completion: str) -> Tokens:
        """The prompt keeps the tokens that it has at inference, unless the two would then spell another text."""
        head = self._text_ids([prompt], add_bos=True, add_eos=False)[0].tolist()
        tail = self._text_ids([completion], add_bos=False, add_eos=True)[0].tolist()
        whole = self._text_ids([prompt + completion], add_bos=True, add_eos=True)[0].tolist()
        apart = head + tail
        decode = self._tokenizer.decode
        # Some tokenizers put a space before every text, and so before the completion.
        ids = apart if apart == whole or decode(apart) == decode(whole) else whole
        context = len(os.path.commonprefix([head, ids]))
        return Tokens(id_array(ids), id_array([IGNORE_INDEX] * context + ids[context:]))


def _content(draft: _Draft) -> _Content:
    return draft.content if isinstance(draft, _Weighted) else draft


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _is_bare(values: dict[str, Any]) -> bool:
    """Whether a prompt and its completion can do without a template."""
    turns = isinstance(values["prompt"], list) or isinstance(values["completion"], list)
    return not (turns or any(values.get(role) for role in ("history", "tools", "functions")))


def check_ids(tokens: Tokens, vocab_size: int, where: str) -> None:
    ids, labels = tokens[:2]
    worst = int(ids.min()) if ids.min() < 0 else int(max(ids.max(), labels.max()))
    if not 0 <= worst < vocab_size:
        raise UserError(
            f"{where}: the token id {worst} is outside the model's vocabulary of {vocab_size}. "
            "Use the tokenizer that made the data, or raise model.vocab_size."
        )
