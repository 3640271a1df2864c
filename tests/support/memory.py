"""Peak memory as torch's allocator counts it, which is the same in every run."""

import os
from collections.abc import Callable

import torch

# Keeps the profiler from logging each start and stop.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def peak_megabytes(run: Callable[[], object]) -> float:
    """The most that torch's CPU allocator holds during `run`, beyond what it held before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as p:
        run()
    events = [event for event in p.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak / 1e6
