"""Runs the user's code on records, and derives a source's identity, which includes what that code does."""

import copy
import hashlib
import inspect
import json
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from itertools import islice
from typing import Any

from torchtitan_packing.data.documents.template import template_text, tool_template_text
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.sources.columns import Columns
from torchtitan_packing.data.sources.listing import relative_names
from torchtitan_packing.data.sources.records import BrokenRecord, SourceWarnings, each_record, parse, place
from torchtitan_packing.data.sources.settings import OPTIONS_WITHOUT_EFFECT_ON_TOKENS, ReadOptions
from torchtitan_packing.data.sources.source import Source, SourceIdentity
from torchtitan_packing.errors import UserError

_SAMPLE_RECORDS = 1000
_SAMPLE_CHARACTERS = 1 << 22
_SAMPLE_FILES = 4
_SAMPLE_RECORDS_PER_FILE = 32
CONVERSATION_RULES = 2
"""Raise this when some conversation comes to give other tokens. No cache then serves the old ones, and a state
that was saved under a lower number goes on with the new ones."""


def transformed(source: Source, payload: Any, seed: int, file: int, record: int) -> list[Any]:
    """The records that one becomes. Each is a text or has columns."""
    # A loader may hand out the same object in every epoch, and the user's code may change it in place.
    sample = parse(payload) if isinstance(payload, bytes | BrokenRecord) else copy.deepcopy(payload)
    processor = source.sample_processor
    samples = _called("sample_processor", processor, sample) if processor else [sample]
    records = [{"text": sample} if isinstance(sample, str) else sample for sample in samples]
    if not source.transform:
        return records
    rng = random.Random(f"{seed}/{file}/{record}")
    return [result for given in records for result in _called("transform", source.transform, given, rng)]


def _called(name: str, function: Any, *arguments: Any) -> list[Any]:
    try:
        result = function(*arguments)
    except Exception as error:
        raise BrokenRecord(f"its {name} raised {error!r}") from error
    return [sample for sample in (result if isinstance(result, list) else [result]) if sample is not None]


def identify(source: Source, tokenizer: HuggingFaceTokenizer, seed: int) -> SourceIdentity:
    reading: dict[str, Any] = {}
    if not source.stored:
        keys = [
            field.name for field in fields(ReadOptions) if field.name not in OPTIONS_WITHOUT_EFFECT_ON_TOKENS
        ]
        reading = {key: getattr(source.config, key) for key in keys}
        reading["ignore_columns"] = sorted(source.config.ignore_columns) or ()  # JSON has no tuples
        reading["special_tokens"] = "ids" if source.config.special_tokens == "ids" else None
        # These count by their effect, under any name.
        template = template_text(source.config.chat_template, tokenizer)
        reading["chat_template"] = template and hashlib.sha256(template.encode()).hexdigest()[:16]
        reading["format"] = ",".join(sorted({getattr(shard, "format", "auto") for shard in source.shards}))
        if source.transform or source.sample_processor:
            if ("behaviour", seed) not in source.memo:
                source.memo["behaviour", seed] = _behaviour(source, seed)
            reading["transform" if source.transform else "sample_processor"] = source.memo["behaviour", seed]
    return SourceIdentity(
        tokenizer.identity,
        {key: value for key, value in reading.items() if value != getattr(ReadOptions, key, None)},
        tuple(relative_names([shard.name for shard in source.shards])),
        tuple(shard.checksum for shard in source.shards),
    )


def code_of(source: Source, tokenizer: HuggingFaceTokenizer) -> list[str]:
    """The code on which the source's tokens depend, besides its identity.

    That is the text of the modules that hold the user's functions, since an edit there may change any record,
    and for conversations our own rules and the template for tools. Plain text keeps its cache when those change.
    """
    texts = []
    if _holds_conversations(source):
        texts += [str(CONVERSATION_RULES), tool_template_text(source.config.chat_template, tokenizer) or ""]
    for function in filter(None, [source.sample_processor, source.transform]):
        with suppress(OSError, TypeError):  # a built-in function, or one that was typed at a prompt
            texts.append(inspect.getsource(inspect.getmodule(function) or function))
    return texts


def may_give_other_tokens(source: Source, rules: int) -> bool:
    """Whether a release with these `CONVERSATION_RULES` may have made other tokens of the source's records."""
    return rules < CONVERSATION_RULES and not source.stored and _holds_conversations(source)


def _holds_conversations(source: Source) -> bool:
    """Judged by the first records of a few files, as the user's code leaves them."""
    if "conversations" not in source.memo:
        columns = Columns(source.config, SourceWarnings(), source.name)
        source.memo["conversations"] = any(map(columns.has_turns, _first_samples(source, _SAMPLE_FILES)))
    return source.memo["conversations"]


def begins_with_weights(source: Source, files: int = _SAMPLE_FILES) -> bool:
    """Whether one of the first records in about that many files has a column of loss weights."""
    columns = Columns(source.config, SourceWarnings(), source.name)
    return any(map(columns.has_weights, _first_samples(source, files)))


def _first_samples(source: Source, files: int) -> Iterator[dict[str, Any]]:
    for file in range(0, len(source.shards), len(source.shards) // files + 1):
        for record, _, _, payload in islice(source.shards[file].records(), _SAMPLE_RECORDS_PER_FILE):
            with suppress(BrokenRecord):
                samples = transformed(source, payload, 0, file, record)
                yield from (sample for sample in samples if isinstance(sample, dict))


def _behaviour(source: Source, seed: int) -> str:
    """A digest of what the user's code makes of the first records. Code that is not repeatable is refused."""
    tried: list[tuple[str, Any, str]] = []
    size = 0
    for file, (record, _, line, payload) in islice(each_record(source.shards), _SAMPLE_RECORDS):
        if not tried:
            first_file = file  # One file only, so that the digest stays when files are added.
        if file != first_file or size > _SAMPLE_CHARACTERS:
            break
        arguments = source, payload, seed, file, record
        result = _result(*arguments)
        tried.append((place(source.shards[file].name, record, line), arguments, result))
        size += len(result)
    for where, arguments, result in reversed(tried):
        if _result(*arguments) != result:
            raise UserError(
                f"The {'transform' if source.transform else 'sample_processor'} of {source.name} is not "
                f"repeatable: it gave two results for {where}. Ranks and resumed runs would then read different "
                "data. Keep no state between records, and draw random numbers only from the rng that a "
                "function of register_transform is given."
            )
    return hashlib.sha256(json.dumps([result for _, _, result in tried]).encode()).hexdigest()[:16]


def _result(source: Source, payload: Any, seed: int, file: int, record: int) -> str:
    try:
        samples = transformed(source, payload, seed, file, record)
    except BrokenRecord:
        return "broken"
    # Arrays count by their values, and other objects, which are never tokenized, by their type.
    return json.dumps(
        [{"text": sample} if isinstance(sample, str) else sample for sample in samples],
        default=lambda value: value.tolist() if hasattr(value, "tolist") else type(value).__name__,
        skipkeys=True,
    )
