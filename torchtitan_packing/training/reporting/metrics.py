"""Turns the steps' stats into console lines and metric records."""

import logging
import math
import os
import resource
import sys
from collections import Counter
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch

from torchtitan_packing.config.sections import Metrics
from torchtitan_packing.data.sources.records import Counts
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.distributed.batch_stats import BatchStats
from torchtitan_packing.training.distributed.ranks import Ranks
from torchtitan_packing.training.reporting.metric_files import Sink

logger = logging.getLogger(__name__)

# Dense bfloat16 TFLOP/s from the makers' data sheets. The first name that the device's contains wins.
_PEAK_TFLOPS = {
    "A100": 312.0,
    "H100 NVL": 835.0,
    "H100 PCIe": 756.0,
    "H100": 989.0,
    "H200 NVL": 835.0,
    "H200": 989.0,
    "GB200": 2500.0,
    "B200": 2250.0,
    "L40S": 362.0,
    "MI300X": 1300.0,
}
_COLOURS = (31, 32, 33, 36, 34, 36, 35, 33, 32)
DATA_LINE_EVERY = 100
STARVING_SHARE = 0.2


class Reporter:
    """Owns the figures gathered since the last report, and the places that reports go to."""

    def __init__(
        self,
        settings: Metrics,
        ranks: Ranks,
        dp_size: int,
        rows: int,
        seq_len: int,
        sources: list[str],
        sinks: list[Sink],
    ) -> None:
        self.settings = settings
        self.ranks = ranks
        self.dp_size = dp_size
        self.sinks = sinks
        self.peak_tflops = self.settings.peak_tflops or known_peak(ranks.device)
        self.error: BaseException | None = None
        """A failure to write. The next draw spreads it to all ranks."""
        self._interval: list[tuple[BatchStats, float]] = []
        self._starvation = _StarvationMonitor()
        self.begin_stage(rows, seq_len, sources)

    def begin_stage(self, rows: int, seq_len: int, sources: list[str]) -> None:
        self.rows = rows
        self.capacity = rows * seq_len
        # One dataset may be in a mix twice, with other options.
        times = Counter(sources)
        self.sources = [name if times[name] == 1 else f"{name} #{n}" for n, name in enumerate(sources, 1)]
        self._tokens = [0] * len(sources)
        self._epochs = [0] * len(sources)
        self._data_line_due = 0
        self._data_lines: dict[str, str] = {}

    def add(self, stats: BatchStats, seconds: float) -> None:
        self._interval.append((stats, seconds))
        self._tokens = [old + new for old, new in zip(self._tokens, stats.source_tokens)]
        self._epochs = [max(old, new) for old, new in zip(self._epochs, stats.source_epochs)]
        self._starvation.add(stats.seconds_waited, seconds)

    def is_due(self, step: int) -> bool:
        return step == 1 or step % self.settings.log_freq == 0

    def report_step(self, step: int, steps: int, figures: dict[str, Any], counts: list[Counts]) -> None:
        """`figures`, `targets` and `fill` are this step's. Speeds are means since the last report."""
        stats, times = zip(*self._interval)
        self._interval = []
        seconds = sum(times)
        flops = sum(stats.flops for stats in stats)
        tflops = flops / seconds / self.ranks.size / 1e12
        memory, all_memory = _peak_memory(self.ranks.device)
        record: dict[str, Any] = {
            "step": step,
            **figures,
            "global_batch_size": self.rows,
            "targets": stats[-1].targets,
            "fill": stats[-1].tokens / self.capacity,
            "tps": sum(stats.tokens for stats in stats) / seconds / self.ranks.size,
            "tflops": tflops,
            "mfu": 100 * tflops / self.peak_tflops if self.peak_tflops else None,
            "imbalance": self.dp_size * sum(stats.slowest_flops for stats in stats) / flops,
            "memory_gib": memory / 2**30,
            "step_seconds": seconds / len(times),
            "data_wait_seconds": sum(stats.seconds_waited for stats in stats) / len(times),
            "sources": {
                name: losses | read
                for losses, (name, read) in zip(figures["sources"], self._source_figures(counts).items())
            },
        }
        fields = [
            f"step: {step:2} of {steps}",
            f"loss: {record['loss']:8.5f}",
            f"grad_norm: {record['grad_norm']:7.4f}",
            f"memory: {record['memory_gib']:5.2f}GiB({memory / all_memory:.2%})",
            f"tps: {record['tps']:,.0f}",
            f"tflops: {tflops:,.2f}",
            f"mfu: {record['mfu']:.2f}%" if self.peak_tflops else "mfu: N/A",
            f"lr: {record['lr']:.2e}",
            f"left: {timedelta(seconds=round((steps - step) * record['step_seconds']))}",
        ]
        coloured = sys.stdout.isatty() and not self.settings.disable_color_printing
        logger.info("%s", "  ".join(fields), extra={"colours": _COLOURS if coloured else None})
        self._write(record)
        if step >= self._data_line_due:
            self._data_line_due = step + DATA_LINE_EVERY
            self.report_data(counts)

    def report_spike(self, step: int, figures: dict[str, Any], advice: str) -> None:
        spike = figures["spike"]
        lines = [
            f"Step {step} is a spike, with loss {figures['loss']:.4f} (typical {spike['typical_loss']:.4f}) "
            f"and grad_norm {figures['grad_norm']:.4f} (typical {spike['typical_grad_norm']:.4f}).",
            *(
                f"{document['place']}: loss {document['loss']:.4f} on {document['targets']:,} targets"
                for document in spike["documents"]
            ),
            advice,
        ]
        logger.warning("%s", "\n  ".join(lines))

    def report_skip(self, step: int) -> None:
        logger.info("Skipped step %d, as training.skip_data_steps says.", step)
        self._write({"step": step, "skipped": True})

    def report_validation(self, step: int, figures: dict[str, Any]) -> None:
        loss = figures["val_loss"]
        targets = figures["val_targets"]
        logger.info("validate step: %2d  loss: %7.4f  targets: %s", step, loss, f"{targets:,}")
        for name, own in figures["sets"].items():
            logger.info(
                "  %s  loss: %7.4f  bits per byte: %.4f", name, own["loss"], own["bits_per_byte"] or math.nan
            )
        self._write({"step": step, **figures})

    def report_data(self, counts: list[Counts]) -> None:
        """Logs a line for each source, unless it would repeat that source's last one."""
        for name, figures in self._source_figures(counts).items():
            share = figures.pop("share")
            epoch = figures.pop("epoch")
            read = ", ".join(f"{key} {count:,}" for key, count in figures.items() if count)
            line = (
                f"Data {name}: {share:.1%} of the tokens, epoch {epoch}. "
                f"Prepared, whether or not yet trained on: {read}."
            )
            if self._data_lines.get(name) != line and any(self._tokens):
                self._data_lines[name] = line
                logger.info("%s", line)

    def _source_figures(self, counts: list[Counts]) -> dict[str, dict[str, Any]]:
        return {
            name: {"share": tokens / max(sum(self._tokens), 1), "epoch": epoch, **asdict(read)}
            for name, tokens, epoch, read in zip(self.sources, self._tokens, self._epochs, counts)
        }

    def _write(self, record: dict[str, Any]) -> None:
        try:
            for sink in self.sinks:
                sink(record)
        except UserError as error:
            self.error = error


class _StarvationMonitor:
    """Warns when the step waits for data. It judges spans of steps, which grow after each warning."""

    def __init__(self) -> None:
        self.span = 10
        self.waited = 0.0
        self.seconds = 0.0
        self.steps = -1  # The first step always waits for the first window.

    def add(self, waited: float, seconds: float) -> None:
        self.steps += 1
        if self.steps > 0:
            self.waited += waited
            self.seconds += seconds
        if self.steps < self.span:
            return
        if self.waited > STARVING_SHARE * self.seconds:
            logger.warning(
                "The loader is starving the step: the last %d steps waited %.1f s of %.1f s for data. "
                "Tokenize once with `torchtitan-packing tokenize`, or give each rank more cores. A stream of "
                "few large files has few lanes, so many ranks tokenize the same text: split it for a new run.",
                self.steps,
                self.waited,
                self.seconds,
            )
            self.span *= 4
        self.steps = 0
        self.waited = 0.0
        self.seconds = 0.0


def known_peak(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for known, peak in _PEAK_TFLOPS.items() if known in name), None)


def _peak_memory(device: torch.device) -> tuple[int, int]:
    """Bytes at the peak (on CUDA since the last call, on CPU since the start), and all that there are."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_reserved(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak, torch.cuda.get_device_properties(device).total_memory
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
