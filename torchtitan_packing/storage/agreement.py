"""Lets one rank of a job look something up for all, so that they get one version and spare the server."""

import os
import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 900.0
_POLL_SECONDS = 0.2


def once_for_all_ranks(key: str, look_up: Callable[[], T]) -> T:
    """The first rank to ask for `key` calls `look_up`, and the others get its result.

    This is no collective, so any ranks may call it, at any time. If the first one fails, each tries for itself.
    """
    store = _job_store()
    if store is None:
        return look_up()
    # torchrun's store outlives a restart of the ranks.
    key = f"torchtitan_packing/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{key}"
    if store.add(f"{key}/askers", 1) == 1:
        results = []
        try:
            results.append(look_up())
        finally:
            store.set(key, pickle.dumps(results))
        return results[0]
    end = time.monotonic() + _LONGEST_WAIT_SECONDS
    while not store.check([key]):  # The store's own `wait` would hold up the other threads that use it.
        if time.monotonic() > end:
            return look_up()
        time.sleep(_POLL_SECONDS)
    results = pickle.loads(store.get(key))
    return results[0] if results else look_up()


def _job_store() -> Any:
    """None outside a job of several ranks, and in a loader's worker, which shares its parent's sockets."""
    import torch.distributed as dist
    from torch.utils.data import get_worker_info

    world = dist.group.WORLD
    if world is None or dist.get_world_size() == 1:
        return None
    if get_worker_info() or dist.get_backend() == "fake":
        return None
    return dist.ProcessGroup.get_group_store(world)
