"""The files of a Hugging Face model, in a folder or on the hub."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from torchtitan_packing.errors import UserError

PathLike = str | os.PathLike[str]
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9


def is_hf_model(path: PathLike) -> bool:
    """Whether `path` is a folder with a config.json, or is no local path and has the form of a hub id."""
    return (Path(path) / "config.json").is_file() or _is_hub_id(path)


def _is_hub_id(path: PathLike) -> bool:
    """`owner/name`, unless either is a folder here, as in a mistyped `outputs/step-7`."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", os.fspath(path))
    return match is not None and not Path(match[1]).exists()


def model_folder(path: PathLike, patterns: list[str]) -> Path:
    if Path(path).is_dir():
        return Path(path)
    if Path(path).exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", os.fspath(path)):
        raise UserError(f"{path} is neither a folder nor a hub id. Give the folder that holds config.json.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(os.fspath(path), allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not a folder, and fetching it from the hub failed: {error}") from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold a JSON object.")
    return content


def files_by_tensor(folder: Path) -> dict[str, Path]:
    if (folder / "model.safetensors").is_file():
        names = {"model.safetensors"}
    elif (folder / INDEX).is_file():
        names = set(read_json(folder / INDEX).get("weight_map", {}).values())
    else:
        raise UserError(
            f"{folder} has neither model.safetensors nor {INDEX}. Other formats are not read: load the "
            "model with transformers, and save it again with save_pretrained."
        )
    files = {}
    for name in sorted(names):
        with open_tensors(folder / name) as file:
            files.update(dict.fromkeys(file.keys(), folder / name))
    return files


@contextmanager
def open_tensors(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as opened:
            yield opened
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {file}: {error}. Fetch or copy it again.") from None


def write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
