"""Decides how a tokenizer is handed to transformers, and compares its ids with those that transformers gives."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from torchtitan_packing.data.documents.auto_tokenizer import GENERIC_CLASS, has_transformers, is_plain
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.documents.tokenizer_folder import TEKKEN, TOKENIZER_CONFIG, read_settings
from torchtitan_packing.errors import UserError

# These would rebuild what tokenizer.json says in their own way.
_REBUILDING_KEYS = ("added_tokens_decoder", "add_bos_token", "add_eos_token", "auto_map", "fix_mistral_regex")


def tokenizes_alike(base: Path, tokenizer: HuggingFaceTokenizer, adds_prefix: bool | None = True) -> bool:
    """Whether the base model's tokenizer files give the ids that training used, for chat markup too.

    `adds_prefix` says whether the documents began with the tokenizer's prefix.
    """
    if (base / TEKKEN).is_file():  # Its ids depend on whether mistral-common is installed.
        return False
    try:
        own = HuggingFaceTokenizer(base, engine="tokenizers")
    except UserError:
        return False
    if not (has_transformers() or is_plain(own.file)):
        return False
    is_prefix_in_use = adds_prefix or not tokenizer.prefix_ids
    own = own.with_prefix(own.own_prefix_ids if is_prefix_in_use else tokenizer.prefix_ids)
    stored = Tokenizer.from_str(own.pipeline)
    texts = [f"a{name}b" for name in tokenizer.markup_tokens if stored.token_to_id(name) is not None]
    theirs = stored.encode_batch(texts, add_special_tokens=False)
    ours = tokenizer.repaired().encode_batch(texts, add_special_tokens=False)
    return own.identity == tokenizer.identity and all(a.ids == b.ids for a, b in zip(theirs, ours))


def save_generic(
    folder: Path, tokenizer: HuggingFaceTokenizer, adds_prefix: bool | None, **more: Any
) -> None:
    """Writes the tokenizer as training used it: tokenizer.json decides the ids, and nothing is cut or padded.

    If `adds_prefix` is None, the tokenizer's own files decide. `more` goes into tokenizer_config.json.
    """
    settings = read_settings(tokenizer.folder / "special_tokens_map.json")
    settings |= read_settings(tokenizer.folder / TOKENIZER_CONFIG)
    if adds_prefix is None:
        adds_prefix = bool(settings.get("add_bos_token") or tokenizer.own_prefix_ids)
    repaired = tokenizer.repaired()
    if adds_prefix and tokenizer.prefix_ids:
        ids = list(tokenizer.prefix_ids)
        prefix = {"id": "bos", "ids": ids, "tokens": list(map(repaired.id_to_token, ids))}
        repaired.post_processor = TemplateProcessing("bos $A", "bos $A bos:1 $B:1", [prefix])
    repaired.save(str(folder / "tokenizer.json"))
    settings = {key: value for key, value in settings.items() if key not in _REBUILDING_KEYS}
    settings |= tokenizer.named_tokens | {"bos_token": tokenizer.bos_token, "tokenizer_class": GENERIC_CLASS}
    text = json.dumps(settings | more, indent=2, ensure_ascii=False)
    (folder / TOKENIZER_CONFIG).write_text(text + "\n", encoding="utf-8")


def first_difference(
    theirs: Any, tokenizer: HuggingFaceTokenizer, texts: Sequence[str], template: str | None
) -> str | None:
    """Compares with a tokenizer of transformers on each text, and on chats that `template` makes of them."""
    texts = [text for text in texts if not tokenizer.find_special(text)]  # These stay text on purpose.
    chats = []
    for question, answer in zip(texts, texts[1:] if template else ()):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        with suppress(Exception):  # A template may want other messages, and can raise anything.
            chats.append(theirs.apply_chat_template(messages, chat_template=template, tokenize=False))
    encoded = [*tokenizer.encode_batch(texts), *(ids for ids, _ in tokenizer.encode_markup(chats))]
    for text, ids in zip([*texts, *chats], encoded):
        wanted = theirs(text, add_special_tokens=False, verbose=False)["input_ids"]
        if ids.tolist() != wanted:
            at = len(os.path.commonprefix([ids.tolist(), wanted]))
            return (
                f"{type(theirs).__name__} gives other ids than training for the text that starts {text[:60]!r}: "
                f"from token {at} on, {wanted[at : at + 4]} and not {ids[at : at + 4].tolist()}"
            )
    return None
