"""Finds a tokenizer's files, on disk, in a bucket or on the hub, and reads the settings beside them."""

import json
from pathlib import Path
from typing import Any

from torchtitan_packing.data.sources.settings import ASSETS, HUB_ID
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import downloaded, from_hub, is_url

TOKENIZER_CONFIG = "tokenizer_config.json"
TEKKEN = "tekken.json"
SETTINGS_FILES = [TOKENIZER_CONFIG, "special_tokens_map.json", "config.json", "generation_config.json"]
_TEMPLATE_FILES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]
FILES = [*SETTINGS_FILES, "added_tokens.json", *_TEMPLATE_FILES]
"""The files beside tokenizer.json that belong to a tokenizer."""
_OLDER_FILES = ["vocab.json", "vocab.txt", "*.model", TEKKEN]


def read_settings(file: Path) -> dict[str, Any]:
    """A file that does not exist sets nothing."""
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error


def token_text(token: Any) -> Any:
    """The settings name a token by its text, or by an object that also has its flags."""
    return token.get("content") if isinstance(token, dict) else token


def holds_tokenizer(path: Path) -> bool:
    """Whether `path` is a folder with a tokenizer of any format, or a file that is not a model's config."""
    if path.is_file():
        return "model_type" not in read_settings(path)
    return any(file for pattern in ["tokenizer.json", *_OLDER_FILES] for file in path.glob(pattern))


def find_file(path: str) -> Path:
    """The tokenizer.json of a folder, a file, a URL, a hub id or `builtin`. An older format has none there."""
    local = ASSETS / "tokenizer" if path == "builtin" else Path(path).expanduser()
    patterns = ["tokenizer.json", "merges.txt", *_OLDER_FILES, *FILES]
    if is_url(path):
        local = downloaded(path, *patterns)
    elif not local.exists() and HUB_ID.fullmatch(path):
        local = _from_hub(path, patterns)
    file = local / "tokenizer.json" if local.is_dir() else local
    if not (file.is_file() or holds_tokenizer(local)):
        raise UserError(
            f"There is no tokenizer at {file}. Set model.hf_assets_path to a folder with a tokenizer, "
            "a hub id, or builtin."
        )
    return file.absolute()


def _from_hub(hub_id: str, patterns: list[str]) -> Path:
    try:
        return from_hub(hub_id, patterns, holds_tokenizer)
    except Exception as error:
        raise UserError(
            f"The tokenizer {hub_id} (model.hf_assets_path) is no local path, and the hub did not give it: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error


def side_files(folder: Path) -> dict[str, bytes]:
    """The content of `FILES`, by relative path."""
    found = [file for pattern in FILES for file in folder.glob(pattern)]
    return {str(file.relative_to(folder)): file.read_bytes() for file in found}


def chat_template_in(folder: Path) -> str | None:
    """The default chat template, from the first of the three files in which transformers looks for one."""
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    settings = (read_settings(folder / name) for name in (TOKENIZER_CONFIG, "chat_template.json"))
    template = next(filter(None, (each.get("chat_template") for each in settings)), None)
    if isinstance(template, list):
        return next((t["template"] for t in template if t["name"] == "default"), None)
    return template
