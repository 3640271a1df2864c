"""The files that record a run: `metrics.jsonl`, TensorBoard, Weights & Biases, and each start's settings."""

import json
import logging
import platform
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from torchtitan_packing import __version__
from torchtitan_packing.config.saved import SAVED_CONFIG, STARTS
from torchtitan_packing.config.sections import Metrics
from torchtitan_packing.errors import UserError, writing
from torchtitan_packing.training.distributed.ranks import Ranks

logger = logging.getLogger(__name__)


# The packages that can change a token, a row or a gradient.
_PACKAGES = "torch triton tokenizers fastokens jinja2 numpy datasets transformers peft"


def record_start(folder: Path, config: dict[str, Any], ranks: Ranks, step: int, seed: int) -> None:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES.split()}
    start = {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "after_step": step,
        "seed": seed,
        "ranks": ranks.size,
        "device": torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu",
        "versions": {"python": platform.python_version(), "torchtitan-packing": __version__}
        | {name: package.version for name, package in installed.items() if package},
        "config": config,
    }
    with writing(path := folder / SAVED_CONFIG):
        path.write_text(json.dumps(config, indent=2) + "\n")
    with writing(path := folder / STARTS), path.open("a") as file:
        file.write(json.dumps(start) + "\n")


Sink = Callable[[dict[str, Any]], None]

# The names that torchtitan's dashboards have, where it has the figure.
_CHART_NAMES = {
    "loss": "loss_metrics/global_avg_loss",
    "tps": "throughput(tps)",
    "mfu": "mfu(%)",
    "tokens_seen": "n_tokens_seen",
    "memory_gib": "memory/max_reserved(GiB)",
    "step_seconds": "time_metrics/end_to_end(s)",
    "data_wait_seconds": "time_metrics/data_loading(s)",
    "val_loss": "validation_metrics/loss",
    "val_targets": "validation_metrics/targets",
}


def open_rank_charts(
    settings: Metrics, folder: Path, config: dict[str, Any], rank: int, steps_done: int, stack: ExitStack
) -> list[Sink]:
    """Opens the charts that this rank of a training job writes."""
    if rank != 0 and not settings.save_for_all_ranks:
        return []
    run_name = f"rank_{rank}" if settings.save_for_all_ranks else ""
    return open_charts(settings, folder, config, run_name, steps_done + 1, stack)


def open_charts(
    settings: Metrics,
    folder: Path,
    config: dict[str, Any],
    name: str,
    first_step: int | None,
    stack: ExitStack,
) -> list[Sink]:
    """Opens Weights & Biases, and the TensorBoard run `name`, whose events from `first_step` on are purged."""
    sinks = [_wandb(folder, config, stack)] if settings.enable_wandb else []
    if settings.enable_tensorboard:
        sinks.append(_tensorboard(folder / settings.save_tb_folder / name, first_step, stack))
    return sinks


def is_validated(folder: Path, step: int) -> bool:
    """Whether the last line of `metrics.jsonl` is the validation of `step`."""
    path = folder / "metrics.jsonl"
    if not path.is_file():
        return False
    with path.open("rb") as file:
        whole = (
            line for line in file if line.endswith(b"\n")
        )  # A full disk may have cut the last one short.
        return any("val_loss" in line and line["step"] == step for line in map(json.loads, deque(whole, 1)))


def open_metrics_file(folder: Path, steps_done: int) -> Sink:
    path = folder / "metrics.jsonl"
    if path.exists():
        rewind(path, steps_done)

    def append(record: dict[str, Any]) -> None:
        with writing(path), path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    return append


def rewind(path: Path, step: int) -> None:
    """Moves the lines that follow `step`, and one that a kill cut short, to `metrics.superseded.jsonl`."""
    with path.open("r+b") as file:
        kept = 0
        for line in file:
            if not _is_whole_and_before(line, step):
                break
            kept += len(line)
        file.seek(kept)
        if later := file.read():
            superseded = path.with_suffix(".superseded.jsonl")
            with superseded.open("ab") as other:
                other.write(later.rstrip(b"\n") + b"\n")
            file.truncate(kept)
            logger.info("Moved the metrics from step %d on to %s.", step + 1, superseded)


def _is_whole_and_before(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, LookupError, TypeError):
        return False


def _scalars(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{key}/")
        elif value is not None and not isinstance(value, list) and prefix + key != "step":
            yield _CHART_NAMES.get(prefix + key, prefix + key), float(value)


def _tensorboard(folder: Path, purge_step: int | None, stack: ExitStack) -> Sink:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(folder), purge_step=purge_step)

    def add(record: dict[str, Any]) -> None:
        for name, value in _scalars(record):
            writer.add_scalar(name, value, record["step"])

    return _chart("TensorBoard", add, writer.close, stack)


def _wandb(folder: Path, config: dict[str, Any], stack: ExitStack) -> Sink:
    try:
        import wandb
    except ImportError:
        raise UserError("metrics.enable_wandb needs the wandb package: pip install wandb.") from None
    try:
        run = wandb.init(dir=folder, config=config)
    except wandb.Error as error:
        raise UserError(f"metrics.enable_wandb is on, but wandb did not start: {error}") from None
    return _chart(
        "wandb", lambda record: run.log(dict(_scalars(record)), step=record["step"]), run.finish, stack
    )


def _chart(name: str, add: Sink, close: Callable[[], None], stack: ExitStack) -> Sink:
    """A chart only repeats `metrics.jsonl`, so its failure does not end the run. The first one is logged."""
    has_failed = False

    def attempt(action: Callable[..., None], *args: Any) -> None:
        nonlocal has_failed
        try:
            action(*args)
        except Exception as error:
            if not has_failed:
                logger.warning(
                    "%s has failed (%s), and may lack figures that metrics.jsonl has.", name, error
                )
            has_failed = True

    stack.callback(attempt, close)
    return partial(attempt, add)
