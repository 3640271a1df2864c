"""Asks transformers what a tokenizer's folder means, where its tokenizer.json may not say it all.

A pipeline is the text of a tokenizer.json. `AutoTokenizer` often does not use the stored one: a class such as
`LlamaTokenizer` builds its own around the vocabulary, and some model types impose their class.
"""

import json
import logging
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from torchtitan_packing.data.documents.tokenizer_folder import (
    TEKKEN,
    TOKENIZER_CONFIG,
    read_settings,
    side_files,
    token_text,
)
from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)

GENERIC_CLASS = "PreTrainedTokenizerFast"
"""The class that takes tokenizer.json as it is."""
PLAIN_MODEL_TYPES = (None, "llama", "mistral", "ministral")
"""The model types that are known, without importing transformers, to impose no class."""
_CLASS_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_SENTENCE = "The barge left at dawn."


def has_transformers() -> bool:
    return find_spec("transformers") is not None


def is_plain(file: Path) -> bool:
    """Whether the folder adds nothing to this tokenizer.json, so that transformers need not be asked."""
    if file.name != "tokenizer.json":
        return True
    settings = read_settings(file.with_name(TOKENIZER_CONFIG))
    config = read_settings(file.with_name("config.json"))
    named_class = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if named_class in (GENERIC_CLASS, "TokenizersBackend"):
        has_own_class = config.get("model_type") not in PLAIN_MODEL_TYPES
    else:
        has_own_class = bool(named_class or config.get("model_type"))
    has_options = any(map(settings.get, ("auto_map", "add_prefix_space", "fix_mistral_regex")))
    if has_own_class or has_options or file.with_name(TEKKEN).is_file():
        return False
    # Tokens that only `added_tokens_decoder` lists are added without transformers.
    listed = {token["content"] for token in settings.get("added_tokens_decoder", {}).values()}
    named = _named_tokens(file.parent) - listed
    return not named or named <= _stored_added_tokens(file)


def auto_tokenizer(folder: Path, model_type: str | None = None, name: Path | None = None) -> Any:
    """`AutoTokenizer` of the folder, or of its files beside a model of `model_type`. It runs no remote code.

    transformers sees only the part of config.json that chooses the class, since the rest is judged elsewhere.
    """
    config = read_settings(folder / "config.json")
    config = {"model_type": model_type} if model_type else {k: config[k] for k in _CLASS_KEYS if k in config}
    with tempfile.TemporaryDirectory(prefix="tokenizer-") as scratch:
        for file in folder.absolute().iterdir():
            if file.name != "config.json":
                Path(scratch, file.name).symlink_to(file)
        if config:
            Path(scratch, "config.json").write_text(json.dumps(config))
        try:
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(scratch, trust_remote_code=False, mistral_format=False)
        except Exception as error:  # the library raises nothing narrower
            raise _unreadable(name or folder, str(error).replace(scratch, str(name or folder))) from None


def _unreadable(folder: Path, reason: str) -> UserError:
    if "auto_map" in read_settings(folder / TOKENIZER_CONFIG):
        return UserError(
            f"{folder / TOKENIZER_CONFIG} has an auto_map, so its ids come from code of its own, which is not "
            "run. If a tokenizer.json beside it gives the same ids, remove auto_map and set tokenizer_class "
            f"to {GENERIC_CLASS}."
        )
    return UserError(f"transformers (the `hf` extra) cannot read the tokenizer in {folder}: {reason.strip()}")


@cache
def converted(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """Has transformers convert a tokenizer of an older format. The copy lasts as long as the process."""
    theirs = auto_tokenizer(folder)
    if not hasattr(theirs, "backend_tokenizer"):
        raise UserError(
            f"{folder} has no tokenizer.json, and its {type(theirs).__name__} is written in Python, so "
            "transformers cannot make one. Tokenize the data yourself, and give input_ids."
        )
    if (folder / TEKKEN).is_file():  # The conversion leaves out what mistral-common does around a text.
        theirs.bos_token = "<s>"
        theirs.eos_token = "</s>"
        theirs.add_bos_token = True
    copy = tempfile.TemporaryDirectory(prefix="tokenizer-")
    _write(Path(copy.name), side_files(folder))
    theirs.save_pretrained(copy.name)
    return copy


def rebuilt_pipeline(file: Path) -> str | None:
    """The pipeline that `AutoTokenizer` makes of a tokenizer.json and its folder, or None for the stored one."""
    if is_plain(file):
        return None
    folder = file.parent
    if not has_transformers():
        _refuse_unknown_tokens(file)
        logger.warning(
            "transformers is not installed, so %s alone decides the ids. Its class may give others.", file
        )
        return None
    pipeline = _pipeline_of(auto_tokenizer(folder), file.read_text(encoding="utf-8-sig"), folder)
    return _with_tekken_pattern(pipeline, folder / TEKKEN)


def imposed_pipeline(pipeline: str, folder: Path, model_type: str) -> str:
    """What `AutoTokenizer` makes of a pipeline of the generic class, beside a model of `model_type`."""
    settings = read_settings(folder / TOKENIZER_CONFIG) | {"tokenizer_class": GENERIC_CLASS}
    settings.pop("auto_map", None)
    files = {"tokenizer.json": pipeline.encode(), TOKENIZER_CONFIG: json.dumps(settings).encode()}
    with tempfile.TemporaryDirectory(prefix="tokenizer-") as scratch:
        _write(Path(scratch), side_files(folder) | files)
        return _pipeline_of(auto_tokenizer(Path(scratch), model_type, name=folder), pipeline, folder)


def _pipeline_of(theirs: Any, stored: str, folder: Path) -> str:
    if not hasattr(theirs, "backend_tokenizer"):  # The trainer compares such a class on the user's records.
        return stored
    before = Tokenizer.from_str(stored)
    if _letters_kept(theirs.backend_tokenizer) < _letters_kept(before):
        raise UserError(
            f"For this model, transformers reads the tokenizer in {folder} as a {type(theirs).__name__}, "
            f"which loses part of a text such as {_SENTENCE!r}. Correct tokenizer_class in its "
            f"{TOKENIZER_CONFIG}, or use a tokenizer of the kind that this model type has."
        )
    fields = json.loads(theirs.backend_tokenizer.to_str())
    # A class appends its default special tokens, for which the model has no rows. No text gives them.
    listed = read_settings(folder / TOKENIZER_CONFIG).get("added_tokens_decoder", {}).values()
    named = _named_tokens(folder) | set(map(token_text, listed))
    added = fields["added_tokens"]
    while added and added[-1]["content"] not in named and before.token_to_id(added[-1]["content"]) is None:
        added.pop()
    return json.dumps(fields)


def _letters_kept(tokenizer: Tokenizer) -> int:
    """How many of a sentence's letters and spaces come back from its ids."""
    text = tokenizer.decode(tokenizer.encode(_SENTENCE, add_special_tokens=False).ids).strip()
    return min(sum(character.isalpha() or character == " " for character in text), len(_SENTENCE) - 1)


def _with_tekken_pattern(pipeline: str, tekken: Path) -> str:
    """Mistral trains with the pattern in tekken.json, and has published tokenizer.json files with another."""
    if not tekken.is_file():
        return pipeline
    fields = json.loads(pipeline)
    match fields["pre_tokenizer"]:
        case {"pretokenizers": [{"type": "Split"} as split, *_]}:
            split["pattern"] = {"Regex": read_settings(tekken)["config"]["pattern"]}
    return json.dumps(fields)


def _named_tokens(folder: Path) -> set[str]:
    """The tokens that the files beside tokenizer.json name, apart from `added_tokens_decoder`."""
    names = list(read_settings(folder / "added_tokens.json"))
    for file in TOKENIZER_CONFIG, "special_tokens_map.json":
        for key, value in read_settings(folder / file).items():
            if key.endswith("_token"):
                names.append(value)
            elif key in ("additional_special_tokens", "extra_special_tokens") and value:
                names += value.values() if isinstance(value, dict) else value
    return {name for name in map(token_text, names) if isinstance(name, str)}


def _refuse_unknown_tokens(file: Path) -> None:
    listing = file.with_name("added_tokens.json")
    known = _stored_added_tokens(file)
    if unknown := [name for name in read_settings(listing) if name not in known]:
        raise UserError(
            f"{listing} adds {unknown[0]!r}, which tokenizer.json lacks. Install transformers (the `hf` extra)."
        )


def _stored_added_tokens(file: Path) -> set[str]:
    return {token["content"] for token in read_settings(file).get("added_tokens", [])}


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
