"""Writes an export's tokenizer, chat template and stop tokens, so that it reads text as training did."""

import logging
import shutil
from pathlib import Path
from typing import Any

from torchtitan_packing.data.documents.auto_tokenizer import (
    GENERIC_CLASS,
    auto_tokenizer,
    has_transformers,
    is_plain,
)
from torchtitan_packing.data.documents.engine import HARD_STRINGS
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.documents.tokenizer_export import first_difference, save_generic
from torchtitan_packing.data.documents.tokenizer_folder import TOKENIZER_CONFIG, read_settings
from torchtitan_packing.model.hf_files import CONFIG, read_json, write_json
from torchtitan_packing.training.checkpoint.folder import GenerationDefaults
from torchtitan_packing.training.generation import GENERATION_CONFIG

logger = logging.getLogger(__name__)

TEMPLATES = "additional_chat_templates"


def copy_files(source: Path, folder: Path, patterns: list[str], left_out: list[str]) -> None:
    for file in {file for pattern in patterns for file in source.glob(pattern) if file.is_file()}:
        if not any(map(file.match, left_out)):
            target = folder / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)


def write_token_ids(
    folder: Path, tokenizer: HuggingFaceTokenizer, defaults: GenerationDefaults, keeps_tokenizer: bool
) -> None:
    """Adds the tokens that training taught the model to stop on. With none, the base model's files stay."""
    config = read_json(folder / CONFIG)
    generation = defaults.base_model.get(GENERATION_CONFIG, {})
    known = generation.get("eos_token_id", config.get("text_config", config).get("eos_token_id"))
    known = known if isinstance(known, list) else [known]
    ends = [i for i in dict.fromkeys([tokenizer.eos_id, *defaults.end_ids, *known]) if i is not None]
    if keeps_tokenizer and set(ends) <= set(known):
        return
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": ends if len(ends) > 1 else ends[0]}
    write_json(folder / CONFIG, config | ids)
    # Without a padding id, `generate` takes EOS for it and says so at every call.
    own_pad = tokenizer.markup_tokens.get(tokenizer.named_tokens.get("pad_token", ""))
    pads = generation.get("pad_token_id"), config.get("pad_token_id"), own_pad, tokenizer.eos_id
    kept = {key: value for key, value in generation.items() if not key.startswith("_")}
    write_json(
        folder / GENERATION_CONFIG,
        kept | ids | {"pad_token_id": next(i for i in pads if i is not None and i >= 0)},
    )


def write_tokenizer(
    folder: Path, tokenizer: HuggingFaceTokenizer, adds_bos: bool | None, length: int
) -> None:
    """Writes the tokenizer as training used it, with its chat templates."""
    save_generic(folder, tokenizer, adds_bos, model_max_length=length)
    copy_files(tokenizer.folder, folder, ["chat_template.*", f"{TEMPLATES}/*"], [])


def extend_max_length(folder: Path, base_config: dict[str, Any], length: int) -> None:
    """If the run made the base model's context longer, its tokenizer no longer cuts texts at the old length."""
    text_config = base_config.get("text_config", base_config)
    settings = read_settings(folder / TOKENIZER_CONFIG)
    before = text_config.get("max_position_embeddings") or length
    if max(before, settings.get("model_max_length") or length) < length:
        write_json(folder / TOKENIZER_CONFIG, settings | {"model_max_length": length})


def warn_of_other_ids(folder: Path, tokenizer: HuggingFaceTokenizer) -> None:
    """A model type can impose its tokenizer class on weights that were trained without it.

    The plan refuses to begin such a run, but an earlier release or another version of transformers may have.
    """
    if is_plain(folder / "tokenizer.json") or not has_transformers():
        return
    if difference := first_difference(auto_tokenizer(folder), tokenizer, HARD_STRINGS, None):
        logger.warning(
            "For this model type, transformers' %s. Load the export's tokenizer with %s.",
            difference,
            GENERIC_CLASS,
        )


def write_template(folder: Path, template: str) -> None:
    """Replaces the default chat template in every file that holds it. Templates of other names stay."""
    if (folder / "chat_template.jinja").is_file():
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for file in folder / TOKENIZER_CONFIG, *folder.glob("chat_template.json"):
        settings = read_json(file) if file.is_file() else {}
        old = settings.get("chat_template")
        others = [entry for entry in old if entry["name"] != "default"] if isinstance(old, list) else []
        new = [{"name": "default", "template": template}, *others] if others else template
        write_json(file, settings | {"chat_template": new})
