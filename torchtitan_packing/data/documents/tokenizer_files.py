"""Finds a tokenizer.json, and reads the settings that lie beside it."""

import json
from pathlib import Path
from typing import Any

from torchtitan_packing.data.sources.locations import ASSETS, HUB_ID
from torchtitan_packing.errors import UserError

_SIDE_FILES = ["tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json"]


def side_settings(folder: Path) -> list[dict[str, Any]]:
    """Of each side file, tokenizer_config.json first. One that is absent has none."""
    return [_read_json(folder / name) for name in _SIDE_FILES]


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error


def find_file(path: str) -> Path:
    local = ASSETS / "tokenizer" if path == "builtin" else Path(path).expanduser()
    if not local.exists() and HUB_ID.fullmatch(path):
        from huggingface_hub import snapshot_download

        try:
            patterns = ["tokenizer.json", "*.jinja", *_SIDE_FILES]
            local = Path(snapshot_download(path, allow_patterns=patterns))
        except Exception as error:
            raise UserError(
                f"The tokenizer {path} (model.hf_assets_path) is no local path, and the hub did not give it: "
                f"{str(error).strip().splitlines()[0]}"
            ) from error
    file = local / "tokenizer.json" if local.is_dir() else local
    if not file.is_file():
        raise UserError(
            f"There is no tokenizer at {file}. Set model.hf_assets_path to a folder with a tokenizer.json, "
            "a hub id, or builtin."
        )
    return file.absolute()
