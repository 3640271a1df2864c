"""Finds the tokens of a run that its base model may never have learnt.

Those are the tokens that the base model's tokenizer lacks, its added tokens other than white space, and the
special tokens in the chat template or in the first 16 records of the 8 largest sources.
"""

from typing import Any

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import base_model, model_folder
from torchtitan_packing.model.spec import AddedTokens
from torchtitan_packing.training.generation import base_configs, special_ids_in_use, template_ends


def find_added_tokens(data: OpenData, pretrained: str) -> AddedTokens:
    tokenizer = data.tokenizer
    # A sample of the data shows its markup, but may well miss an added word.
    # Gemma and GPT-NeoX also add runs of white space, of which the longest hardly ever occur.
    words = {i for name, i in tokenizer.added_tokens.items() if name.replace("▁", " ").strip()}
    words -= set(tokenizer.markup_tokens.values())
    in_use = frozenset(special_ids_in_use(data) | words)
    folder = model_folder(base_model(pretrained))
    try:
        own = HuggingFaceTokenizer(folder, engine="tokenizers")
    except UserError:  # Without a tokenizer of its own, only the model's weights can tell.
        return AddedTokens(in_use=in_use)
    template = own.chat_template or ""
    return AddedTokens(
        in_use=in_use,
        new=frozenset(i for _, i in tokenizer.vocabulary().items() - own.vocabulary().items()),
        in_template=frozenset(i for name, i in own.markup_tokens.items() if name in template),
        turn_ends=frozenset(template_ends(template, [], own)) & _stop_ids(pretrained),
    )


def _stop_ids(pretrained: str) -> set[int]:
    ids: set[Any] = set()
    for config in base_configs(pretrained).values():
        stated = config.get("eos_token_id")
        ids.update(stated if isinstance(stated, list) else [stated])
    return ids
