"""Takes objects of `datasets` and transformers, which a program may give in place of a name or a tokenizer."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.sources.registry import DATASETS, Registered
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.errors import UserError

_SAMPLED_RECORDS = 1 << 14
_FIRST_RECORDS = 64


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
    return HuggingFaceTokenizer(folder, verbatim=True)  # It has saved the pipeline that it uses.


def complete_mix(mix: Sequence[SourceConfig], cache_dir: str | None) -> tuple[SourceConfig, ...]:
    """A program's mix as a config would give it. `cache_dir` is for the sources that name none."""
    return _with_names([replace(source, cache_dir=source.cache_dir or cache_dir) for source in mix])


def _with_names(mix: Sequence[SourceConfig]) -> tuple[SourceConfig, ...]:
    """Replaces each path object by its text, and each dataset object by a name that is registered for it.

    The name follows from the content, so that a resumed program finds its source again. Only a sample of the
    content is read, so different objects that look alike are numbered.
    """
    objects_by_digest: dict[str, list[int]] = defaultdict(list)
    named = []
    for config in mix:
        given: Any = config.dataset
        if isinstance(given, str | os.PathLike):
            named.append(replace(config, dataset=os.fspath(given)))
            continue
        digest = _content_digest(given)
        alike = objects_by_digest[digest]
        if id(given) not in alike:
            alike.append(id(given))
        number = alike.index(id(given)) + 1
        name = f"dataset-{digest}" if number == 1 else f"dataset-{digest}-{number}"
        loader = partial(_itself, given.with_format(None))
        DATASETS[name] = Registered(None, loader, None, {}, checksum=int(digest, 16))
        named.append(replace(config, dataset=name))
    return tuple(named)


def _content_digest(given: Any) -> str:
    if isinstance(given, dict):
        raise UserError(f"The dataset has several splits ({', '.join(given)}); give one of them.")
    if not hasattr(given, "with_format"):
        raise UserError(
            f"The dataset is a {type(given).__name__}; give a name, a path or a dataset of the datasets library."
        )
    data = given.with_format(None)
    digest = hashlib.sha256()
    if isinstance(data, Sized):
        digest.update(str(len(data)).encode())
        sample = given.select(range(0, len(data), len(data) // _SAMPLED_RECORDS + 1))
    else:
        sample = data.take(_FIRST_RECORDS)
    for table in sample.with_format("arrow").iter(256):  # as stored: a decoded image has no stable form
        digest.update(repr(table.to_pydict()).encode())
    return digest.hexdigest()[:16]


def _itself(data: Any, path: None) -> Any:
    return data
