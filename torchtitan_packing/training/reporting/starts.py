"""What the dump folder keeps of each start, so that two runs can be compared long afterwards."""

import json
import platform
from dataclasses import asdict
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from torchtitan_packing.config import JobConfig
from torchtitan_packing.data.sources.remote import shown
from torchtitan_packing.errors import writing
from torchtitan_packing.training.distributed.ranks import Ranks

# Those that can change a token, a row or a gradient.
_PACKAGES = "torchtitan-packing torch triton tokenizers fastokens jinja2 numpy datasets transformers peft"


def resolved(config: JobConfig) -> dict[str, Any]:
    """Every setting. A URL loses its query, which can hold a credential."""
    return asdict(
        config, dict_factory=lambda items: {k: shown(v) if isinstance(v, str) else v for k, v in items}
    )


def record_start(config: JobConfig, ranks: Ranks, step: int, seed: int) -> None:
    folder, settings = Path(config.job.dump_folder), resolved(config)
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES.split()}
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "after_step": step,
        "seed": seed,
        "ranks": ranks.size,
        "device": torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu",
        "versions": {"python": platform.python_version()}
        | {name: package.version for name, package in installed.items() if package},
        "config": settings,
    }
    with writing(path := folder / "job_config.json"):
        path.write_text(json.dumps(settings, indent=2) + "\n")
    with writing(path := folder / "starts.jsonl"), path.open("a") as file:
        file.write(json.dumps(start) + "\n")
