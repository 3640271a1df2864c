"""What the training data teaches a model about generating: its chat template, its BOS and its stop tokens."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from torchtitan_packing.data.documents.template import Template, template_text
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.documents.turns import TurnFinder
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.sources.records import BrokenRecord, Tokens, first_records
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import CONFIG, base_model, model_folder, read_json
from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.training.checkpoint.folder import GenerationDefaults

GENERATION_CONFIG = "generation_config.json"
_SOURCES = 8
_RECORDS = 16


def chat_template(mix: Sequence[SourceConfig], tokenizer: HuggingFaceTokenizer) -> str | None:
    """The template that the model learns: the first that a source sets, or else the tokenizer's."""
    given = (template_text(source.chat_template, tokenizer) for source in mix if source.chat_template)
    return next(filter(None, given), tokenizer.chat_template)


def find_generation_defaults(
    data: OpenData, pretrained: str | None, earlier: GenerationDefaults | None = None
) -> GenerationDefaults:
    """Finds whether documents begin with the tokenizer's prefix, and which tokens end an answer.

    It reads every source's template and the first documents of the largest sources. The result includes
    `earlier`, which is what the run's earlier stages found.
    """
    tokenizer = data.tokenizer
    earlier = earlier or GenerationDefaults(False, (), base_configs(pretrained))
    ends = [*earlier.end_ids]
    prefix = list(tokenizer.prefix_ids)
    bos = {earlier.adds_bos}
    for template, documents in _samples(data):
        ends += template_ends(template, documents, tokenizer)
        for document in documents:
            if prefix and document.ids[: len(prefix)].tolist() == prefix:
                bos.add(None if document.has_labels and template else True)
            if not template:
                ends += _last_targets(document, tokenizer)
    adds_bos = next(choice for choice in (True, None, False) if choice in bos)
    return GenerationDefaults(adds_bos, tuple(dict.fromkeys(ends)), earlier.base_model)


def special_ids_in_use(data: OpenData) -> set[int]:
    """The special tokens of the first documents, and all that the chat templates in use can write."""
    markup = data.tokenizer.markup_tokens
    used = set()
    for template, documents in _samples(data):
        used |= {i for document in documents for i in document.ids.tolist()}
        if template and template_ends(template, documents, data.tokenizer):
            used |= {i for name, i in markup.items() if name in template}
    return used & set(markup.values())


def _samples(data: OpenData) -> Iterator[tuple[str | None, list[Tokens]]]:
    """Each source's chat template, and the first documents of the largest sources."""
    for number, source in enumerate(sorted(data.sources, key=lambda source: -source.config.weight)):
        documents = list(_first_documents(source, data)) if number < _SOURCES else []
        yield template_text(source.config.chat_template, data.tokenizer), documents


def template_ends(
    template: str | None, documents: list[Tokens], tokenizer: HuggingFaceTokenizer
) -> list[int]:
    """The tokens in which `template` ends an answer, unless the documents show that it is not in use."""
    ends = []
    if template:
        with suppress(UserError):  # a template that is not valid has rendered nothing
            names = TurnFinder(Template(template, tokenizer), tokenizer).end_tokens()
            ends = [tokenizer.markup_tokens[name] for name in names]
    is_in_use = not documents or any(np.isin(ends, document.ids).any() for document in documents)
    return ends if is_in_use else []


def base_configs(pretrained: str | None) -> dict[str, dict[str, Any]]:
    if not pretrained:
        return {}
    folder = model_folder(base_model(pretrained))
    return {
        name: read_json(folder / name) for name in (CONFIG, GENERATION_CONFIG) if (folder / name).is_file()
    }


def _first_documents(source: Source, data: OpenData) -> Iterator[Tokens]:
    for result in data.encoder(source).encode(first_records(source.shards, _RECORDS)):
        if not isinstance(result, BrokenRecord):
            yield from result


def _last_targets(document: Tokens, tokenizer: HuggingFaceTokenizer) -> list[int]:
    """The special tokens that end the document's runs of targets, for chats that were tokenized elsewhere."""
    is_target = document.labels != IGNORE_INDEX
    last = document.labels[is_target & ~np.append(is_target[1:], False)]
    return [i for i in last.tolist() if i in tokenizer.special_ids]
