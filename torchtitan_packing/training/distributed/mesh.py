"""How the ranks are arranged: replicas of shards, with context-parallel neighbours innermost."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.spec import Attend, RowSplit


@dataclass(frozen=True)
class Mesh:
    dp_rank: int
    """Which share of the rows this rank gets. The ranks of a context-parallel group get the same."""
    dp_size: int
    cp_rank: int
    """Which part of each of those rows this rank computes."""
    cp_size: int
    weights: DeviceMesh
    """All ranks, as FSDP shards over them: [shard], or [replicate, shard]."""
    cp_group: dist.ProcessGroup | None
    """The ranks that share this rank's rows, if there are others."""

    @property
    def device(self) -> torch.device:
        """Where this rank computes, which with CPU offload is not where its parameters lie."""
        if self.weights.device_type == "cuda":
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device(self.weights.device_type)


def shard_degree(world: int, replicate: int, shard: int, context: int) -> int:
    """Checks the degrees against the number of ranks. A `shard` of -1 takes those left over."""
    degrees = (
        f"parallelism.data_parallel_replicate_degree = {replicate}, data_parallel_shard_degree = {shard} "
        f"and context_parallel_degree = {context}"
    )
    if replicate < 1 or context < 1 or (shard < 1 and shard != -1):
        raise UserError(f"{degrees} must be at least 1. Only the shard degree may be -1.")
    if shard == -1:
        shard = world // (replicate * context)
    if replicate * shard * context != world:
        raise UserError(f"{degrees} do not multiply to the {world} processes. Change them, or the processes.")
    return shard


def build_mesh(device_type: str, replicate: int = 1, shard: int = -1, context: int = 1) -> Mesh:
    """Arranges the ranks of the default process group."""
    world = dist.get_world_size()
    rank = dist.get_rank()
    shard = shard_degree(world, replicate, shard, context)
    # Weights are sharded over context-parallel ranks too, and their gradients summed with the rest.
    if replicate == 1:
        weights = init_device_mesh(device_type, (world,), mesh_dim_names=("shard",))
    else:
        shape = (replicate, shard * context)
        weights = init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))
    cp_group = dist.new_subgroups(context)[0] if context > 1 else None
    return Mesh(rank // context, world // context, rank % context, context, weights, cp_group)


# Context parallelism as in Ulysses: by exchanging heads for sequence.
#
# Outside attention a rank holds all heads of its part of a row. Inside, it holds its share of the heads
# of the whole row, so masks need no change and the work is even whatever the documents' lengths.


def check_row_length(length: int, cp_size: int, name: str = "the row length (seq_len)") -> None:
    if length % cp_size:
        raise UserError(
            f"parallelism.context_parallel_degree = {cp_size} must divide {name}, which is {length}."
        )


def cut(x_BT: Tensor, mesh: Mesh) -> Tensor:
    """This rank's part of each row."""
    check_row_length(x_BT.shape[1], mesh.cp_size)
    return x_BT.chunk(mesh.cp_size, dim=1)[mesh.cp_rank]


def join(x_BT: Tensor, mesh: Mesh) -> Tensor:
    """Whole rows from every rank's part. No gradient flows through it."""
    if mesh.cp_group is None:
        return x_BT
    x_BT = x_BT.contiguous()
    parts = [torch.empty_like(x_BT) for _ in range(mesh.cp_size)]
    dist.all_gather(parts, x_BT, group=mesh.cp_group)
    return torch.cat(parts, dim=1)


def row_split(mesh: Mesh) -> RowSplit:
    def exchange(x: Tensor, split: int, join: int) -> Tensor:
        """Sends each rank a part along one dimension, and joins what arrives along another."""
        outgoing = x.unflatten(split, (ranks, -1)).movedim(split, 0).contiguous()
        return compat.all_to_all(outgoing, group).movedim(0, join).flatten(join, join + 1).contiguous()

    def over_whole_rows(attend: Attend) -> Attend:
        def attend_to_parts(
            q_BTHD: Tensor, k_BTHD: Tensor, v_BTHD: Tensor, *args: Any, **kwargs: Any
        ) -> Tensor:
            # Key and value heads are repeated until the ranks can share them out.
            if (copies := ranks // math.gcd(ranks, k_BTHD.shape[2])) > 1:
                k_BTHD, v_BTHD = (x.repeat_interleave(copies, dim=2) for x in (k_BTHD, v_BTHD))
            q, k, v = (exchange(x, split=2, join=1) for x in (q_BTHD, k_BTHD, v_BTHD))
            if kwargs.get("sinks_H") is not None:
                kwargs["sinks_H"] = kwargs["sinks_H"].chunk(ranks)[own]
            return exchange(attend(q, k, v, *args, **kwargs), split=1, join=2)

        return attend_to_parts

    group = mesh.cp_group
    ranks = mesh.cp_size
    own = mesh.cp_rank
    return RowSplit(ranks, lambda x: cut(x, mesh), over_whole_rows)
