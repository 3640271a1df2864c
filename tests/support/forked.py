"""Starts the trainer's ranks by forking a process that has its imports done, which saves seconds a start."""

import gc
import multiprocessing
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from tests.preloaded import PRELOADED

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(PRELOADED)
_PORTS: set[int] = set()


def free_port() -> int:
    """Never the same twice: a port's store can outlive its process group, and give out stale addresses.

    It lies below the ports that the system gives to outgoing connections, so none takes it in the meantime.
    """
    while True:
        port = secrets.choice(range(10_000, 32_000))
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _PORTS:
                _PORTS.add(port)
                return port


def start_ranks(
    argv: list[str], ranks: int, log: Path, prepare: Callable[[], None] | None = None
) -> list[BaseProcess]:
    """Each rank calls `prepare`, trains, and appends what it prints to `log`."""
    world = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes: list[BaseProcess] = []
    for rank in range(ranks):
        variables = world | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
        processes.append(_CONTEXT.Process(target=_rank, args=(argv, variables, log, prepare), daemon=True))
        processes[-1].start()
    return processes


def wait_for(processes: list[BaseProcess], seconds: float) -> list[int | None]:
    """The exit statuses. A process that is not done in time is killed, and has None."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
        process.join()
    return statuses


def _rank(argv: list[str], variables: dict[str, str], log: Path, prepare: Callable[[], None] | None) -> None:
    import torch

    from torchtitan_packing.train import main

    gc.freeze()  # A collection would copy every page of the preloaded modules.
    os.environ.update({"CUDA_VISIBLE_DEVICES": "", "LOG_RANK": ""} | variables)
    torch.set_num_threads(1)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare is not None:
        prepare()
    sys.exit(main(argv))
