"""The processes of a job, and the CPU-side collectives by which they agree."""

import os
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError
from torchtitan_packing.progress import local_rank
from torchtitan_packing.storage import Outage, is_outage

T = TypeVar("T")

# A rank that dies closes its sockets, which ends the others' wait. These limits are for a machine that vanishes.
PATIENCE = timedelta(minutes=30)
"""For another rank's batch, or its part of a checkpoint."""
PATIENCE_AT_START = timedelta(days=7)
"""For another machine's downloads and tokenizing, before the first step of a stage."""

_DESCRIPTORS = 65_536
_UNUSED_TAG = 0x7FFF


class SharedError(UserError):
    """An error that every rank raises at the same point."""


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    group: Any
    """A gloo group of all ranks, apart from the groups that the model uses."""

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """The other ranks get an empty list, so their work does not grow with the job."""
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def set_patience(self, patience: timedelta) -> None:
        compat.set_group_timeout(self.group, patience)

    def raise_first(self, error: BaseException | None) -> None:
        """If any rank passes an error, every rank raises the first, and can tell whether it is an outage."""
        for failure in self.gather(None if error is None else (str(error), is_outage(error))):
            if failure is not None:
                message, was_outage = failure
                raise SharedError(message) from (Outage(message) if was_outage else None)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Spreads a mistake or a failed file operation in the block from one rank to all."""
        try:
            yield
        except SharedError:
            raise
        except (UserError, OSError) as error:
            self.raise_first(error)
        else:
            self.raise_first(None)

    def from_first(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0 alone, and gives all ranks its result or its error."""
        result: list[Any] = [None]
        with self.together():
            if self.rank == 0:
                result = [action()]
        if self.size > 1:
            dist.broadcast_object_list(result, src=0, group=self.group)
        return result[0]


ALONE = Ranks(0, 1, torch.device("cpu"), None)
"""For a command that runs as one process, with no process group."""


def groups_but(spared: list[Ranks]) -> list[Any]:
    return [group for group in compat.process_groups() if all(group is not ranks.group for ranks in spared)]


def set_model_timeout(seconds: int, but: list[Ranks]) -> None:
    """Limits the collectives of every process group, except the groups of `but`."""
    for group in groups_but(but):
        compat.set_group_timeout(group, timedelta(seconds=seconds))


def hang_up(group: Any) -> None:
    """Makes the other ranks' CPU collectives in `group` fail, now and later.

    gloo has no call for that, but it closes a group's connections once a message is overdue.
    """
    if "gloo" not in dist.get_backend(group):
        return
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):  # A peer that has hung up first fails at once, and closes nothing.
            group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def new_cpu_group(timeout: timedelta) -> Any:
    return dist.new_group(backend="gloo", timeout=timeout)


def allow_many_sockets() -> None:
    """Raises the limit of open files, usually 1,024. Each of three gloo groups has a socket for each peer."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _DESCRIPTORS:
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if 0 <= hard < 3 * ranks:
        raise UserError(
            f"{ranks} ranks need over {3 * ranks} sockets each, and the hard limit of open files is {hard}. "
            "Raise `ulimit -Hn`, or start the container with a higher `--ulimit nofile`."
        )


def usable_gpus() -> int:
    """Counts the GPUs. It refuses any that torch cannot start, or a job for them would crawl on the CPU."""
    if (gpus := torch.cuda.device_count()) and not torch.cuda.is_available():
        raise UserError(
            f"This machine has {gpus} GPUs, but its NVIDIA driver cannot start CUDA {torch.version.cuda}. Update "
            "the driver, install a torch built for the CUDA version that nvidia-smi shows, or set "
            "CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    return gpus


def local_device() -> torch.device:
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = usable_gpus()
    if not gpus:
        return torch.device("cpu")
    if ranks > gpus:
        raise UserError(
            f"This machine has {gpus} GPUs for {ranks} ranks. Lower NGPU (--nproc_per_node), "
            "or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    return torch.device("cuda", local_rank())


@contextmanager
def connect(device: torch.device, timeout_seconds: int) -> Iterator[Ranks]:
    """Joins the ranks that torchrun started. A lone process gets a process group of its own."""
    allow_many_sockets()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        timeout=timedelta(seconds=timeout_seconds),
        **({} if "MASTER_ADDR" in os.environ and "RANK" in os.environ else alone),
    )
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), device, new_cpu_group(PATIENCE_AT_START))
    yield ranks
    # An exception skips the rest, which would wait for peers that may never come.
    # torch's caches keep the model's groups alive, and a gloo thread that frees a tensor while Python exits
    # aborts the process. A barrier lets those threads finish. The group with the longest timeout goes first.
    for group in dict.fromkeys([ranks.group, *compat.process_groups()]):
        dist.barrier(group)
    dist.destroy_process_group()
