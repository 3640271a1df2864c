"""`[profiling]`: Chrome traces and CUDA memory snapshots, in the folders where torchtitan puts them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import profiler

from torchtitan_packing import compat
from torchtitan_packing.config.sections import Profiling
from torchtitan_packing.training.distributed.ranks import Ranks

logger = logging.getLogger(__name__)


@contextmanager
def profiling(
    settings: Profiling, dump_folder: Path, ranks: Ranks, steps_done: int
) -> Iterator[Callable[[int], None]]:
    """Gives the function to call after each step, with the step's number."""
    snapshots = settings.enable_memory_snapshot and ranks.device.type == "cuda"
    if settings.enable_memory_snapshot and not snapshots:
        logger.info("profiling.enable_memory_snapshot records CUDA memory, and this job runs on the CPU.")

    def file_for(folder: str, step: int | str, ending: str) -> str:
        place = Path(dump_folder, folder, f"iteration_{step}")
        place.mkdir(parents=True, exist_ok=True)
        logger.info("Writing a profile to %s.", place)
        return str(place / f"rank{ranks.rank}_{ending}")

    def snapshot(step: int | str) -> None:
        compat.dump_cuda_memory(
            file_for(settings.save_memory_snapshot_folder, step, "memory_snapshot.pickle")
        )

    def write_trace(trace: profiler.profile) -> None:
        trace.export_chrome_trace(
            file_for(settings.save_traces_folder, steps_done + trace.step_num, "trace.json")
        )

    def after_step(step: int) -> None:
        if tracer is not None:
            tracer.step()
        if snapshots and step % settings.profile_freq == 0:
            snapshot(step)

    with ExitStack() as stack:
        tracer = None
        if settings.enable_profiling:
            warmup = settings.profiler_warmup
            active = settings.profiler_active
            every = settings.profile_freq
            cycle = profiler.schedule(wait=every - warmup - active, warmup=warmup, active=active)
            tracer = stack.enter_context(
                profiler.profile(
                    # A resumed run keeps tracing the steps whose numbers are multiples of the interval.
                    schedule=lambda taken: cycle(steps_done + taken),
                    on_trace_ready=write_trace,
                    record_shapes=True,
                )
            )
        if snapshots:
            compat.record_cuda_memory(entries=100_000)
        try:
            yield after_step
        except torch.OutOfMemoryError:
            if snapshots:
                snapshot("out_of_memory")
            raise
