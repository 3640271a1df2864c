"""Records to documents: tokens with their unshifted labels."""

import json
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from torchtitan_packing.data.documents.chat import ChatTemplate, template_text
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.sources.columns import Columns
from torchtitan_packing.data.sources.records import Batch, BrokenRecord, Tokens, parse, place
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.segments import IGNORE_INDEX

# What a record gives: no, one or several documents, each of them with a target.
Encoded = Sequence[Tokens] | BrokenRecord

_NOTHING = np.empty(0, np.int32)
EMPTY = Tokens(_NOTHING, _NOTHING)


class Document(NamedTuple):
    """Tokens and where they came from. The inputs are `ids[:-1]`, and their labels `labels[1:]`."""

    ids: np.ndarray
    labels: np.ndarray
    source: int
    epoch: int
    file: int
    record: int
    offset: int
    line: int
    nth: int = 0
    """Which of its record's documents it is."""

    @property
    def has_labels(self) -> bool:
        return Tokens(self.ids, self.labels).has_labels


class Encoder:
    """Tokenizes a source's records, a batch at a time. Several threads may share one."""

    def __init__(
        self, source: Source, tokenizer: HuggingFaceTokenizer, vocab_size: int | None, seed: int = 0
    ) -> None:
        self._source, self._tokenizer, self._vocab_size = source, tokenizer, vocab_size
        self._seed = seed
        self._columns = Columns(source.config)

    def encode(self, batch: Batch) -> list[Encoded]:
        """One result a record. It depends on the record, its place and the seed, and not on the epoch."""
        if self._source.stored:
            return [payload for _, (_, _, _, payload) in batch]
        results: list[Any] = []
        texts: dict[int, str] = {}
        chats: dict[int, Any] = {}
        for i, (_, (_, _, _, payload)) in enumerate(batch):
            try:
                result = self._read(payload)
            except BrokenRecord as error:
                result = error.with_traceback(None)
            if isinstance(result, str):
                texts[i] = result
            elif isinstance(result, ChatTemplate.Rendered):
                chats[i] = result
            results.append(result)
        if texts:
            for i, ids in zip(texts, self._tokenizer.encode_batch(list(texts.values()), True, True)):
                results[i] = ids, ids
        if chats and self._template:
            for i, tokens in zip(chats, self._template.encode(list(chats.values()))):
                results[i] = tokens
        for i, (file, (record, _, line, _)) in enumerate(batch):
            if isinstance(results[i], tuple):
                tokens = Tokens(*results[i])
                if len(tokens.ids) < 2 or (tokens.has_labels and tokens.labels[1:].max() == IGNORE_INDEX):
                    results[i] = ()
                    continue
                if self._vocab_size is not None:
                    check_ids(tokens, self._vocab_size, place(self._source.shards[file].name, record, line))
                results[i] = (tokens,)
        return results

    @cached_property
    def _template(self) -> ChatTemplate | None:
        text = template_text(self._source.config.chat_template, self._tokenizer)
        return ChatTemplate(text, self._tokenizer) if text else None

    def _read(self, payload: Any) -> Any:
        """A text or a rendered chat, to be tokenized with the rest of the batch, or tokens."""
        if process := self._source.sample_processor:
            sample = parse(payload) if isinstance(payload, bytes | BrokenRecord) else payload
            try:
                payload = process(sample)
            except Exception as error:
                raise BrokenRecord(f"its sample_processor raised {error!r}") from error
        if isinstance(payload, str):
            return _checked_text(payload, "text") or EMPTY
        kind, values = self._columns.read(parse(payload))
        if kind == "text":
            return _checked_text(values["text"], "text") or EMPTY
        if kind == "input_ids":
            return _given_tokens(values)
        if kind == "messages":
            return self._render([], _listed(values["messages"], "messages"), values["tools"])
        prompt, completion = values["prompt"], values["completion"]
        if completion == "":
            return EMPTY
        if self._template or isinstance(prompt, list) or isinstance(completion, list):
            return self._render(_turns(prompt, "user"), _turns(completion, "assistant"), values["tools"])
        head = self._tokenizer.encode(_checked_text(prompt, "prompt"), add_bos=True)
        tail = self._tokenizer.encode(_checked_text(completion, "completion"), add_eos=True)
        return _array(head + tail), _array([IGNORE_INDEX] * len(head) + tail)

    def _render(self, context: list[Any], turns: list[Any], tools: Any) -> Any:
        if self._template is None:
            raise UserError(
                f"{self._source.name} holds chat messages, and the tokenizer has no chat template. "
                "Set data.chat_template to a Jinja template or its file."
            )
        if not turns:
            return EMPTY
        rendered = self._template.render(context + turns, _listed(tools or [], "tools"), len(context))
        _checked_text(rendered.text, "conversation")
        return rendered


def check_ids(tokens: Tokens, vocab_size: int, where: str) -> None:
    ids, labels = tokens
    worst = int(ids.min()) if ids.min() < 0 else int(max(ids.max(), labels.max()))
    if not 0 <= worst < vocab_size:
        raise UserError(
            f"{where}: the token id {worst} is outside the model's vocabulary of {vocab_size}. "
            "Use the tokenizer that made the data, or raise model.vocab_size."
        )


def _array(ids: Iterable[int]) -> np.ndarray:
    return np.frombuffer(array("i", ids), np.int32)  # unlike np.array, it refuses floats


def _checked_text(text: Any, role: str) -> str:
    if not isinstance(text, str):
        raise BrokenRecord(f"its {role} is {type(text).__name__}, not a string")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise BrokenRecord(f"its {role} holds half a surrogate pair, {text[error.start]!a}") from None
    return text


def _listed(value: Any, role: str) -> list[Any]:
    """A list, which a CSV cell can hold only as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value or "[]")
        except (ValueError, RecursionError):
            raise BrokenRecord(f"its {role} column is a string that is not a JSON list") from None
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list):
        raise BrokenRecord(f"its {role} column is {type(value).__name__}, not a list")
    return value


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _given_tokens(values: dict[str, Any]) -> Tokens:
    columns = {}
    for role in ("input_ids", "labels", "attention_mask", "seq_lengths"):
        if values[role] is not None:
            try:
                columns[role] = _array(_listed(values[role], role))
            except (TypeError, OverflowError):
                raise BrokenRecord(f"its {role} are not all 32-bit integers") from None
    if len(columns.pop("seq_lengths", ())) > 1:
        raise BrokenRecord("it is a packed row (it has seq_lengths); give the documents before packing")
    ids = columns["input_ids"]
    for role, column in columns.items():
        if len(column) != len(ids):
            raise BrokenRecord(f"it has {len(ids)} input_ids and {len(column)} {role}")
    if "attention_mask" in columns:  # the record says which tokens are padding
        columns = {role: column[columns["attention_mask"] != 0] for role, column in columns.items()}
    ids = columns["input_ids"]
    labels = columns.get("labels", ids)
    if (ids < 0).any() or ((labels < 0) & (labels != IGNORE_INDEX)).any():
        raise BrokenRecord(f"it has a negative token id; only labels may be {IGNORE_INDEX}")
    return Tokens(ids, labels)
