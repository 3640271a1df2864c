"""Writes an export's tokenizer, chat template and stop tokens, so that it reads text as training did."""

import shutil
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import CONFIG, read_json, write_json
from torchtitan_packing.training.checkpoint.folder import GenerationDefaults
from torchtitan_packing.training.generation import GENERATION_CONFIG

TEMPLATES = "additional_chat_templates"
_TOKENIZER_CONFIG = "tokenizer_config.json"


def copy_files(source: Path, folder: Path, patterns: list[str], left_out: list[str]) -> None:
    for file in {file for pattern in patterns for file in source.glob(pattern) if file.is_file()}:
        if not any(map(file.match, left_out)):
            target = folder / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)


def tokenizes_alike(base: Path, tokenizer: HuggingFaceTokenizer) -> bool:
    """Whether the base model's tokenizer files give the ids that training used, for chat markup too."""
    try:
        own = HuggingFaceTokenizer(base, engine="tokenizers")
    except UserError:
        return False
    stored = Tokenizer.from_str(own.file.read_text(encoding="utf-8-sig"))
    texts = [f"a{name}b" for name in tokenizer.markup_tokens if stored.token_to_id(name) is not None]
    theirs = stored.encode_batch(texts, add_special_tokens=False)
    ours = tokenizer.repaired().encode_batch(texts, add_special_tokens=False)
    return own.fingerprint == tokenizer.fingerprint and all(a.ids == b.ids for a, b in zip(theirs, ours))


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
    """Writes the tokenizer as training used it: tokenizer.json decides the ids, and nothing is cut or padded."""
    settings: dict[str, Any] = {}
    for file in tokenizer.folder / "special_tokens_map.json", tokenizer.folder / _TOKENIZER_CONFIG:
        settings |= read_json(file) if file.is_file() else {}
    if adds_bos is None:
        first = Tokenizer.from_str(tokenizer.file.read_text(encoding="utf-8-sig"))
        adds_bos = settings.get("add_bos_token") or first.encode("").ids[:1] == [tokenizer.bos_id]
    repaired = tokenizer.repaired()
    if adds_bos and tokenizer.bos_token:
        bos = {"id": "bos", "ids": [tokenizer.bos_id], "tokens": [tokenizer.bos_token]}
        repaired.post_processor = TemplateProcessing("bos $A", "bos $A bos:1 $B:1", [bos])
    repaired.save(str(folder / "tokenizer.json"))

    # These, and a class made for one model, would rebuild what tokenizer.json says in their own way.
    for key in "added_tokens_decoder", "add_bos_token", "add_eos_token", "auto_map":
        settings.pop(key, None)
    settings |= tokenizer.named_tokens | {"bos_token": tokenizer.bos_token}
    settings.update(tokenizer_class="PreTrainedTokenizerFast", model_max_length=length)
    write_json(folder / _TOKENIZER_CONFIG, settings)
    copy_files(tokenizer.folder, folder, ["chat_template.*", f"{TEMPLATES}/*"], [])


def write_template(folder: Path, template: str) -> None:
    """Replaces the default chat template in every file that holds it. Templates of other names stay."""
    if (folder / "chat_template.jinja").is_file():
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for file in folder / _TOKENIZER_CONFIG, *folder.glob("chat_template.json"):
        settings = read_json(file) if file.is_file() else {}
        old = settings.get("chat_template")
        others = [entry for entry in old if entry["name"] != "default"] if isinstance(old, list) else []
        new = [{"name": "default", "template": template}, *others] if others else template
        write_json(file, settings | {"chat_template": new})
