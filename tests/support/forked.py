"""Starts the trainer's ranks by forking a process that has its imports done, which saves seconds a start."""

import gc
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

from tests import preloaded

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([*preloaded.PRELOADED, "s3fs"])
# Libraries read these as they are imported, which is in the server.
_ON_ONE_CORE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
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
        processes.append(_fork(_rank, argv, variables, log, prepare))
    return processes


@contextmanager
def python_command(folder: Path) -> Iterator[str]:
    """Gives the path of a program that stands in for `python`. tests/preloaded.py says how it differs."""
    address = str(folder / "socket")
    program = folder / "python"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{preloaded.__file__}" "{address}" "$@"\n')
    program.chmod(0o755)
    reader, writer = _CONTEXT.Pipe(duplex=False)
    with writer:
        server = _fork(_serve, address, writer)
    with reader:
        group = reader.recv()
    try:
        yield str(program)
    finally:
        os.killpg(group, signal.SIGKILL)
        server.join()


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


def _fork(function: Callable[..., None], *args: Any) -> BaseProcess:
    with mock.patch.dict(os.environ, _ON_ONE_CORE):
        forkserver.ensure_running()
    process = _CONTEXT.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def _serve(address: str, writer: Any) -> None:
    os.setpgrp()  # One signal then ends the server and any command that hangs.
    multiprocessing.current_process().daemon = False  # A command may start processes of its own.
    preloaded.serve(address, announce=lambda: writer.send(os.getpgrp()))


def _rank(argv: list[str], variables: dict[str, str], log: Path, prepare: Callable[[], None] | None) -> None:
    import torch

    from torchtitan_packing.train import main

    gc.freeze()  # A collection would copy every page of the preloaded modules.
    os.environ.update(_ON_ONE_CORE | {"LOG_RANK": ""} | variables)
    torch.set_num_threads(1)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare is not None:
        prepare()
    sys.exit(main(argv))
