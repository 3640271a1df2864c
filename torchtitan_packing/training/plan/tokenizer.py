"""Opens the tokenizer so that a run's ids are those that `AutoTokenizer` will give for its export."""

import logging
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from torchtitan_packing.data.documents.auto_tokenizer import (
    PLAIN_MODEL_TYPES,
    auto_tokenizer,
    has_transformers,
    imposed_pipeline,
    is_plain,
)
from torchtitan_packing.data.documents.engine import HARD_STRINGS
from torchtitan_packing.data.documents.template import template_text
from torchtitan_packing.data.documents.tokenizer import PIPELINE_FILE, HuggingFaceTokenizer
from torchtitan_packing.data.documents.tokenizer_export import first_difference, save_generic, tokenizes_alike
from torchtitan_packing.data.documents.tokenizer_folder import read_settings
from torchtitan_packing.data.sources.records import BrokenRecord, first_records, parse
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.model import hf_files
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.model.transformers.spec import TransformersSpec
from torchtitan_packing.training.checkpoint.folder import TOKENIZER_FOLDER
from torchtitan_packing.training.plan.values import Start

logger = logging.getLogger(__name__)

_SOURCES = 8
_RECORDS = 16
_TEXTS_OF_A_SOURCE = 64
_TEXT_CHARS = 2000


def open_tokenizer(path: str, start: Start, is_of_base: bool, **options: Any) -> HuggingFaceTokenizer:
    """Weights keep the ids that they were trained on, whatever transformers makes of the files today."""
    if start.checkpoint and (kept := _as_in_checkpoint(path, start, **options)):
        return kept
    tokenizer = HuggingFaceTokenizer(path, **options)
    if is_of_base and not options["bos_token"]:
        # The export keeps the base model's files, so it will add no BOS that they do not add.
        return tokenizer.with_prefix(tokenizer.own_prefix_ids)
    return tokenizer


def _as_in_checkpoint(path: str, start: Start, **options: Any) -> HuggingFaceTokenizer | None:
    """The tokenizer at `path` as the checkpoint's run read it, or None if that run had another."""
    assert start.checkpoint
    tokenizer = HuggingFaceTokenizer(path, verbatim=True, **options)
    if start.state.tokenizer_fingerprint is None:  # torchtitan reads only tokenizer.json.
        return tokenizer
    copy = start.checkpoint / TOKENIZER_FOLDER
    if (copy / PIPELINE_FILE).is_file():
        is_same = path == str(copy)
        if (
            is_same
            or tokenizer.identity == HuggingFaceTokenizer(str(copy), verbatim=True, **options).identity
        ):
            tokenizer = tokenizer.with_pipeline((copy / PIPELINE_FILE).read_text(encoding="utf-8"))
    return tokenizer.with_digest(start.state.tokenizer_fingerprint)


def beside_model(tokenizer: HuggingFaceTokenizer, spec: ModelSpec) -> HuggingFaceTokenizer:
    """Some model types, such as qwen2, impose their class on any tokenizer that is exported with them."""
    model_type = _model_type(spec)
    own_type = read_settings(tokenizer.folder / hf_files.CONFIG).get("model_type")
    if not model_type or model_type in (*PLAIN_MODEL_TYPES, own_type):
        return tokenizer
    imposed = tokenizer.with_pipeline(imposed_pipeline(tokenizer.pipeline, tokenizer.folder, model_type))
    imposed = imposed.with_prefix(tokenizer.prefix_ids)
    if imposed.identity == tokenizer.identity:
        return tokenizer
    logger.warning(
        "transformers splits text in its own way for any model of the type %s, whatever %s says. Training "
        "does the same, so that the export gets the ids that it was trained on.",
        model_type,
        tokenizer.file,
    )
    return imposed


def check_exported_ids(tokenizer: HuggingFaceTokenizer, spec: ModelSpec, sources: Collection[Source]) -> None:
    """Refuses a run if its export's `AutoTokenizer` would give other ids for the first records.

    A token store has no text, so texts on which tokenizers are known to disagree stand in for its records.
    """
    model_type = _model_type(spec)
    if not has_transformers() or (model_type in PLAIN_MODEL_TYPES and is_plain(tokenizer.file)):
        return
    base = hf_files.model_folder(spec.pretrained) if spec.pretrained else None
    if base and tokenizes_alike(base, tokenizer):
        theirs = auto_tokenizer(base)
    else:
        with tempfile.TemporaryDirectory(prefix="tokenizer-") as scratch:
            save_generic(Path(scratch), tokenizer, adds_prefix=True)
            theirs = auto_tokenizer(Path(scratch), model_type, name=tokenizer.folder)
    store = next((source for source in sources if source.tokenizer_digest), None)
    if store and (difference := first_difference(theirs, tokenizer, HARD_STRINGS, None)):
        raise UserError(
            f"An export of this run would not read text as the token store {store.name} was tokenized: for "
            f"this model, transformers' {difference}. Train on the store's text, or make the store again by "
            "running `torchtitan-packing tokenize` on that text with this run's [model] settings."
        )
    for source in islice((source for source in sources if not source.stored), _SOURCES):
        texts = list(islice(_first_texts(source), _TEXTS_OF_A_SOURCE))
        template = template_text(source.config.chat_template, tokenizer)
        if difference := first_difference(theirs, tokenizer, texts, template):
            raise UserError(
                f"An export of this run would not read {source.name} as it is trained: transformers' "
                f"{difference}. Correct tokenizer_class in {tokenizer.folder / 'tokenizer_config.json'}, or "
                "tokenize the data yourself and give input_ids."
            )


def _model_type(spec: ModelSpec) -> str | None:
    """None for a Decoder, whose types are all plain."""
    return spec.config.model_type if isinstance(spec, TransformersSpec) else None


def _first_texts(source: Source) -> Iterator[str]:
    for _, (_, _, _, payload) in first_records(source.shards, _RECORDS):
        with suppress(BrokenRecord):
            yield from _strings(payload if isinstance(payload, str) else parse(payload))


def _strings(value: Any) -> Iterator[str]:
    """Every text in a record, so that the check need not know its layout."""
    if isinstance(value, str) and value:
        yield value[:_TEXT_CHARS].encode(errors="ignore").decode()
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
