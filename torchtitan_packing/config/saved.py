"""The settings that a run saves in its dump folder at each start, with their derived values."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import StorageError

SAVED_CONFIG = "job_config.json"
STARTS = "starts.jsonl"

EARLIER_VALUES = {"packing.share_prefixes": "off", "training.loss_reduction": "token"}
"""How a run trained whose saved config is of a release without these keys."""


def read_saved_config(dump_folder: Path, step: int | None = None) -> dict[str, Any] | None:
    """The settings of the latest start, or of the one that trained `step`. None if the folder has no run."""
    [config] = read_saved_configs(dump_folder, [step])
    return config


def read_saved_configs(dump_folder: Path, steps: Sequence[int | None]) -> list[dict[str, Any] | None]:
    """`read_saved_config` for each of `steps`, from one reading of the files."""
    file = dump_folder / SAVED_CONFIG
    try:
        latest = json.loads(file.read_bytes())
        if not {"training", "data", "checkpoint"} <= set(latest):
            raise ValueError("it lacks a section")
        file = dump_folder / STARTS
        if all(step is None for step in steps) or not file.exists():
            return [latest] * len(steps)
        starts = [json.loads(line) for line in file.read_text().splitlines()]
    except (FileNotFoundError, NotADirectoryError):
        return [None] * len(steps)
    except StorageError:
        raise
    except ValueError as error:
        raise UserError(f"{file} is damaged: {error}. Delete it, and give the run's config.") from None
    starts.reverse()
    return [
        next((start["config"] for start in starts if step and start["after_step"] < step), latest)
        for step in steps
    ]


def saved_settings(saved: dict[str, Any], flags: Collection[str]) -> dict[str, Any]:
    """The settings by dotted key, as a config file would give them. Data that `flags` name replaces the run's."""
    settings: dict[str, Any] = dict(EARLIER_VALUES)
    for section, table in saved.items():
        if section != "given":
            settings |= {f"{section}.{key}": value for key, value in _spread(section, table).items()}

    def own_options(mix: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Leaves out what a source has from `[data]`, which a flag can then override."""
        inherited = saved["data"]
        return [{k: v for k, v in entry.items() if k not in inherited or inherited[k] != v} for entry in mix]

    settings["training.mix"] = own_options(settings.get("training.mix", []))
    stages = settings.get("training.stages", [])
    settings["training.stages"] = [stage | {"mix": own_options(stage["mix"])} for stage in stages]
    sets = settings.get("validation.sets", [])
    settings["validation.sets"] = [_spread("validation", entry) for entry in sets]
    for section, tables in (("training", "training.mix"), ("validation", "validation.sets")):
        if f"{section}.dataset" in flags:
            settings.pop(f"{section}.dataset_path", None)
            del settings[tables]
    return settings


def _spread(section: str, table: dict[str, Any]) -> dict[str, Any]:
    flat = dict(table)
    flat |= {f"dataloader.{key}": value for key, value in flat.pop("dataloader", {}).items()}
    if section == "validation":
        flat |= flat.pop("overrides", {})
    return flat


def not_given(saved: dict[str, Any]) -> set[str]:
    """The keys that must not count as set by the user. Every other value is the one that the run used."""
    keys = {"model.flavor"}  # The checkpoint knows the architecture better.
    dtype = "checkpoint.export_dtype"
    if saved["checkpoint"]["export_dtype"] == "float32" and dtype not in saved.get("given", ()):
        keys.add(dtype)
    return keys
