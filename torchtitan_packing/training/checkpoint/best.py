"""Ranks checkpoints by the validation losses in `metrics.jsonl`, so that the best one needs no record of its own.

A resume rewinds that file to its checkpoint, so the losses of steps that a kill has undone do not count.
"""

import json
import logging
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchtitan_packing.config.saved import read_saved_configs
from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)

# These change a token's context, and so its loss, without changing which tokens are scored.
_CONTEXT_KEYS = (("validation", "seq_len"), ("packing", "mask_documents"), ("packing", "strategy"))


def is_best(dump_folder: Path, step: int, saved: Collection[int]) -> bool:
    """Whether `step` has a lower loss than every saved step with which it can be compared."""
    return any(ranking[0] == step for ranking in _rankings(dump_folder, {*saved, step}))


def steps_to_keep(dump_folder: Path, saved: Collection[int]) -> set[int]:
    """The best step of each kind of validation, and the steps from before the metrics, which may hold a best."""
    first = next(_lines(dump_folder), {"step": math.inf})["step"]
    unknown = {step for step in saved if step < first}
    return unknown | {ranking[0] for ranking in _rankings(dump_folder, saved)}


def best_first(dump_folder: Path, saved: Collection[int]) -> list[int]:
    """The saved steps that were validated as the newest validated one was, by rising loss."""
    rankings = _rankings(dump_folder, saved)
    if not rankings:
        raise UserError(
            f"--step is best, but no checkpoint has a val_loss in {dump_folder / 'metrics.jsonl'}. The steps "
            f"that are saved: {', '.join(map(str, saved)) or 'none'}. Name a step, or train with validation "
            "and checkpoint.keep_best."
        )
    newest = max(rankings, key=max)
    if others := sorted(step for ranking in rankings if ranking is not newest for step in ranking):
        steps = ", ".join(map(str, others))
        logger.warning(
            "--step best leaves out the steps that had other validation sets or settings: %s.", steps
        )
    return newest


def _rankings(dump_folder: Path, steps: Collection[int]) -> list[list[int]]:
    """Groups the steps whose losses can be compared. Each group is by rising loss, and then by rising step."""
    latest = {line["step"]: line for line in _lines(dump_folder, b'"val_loss"') if line["step"] in steps}
    scored = {step: line for step, line in latest.items() if math.isfinite(line["val_loss"])}
    configs = dict(zip(scored, read_saved_configs(dump_folder, list(scored))))
    groups: dict[str, list[int]] = {}
    for step in sorted(scored, key=lambda step: (scored[step]["val_loss"], step)):
        config = configs[step] or {}
        context = [config.get(section, {}).get(key) for section, key in _CONTEXT_KEYS]
        groups.setdefault(repr((context, _sizes(scored[step]))), []).append(step)
    return list(groups.values())


def _sizes(line: dict[str, Any]) -> list[tuple[int, int]]:
    """Each set's targets and bytes. Unlike its name, they stay if the set moves, and change if it is edited."""
    if "sets" not in line:  # The first release had a single set.
        return [(line.get("val_targets", 0), 0)]
    sizes = []
    for own in line["sets"].values():
        bits = own["loss"] * own["targets"] / math.log(2)
        text_bytes = round(bits / own["bits_per_byte"]) if own["bits_per_byte"] else 0
        sizes.append((own["targets"], text_bytes))
    return sorted(sizes)


def _lines(dump_folder: Path, holding: bytes = b"") -> Iterator[dict[str, Any]]:
    path = dump_folder / "metrics.jsonl"
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            if holding in line:
                with suppress(ValueError):  # A kill may have cut the last line short.
                    yield json.loads(line)
