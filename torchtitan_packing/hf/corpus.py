"""Reads, tokenizes and packs the data that the flags of `run_clm.py` and `run_mlm.py` name."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import datasets

from torchtitan_packing.data import unweighted
from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.documents.values import as_text
from torchtitan_packing.data.objects import as_tokenizer
from torchtitan_packing.data.open import read_records
from torchtitan_packing.data.sources.columns import Columns, as_weight, column_value
from torchtitan_packing.data.sources.records import BrokenRecord, SourceWarnings, unplaced
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf.arguments import Arguments, CausalArguments
from torchtitan_packing.hf.dataset import pack_dataset
from torchtitan_packing.segments import IGNORE_INDEX

logger = logging.getLogger(__name__)

# A chat is stored as JSON until it is tokenized, beside the words that name it in an error.
_CHAT_COLUMNS = ["record", "place"]


def load_rows(
    arguments: Arguments, splits: list[str], tokenizer: Any, row_length: int, causal: bool
) -> dict[str, Any]:
    """Returns the rows of each of `splits` ("train", "validation"). Without packing, each piece is a row."""
    if causal and tokenizer.eos_token_id is None:
        raise UserError("The tokenizer names no EOS token. Set eos_token in its tokenizer_config.json.")
    texts = _texts(arguments, splits)
    rows = {}
    encode = partial(_encode, tokenizer, _config(arguments))
    for split in splits:
        limit = arguments.max_train_samples if split == "train" else arguments.max_eval_samples
        chosen = texts[split].take(limit) if limit and limit < len(texts[split]) else texts[split]
        chats = chosen.column_names == _CHAT_COLUMNS
        columns = ["input_ids", "labels"] if chats else ["input_ids"]
        documents = chosen.map(
            partial(_encode_records, encode) if chats else partial(_encode_texts, encode, tokenizer, causal),
            batched=True,
            input_columns=_CHAT_COLUMNS if chats else arguments.text_column_name,
            remove_columns=chosen.column_names,
            features=datasets.Features(dict.fromkeys(columns, datasets.List(datasets.Value("int32")))),
            num_proc=arguments.preprocessing_num_workers,
            load_from_cache_file=not arguments.overwrite_cache,
            desc="Tokenizing",
        )
        if not len(documents):
            raise UserError(f"The {split} data has no text.")
        strategy: Any = arguments.packing_strategy if arguments.packing else "none"
        overflow: Any = arguments.packing_overflow if arguments.packing else "split"
        framed = not causal and tokenizer.num_special_tokens_to_add() == 2
        rows[split] = pack_dataset(
            documents,
            row_length,
            strategy,
            overflow,
            repeat_ends=framed,
            overlap=causal and arguments.keeps_documents_apart,
        )
        if not len(rows[split]):
            raise UserError(
                f"packing_overflow drops every {split} document: all are longer than {row_length}."
            )
        message = "%s: %d documents in %d rows of up to %d tokens; %d empty records skipped."
        empty = max(len(chosen) - len(documents), 0)  # a chat can give several documents
        logger.info(message, split, len(documents), len(rows[split]), row_length, empty)
        is_cut = chats and sum(map(len, rows[split]["seq_lengths"])) > len(documents)
        if is_cut and any(IGNORE_INDEX in labels for labels in documents["labels"]):
            raise UserError(
                f"Rows of {row_length} tokens cut {split} conversations, so answers would lose their context. "
                f"The longest has {max(map(len, documents['input_ids']))} tokens. Raise max_seq_length, or set "
                "packing with packing_overflow truncate or drop. Do not use packing_strategy wrapped."
            )
    return rows


def _config(arguments: Arguments) -> SourceConfig:
    """The reading options among the flags, which only `run_clm.py` has."""
    ignored = getattr(arguments, "ignore_columns", "").split(",")
    return SourceConfig(
        dataset="The data",
        special_tokens=getattr(arguments, "special_tokens", None),
        ignore_columns=tuple(name.strip() for name in ignored if name.strip()),
    )


@lru_cache(1)
def _encoder(tokenizer: Any, config: SourceConfig) -> Encoder:
    return Encoder(Source(config, []), as_tokenizer(tokenizer), None)


def _encode(tokenizer: Any, config: SourceConfig, payloads: list[str] | list[bytes]) -> list[Any]:
    """Returns the documents that the stream makes of each text or JSON record, or a `BrokenRecord`."""
    return _encoder(tokenizer, config).encode(unplaced(payloads))


def _encode_records(encode: Any, records: list[str], places: list[str]) -> dict[str, Any]:
    documents = []
    for place, result in zip(places, encode([record.encode() for record in records])):
        if isinstance(result, BrokenRecord):
            raise UserError(f"{place}: {result}.")
        if any(document.weights is not None for document in result):
            raise _weights_refused(place)
        documents += result
    return {"input_ids": [d.ids for d in documents], "labels": [d.labels for d in documents]}


def _encode_texts(encode: Any, tokenizer: Any, causal: bool, texts: list[str | None]) -> dict[str, Any]:
    kept = [text for text in texts if text and not text.isspace()]
    if causal and hasattr(tokenizer, "backend_tokenizer"):
        return {"input_ids": [d.ids for documents in encode(kept) for d in documents]}
    # Only transformers can add a masked model's CLS and SEP, or run a tokenizer that is written in Python.
    options = {"add_special_tokens": not causal, "split_special_tokens": True, "verbose": False}
    ids = tokenizer(kept, **options)["input_ids"] if kept else []
    if causal:
        bos = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        ids = [[*bos, *document, tokenizer.eos_token_id] for document in ids]
    return {"input_ids": ids}


def _texts(arguments: Arguments, splits: list[str]) -> dict[str, Any]:
    sources = _sources(arguments)
    holds_out = "validation" in splits and "validation" not in sources
    for split in splits:
        if split not in sources and not (split == "validation" and "train" in sources):
            raise UserError(f"There is no {split} data. Set {split}_file, or a dataset_name with that split.")
    found = {split: _dataset(arguments, sources[split]) for split in (["train"] if holds_out else splits)}
    if not holds_out:
        return found
    whole = found["train"]
    count = max(1, round(len(whole) * arguments.validation_split_percentage / 100))
    if count >= len(whole):
        raise UserError(f"The data has {len(whole)} records, too few to hold any out. Set validation_file.")
    return {"validation": whole.take(count), "train": whole.skip(count)}


def _sources(arguments: Arguments) -> dict[str, Any]:
    """For each split that exists, a list of local paths or a dataset from the hub."""
    name = arguments.dataset_name
    config = arguments.dataset_config_name
    if not name:
        files = {"train": arguments.train_file, "validation": arguments.validation_file}
        return {split: [path] for split, path in files.items() if path}
    if os.path.isfile(name):
        return {"train": [name]}
    try:
        if os.path.isdir(name):
            builder = datasets.load_dataset_builder(name, config, cache_dir=arguments.cache_dir)
            return {str(split): list(paths) for split, paths in builder.config.data_files.items()}
        found = datasets.load_dataset(name, config, cache_dir=arguments.cache_dir)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the dataset_name {name}: {error}") from error
    return dict(found)


def _dataset(arguments: Arguments, source: Any) -> Any:
    """Returns a dataset of texts or of chats. `source` is a list of local paths or a dataset from the hub.

    Files go through our own reader, as the loaders of `datasets` turn texts such as "007" into numbers.
    """
    column = arguments.text_column_name
    local = isinstance(source, list)
    name = ", ".join(source) if local else str(arguments.dataset_name)
    if isinstance(arguments, CausalArguments) and column == "text" and _holds_chats(arguments, source):
        generate = partial(_chats, arguments, source)
        columns = _CHAT_COLUMNS
    elif local or _weight_columns(arguments, source.column_names):
        generate = partial(_plain_texts, arguments, source)
        columns = [column]
    elif "string" in getattr(source.features.get(column), "dtype", ""):
        return source
    else:
        raise _no_text(arguments, name, source.column_names)
    # The cache is keyed on the content, so an edited file is never taken for the old one.
    digest = hashlib.sha256(",".join(columns).encode())
    count = 0
    for record in generate():
        digest.update("".join(f"{len(value)}:{value}" for value in record.values()).encode())
        count += 1
    if not count:
        raise UserError(f"{name} has no records.")
    return datasets.Dataset.from_generator(
        generate,
        features=datasets.Features(dict.fromkeys(columns, datasets.Value("large_string"))),
        cache_dir=arguments.cache_dir,
        fingerprint=digest.hexdigest()[:32],
    )


def _records(arguments: Arguments, source: Any, **options: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the words that name each record in an error, and the record."""
    parts = (
        [(path, read_records(path, text_unit=arguments.text_unit, **options)) for path in source]
        if isinstance(source, list)
        else [(arguments.dataset_name, source)]
    )
    for name, records in parts:
        for number, record in enumerate(records, 1):
            yield f"Record {number} of {name}", record


def _holds_chats(arguments: Arguments, source: Any) -> bool:
    """Whether the first record has another shape than plain text."""
    _, first = next(_records(arguments, source), ("", {}))
    layouts = Columns(_config(arguments), SourceWarnings(), "").layouts(tuple(first))
    return bool(layouts) and layouts[0].kind != "text"


def _chats(arguments: Arguments, source: Any) -> Iterator[dict[str, str]]:
    for place, record in _records(arguments, source):
        yield {"record": json.dumps(record, default=str), "place": place}


def _plain_texts(arguments: Arguments, source: Any) -> Iterator[dict[str, str]]:
    column = arguments.text_column_name
    for place, record in _records(arguments, source, text_column=column):
        text = column_value(record, column, False)
        if not isinstance(text, str | None):
            raise _no_text(arguments, place, list(record))
        weights = [record[name] for name in _weight_columns(arguments, record)]
        if 0 in map(as_weight, weights):
            text = None
        elif not all(map(unweighted.is_neutral, weights)):
            raise _weights_refused(place)
        try:
            yield {column: as_text(text or "", "text")}
        except BrokenRecord as error:
            raise UserError(f"{place}: {error}.") from None


def _weight_columns(arguments: Arguments, names: Iterable[str]) -> list[str]:
    """Only `run_clm.py` knows of weights."""
    found = unweighted.weight_columns(names) if isinstance(arguments, CausalArguments) else []
    if not found:
        return []
    ignored = {name.casefold() for name in _config(arguments).ignore_columns}
    return [name for name in found if name.casefold() not in ignored]


def _weights_refused(place: str) -> UserError:
    return unweighted.weights_refused(
        f"{place} has a weight other than 0 or 1", "remove it, or name its column in --ignore_columns"
    )


def _no_text(arguments: Arguments, where: str, columns: list[str]) -> UserError:
    return UserError(
        f"{where} has no text in the column {arguments.text_column_name!r}; its columns are {columns}. "
        "Set text_column_name."
    )
