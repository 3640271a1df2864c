"""How the ranks are arranged: replicas of shards, with context-parallel neighbours innermost."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan_packing.errors import UserError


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


def build_mesh(device_type: str, replicate: int = 1, shard: int = -1, context: int = 1) -> Mesh:
    """Arranges the ranks of the default process group. A `shard` of -1 takes those left over."""
    world, rank = dist.get_world_size(), dist.get_rank()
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

    # Weights are sharded over context-parallel ranks too, and their gradients summed with the rest.
    if replicate == 1:
        weights = init_device_mesh(device_type, (world,), mesh_dim_names=("shard",))
    else:
        shape = (replicate, shard * context)
        weights = init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))
    cp_group = dist.new_subgroups(context)[0] if context > 1 else None
    return Mesh(rank // context, world // context, rank % context, context, weights, cp_group)
