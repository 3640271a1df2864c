"""The objects of `datasets` and transformers that a program may give in place of a name or a tokenizer."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.sources.registry import register_dataset
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import Source, open_sources
from torchtitan_packing.errors import UserError

_DIGEST_RECORDS = 1 << 14


def as_tokenizer(given: Any) -> HuggingFaceTokenizer:
    """Takes a transformers tokenizer as it now is, with its added tokens and its chat template."""
    if not hasattr(given, "save_pretrained"):
        return given
    if not hasattr(getattr(given, "tokenizer", given), "backend_tokenizer"):
        raise UserError(
            f"{type(given).__name__} is not backed by the tokenizers library, so it has no tokenizer.json. "
            "Load it with AutoTokenizer, or tokenize the data yourself and give input_ids."
        )
    folder = tempfile.mkdtemp(prefix="tokenizer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    given.save_pretrained(folder)
    return HuggingFaceTokenizer(folder)


def open_given(configs: Sequence[SourceConfig]) -> list[Source]:
    """`open_sources`, for configs whose `dataset` may also be a dataset of the `datasets` library."""
    sources = open_sources([replace(config, dataset=_as_name(config.dataset)) for config in configs])
    # Such a name stands for more of the content than a loader's digest does.
    return [
        source if isinstance(config.dataset, str | os.PathLike) else replace(source, digest=source.name)
        for config, source in zip(configs, sources)
    ]


def _as_name(given: Any) -> str:
    """Registers a `datasets` dataset under a name that its content decides, so that a resume finds it."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if isinstance(given, dict):
        raise UserError(f"The dataset has several splits ({', '.join(given)}); give one of them.")
    if not hasattr(given, "with_format"):
        raise UserError(
            f"The dataset is a {type(given).__name__}; give a name, a path or a dataset of the datasets library."
        )
    data, digest = given.with_format(None), hashlib.sha256()
    if isinstance(data, Sized):
        digest.update(str(len(data)).encode())
        sample = given.select(range(0, len(data), len(data) // _DIGEST_RECORDS + 1))
    else:
        sample = data.take(64)
    for table in sample.with_format("arrow").iter(256):  # as stored: a decoded image has no stable form
        digest.update(repr(table.to_pydict()).encode())
    name = f"dataset-{digest.hexdigest()[:16]}"
    register_dataset(name, loader=partial(_itself, data))
    return name


def _itself(data: Any, path: None) -> Any:
    return data
