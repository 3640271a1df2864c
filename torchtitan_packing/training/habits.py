"""What a run teaches a model about how texts begin and end, which an export has to carry over."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from torchtitan_packing.data.documents.template import Template, template_text
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.documents.turns import TurnFinder
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.sources.records import BrokenRecord, Mark, Part, Tokens
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import model_folder, read_json
from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.training.checkpoint.folder import Habits

_SOURCES, _RECORDS = 8, 16
_FIRST_FILES = ["config.json", "generation_config.json"]


def find_habits(recipe: Recipe, pretrained: str | None, earlier: Habits | None = None) -> Habits:
    """From the first documents of the largest sources and from every template, on top of an earlier stage's."""
    tokenizer, earlier = recipe.tokenizer, earlier or Habits(False, (), _first_files(pretrained))
    templates = [template_text(source.config.chat_template, tokenizer) for source in recipe.sources]
    ends = [*earlier.end_ids]
    for text in dict.fromkeys(filter(None, templates)):
        with suppress(UserError):  # a template that is not valid has rendered nothing
            names = TurnFinder(Template(text, tokenizer), tokenizer).end_tokens()
            ends += [tokenizer.markup_tokens[name] for name in names]
    bos = {earlier.adds_bos}
    for source, template in sorted(zip(recipe.sources, templates), key=lambda s: -s[0].config.weight)[
        :_SOURCES
    ]:
        for document in _first_documents(source, recipe):
            if document.ids[0] == tokenizer.bos_id:
                bos.add(None if document.has_labels and template else True)
            if not template:
                ends += _last_targets(document, tokenizer)
    adds_bos = next(choice for choice in (True, None, False) if choice in bos)
    return Habits(adds_bos, tuple(dict.fromkeys(ends)), earlier.first_model)


def _first_files(pretrained: str | None) -> dict[str, dict[str, Any]]:
    if pretrained is None:
        return {}
    folder = model_folder(pretrained, _FIRST_FILES)
    return {name: read_json(folder / name) for name in _FIRST_FILES if (folder / name).is_file()}


def _first_documents(source: Source, recipe: Recipe) -> Iterator[Tokens]:
    records = (
        (file, record) for file, shard in enumerate(source.shards) for record in shard.records(Mark(), Part())
    )
    for result in recipe.encoder(source).encode(list(islice(records, _RECORDS))):
        yield from () if isinstance(result, BrokenRecord) else result


def _last_targets(document: Tokens, tokenizer: HuggingFaceTokenizer) -> list[int]:
    """The special tokens in which its runs of targets end: all that is known of chats tokenized elsewhere."""
    is_target = document.labels != IGNORE_INDEX
    last = document.labels[is_target & ~np.append(is_target[1:], False)]
    return [i for i in last.tolist() if i in tokenizer.special_ids]
