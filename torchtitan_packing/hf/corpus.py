"""From the scripts' data flags to datasets of rows."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import datasets

from torchtitan_packing.data.sources.columns import column_value
from torchtitan_packing.data.sources.source import read_records
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf.arguments import Arguments
from torchtitan_packing.hf.dataset import pack_dataset

logger = logging.getLogger(__name__)

_SURROGATE = re.compile("[\ud800-\udfff]")


def load_rows(
    arguments: Arguments, splits: list[str], tokenizer: Any, row_length: int, causal: bool
) -> dict[str, Any]:
    """The rows of each of `splits`, which are "train" and "validation". Without packing, a piece is a row."""
    if causal and tokenizer.eos_token_id is None:
        raise UserError("The tokenizer names no EOS token. Set eos_token in its tokenizer_config.json.")
    texts, rows = _texts(arguments, splits), {}
    for split in splits:
        limit = arguments.max_train_samples if split == "train" else arguments.max_eval_samples
        chosen = texts[split].take(limit) if limit and limit < len(texts[split]) else texts[split]
        documents = chosen.map(
            partial(_tokenized, tokenizer, causal),
            batched=True,
            input_columns=arguments.text_column_name,
            remove_columns=chosen.column_names,
            features=datasets.Features(input_ids=datasets.List(datasets.Value("int32"))),
            num_proc=arguments.preprocessing_num_workers,
            load_from_cache_file=not arguments.overwrite_cache,
            desc="Tokenizing",
        )
        if not len(documents):
            raise UserError(f"The {split} data has no text.")
        strategy: Any = arguments.packing_strategy if arguments.packing else "none"
        overflow: Any = arguments.packing_overflow if arguments.packing else "split"
        framed = not causal and tokenizer.num_special_tokens_to_add() == 2
        rows[split] = pack_dataset(documents, row_length, strategy, overflow, repeat_ends=framed)
        if not len(rows[split]):
            raise UserError(
                f"packing_overflow drops every {split} document: all are longer than {row_length}."
            )
        message = "%s: %d documents in %d rows of up to %d tokens; %d empty texts skipped."
        logger.info(
            message, split, len(documents), len(rows[split]), row_length, len(chosen) - len(documents)
        )
    return rows


def _tokenized(tokenizer: Any, causal: bool, texts: list[str | None]) -> dict[str, Any]:
    kept = [text for text in texts if text and not text.isspace()]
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
    found = {
        split: _local(arguments, sources[split]) if isinstance(sources[split], list) else sources[split]
        for split in (["train"] if holds_out else splits)
    }
    if not holds_out:
        return found
    whole = found["train"]
    count = max(1, round(len(whole) * arguments.validation_split_percentage / 100))
    if count >= len(whole):
        raise UserError(f"The data has {len(whole)} records, too few to hold any out. Set validation_file.")
    return {"validation": whole.take(count), "train": whole.skip(count)}


def _sources(arguments: Arguments) -> dict[str, Any]:
    """For each split that exists, a list of local paths or a dataset from the hub."""
    name, config = arguments.dataset_name, arguments.dataset_config_name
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
    for split in found.values():
        if "string" not in getattr(split.features.get(arguments.text_column_name), "dtype", ""):
            raise _no_text(arguments, name, split.column_names)
    return dict(found)


def _local(arguments: Arguments, paths: list[str]) -> Any:
    """Read by our own reader, as the loaders of `datasets` turn texts such as "007" into numbers."""
    # The cache is keyed on the texts, so an edited file is never taken for the old one.
    column = arguments.text_column_name
    digest, count = hashlib.sha256(column.encode()), 0
    for record in _records(arguments, paths):
        digest.update(f"{len(record[column])}:{record[column]}".encode())
        count += 1
    if not count:
        raise UserError(f"{', '.join(paths)} has no records.")
    return datasets.Dataset.from_generator(
        partial(_records, arguments, paths),
        features=datasets.Features({column: datasets.Value("large_string")}),
        cache_dir=arguments.cache_dir,
        fingerprint=digest.hexdigest()[:32],
    )


def _records(arguments: Arguments, paths: list[str]) -> Iterator[dict[str, Any]]:
    column = arguments.text_column_name
    for path in paths:
        records = read_records(path, text_column=column, text_unit=arguments.text_unit)
        for number, record in enumerate(records, 1):
            text = column_value(record, column, False)
            if not isinstance(text, str | None):
                raise _no_text(arguments, f"Record {number} of {path}", list(record))
            if text and _SURROGATE.search(text):
                raise UserError(f"Record {number} of {path} holds half a surrogate pair. Fix or remove it.")
            yield {column: text or ""}


def _no_text(arguments: Arguments, where: str, columns: list[str]) -> UserError:
    return UserError(
        f"{where} has no text in the column {arguments.text_column_name!r}; its columns are {columns}. "
        "Set text_column_name."
    )
