"""Muon for weights that FSDP2 has sharded. Each matrix is orthogonalized once, on one rank.

The update is that of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, which takes neither shards nor
stacked experts.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from torchtitan_packing.model.shards import local_shard

MOMENTUM = 0.95
_ITERATIONS = 5
_COEFFICIENTS = 3.4445, -4.7750, 2.0315  # Keller Jordan's, which bring every singular value near 1.
_ADAMW_RMS = 0.2  # The typical size of AdamW's update, from "Muon is Scalable for LLM Training".


class Muon(torch.optim.AdamW):
    """Updates the parameter groups that have `muon=True` with Muon, and the others with AdamW."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("muon"):
                self._update(group)
        super().step()

    def _update(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        for weight in weights:
            gradient = local_shard(weight.grad)
            momentum = local_shard(self.state[weight]["momentum_buffer"])
            gradient.lerp_(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)  # Nesterov's look-ahead
        _orthogonalize_sharded([weight.grad for weight in weights])
        for weight in weights:
            rate = group["lr"] * _ADAMW_RMS * max(weight.shape[-2:]) ** 0.5
            local_shard(weight).mul_(1 - group["lr"] * group["weight_decay"])
            local_shard(weight).sub_(local_shard(weight.grad), alpha=rate)
            weight.grad = None  # AdamW passes over a weight that has no gradient.


def _working_copy(shard: Tensor, device: str) -> Tensor:
    """A shard on the device that computes: in bfloat16 on a GPU, and in float32 on a CPU."""
    return shard.to(device, torch.float32 if device == "cpu" else torch.bfloat16)


def orthogonalized(matrices: Tensor) -> Tensor:
    """Brings the singular values of a matrix, or of each in a stack, near 1 by Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalized(matrices.mT).mT
    a, b, c = _COEFFICIENTS
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.view(matrices.shape)


@dataclass(frozen=True)
class _SplitMatrix:
    """A matrix of `height` rows, of which this rank has a view of `rows`."""

    rows: Tensor
    height: int

    def shard_sizes(self, ranks: int) -> list[int]:
        most = -(-self.height // ranks)
        return [min(max(self.height - rank * most, 0), most) * self.rows.shape[1] for rank in range(ranks)]


def _split_matrices(update: Tensor) -> list[_SplitMatrix]:
    """The matrices of `update`, if the shards cut through them. One that is cut by columns is transposed."""
    if not isinstance(update, DTensor) or update.device_mesh.shape[-1] == 1:
        return []
    placement = update.placements[-1]
    if not isinstance(placement, Shard) or placement.dim < update.ndim - 2:
        return []
    shard = local_shard(update).movedim(placement.dim, -2)
    matrices = shard.unbind() if shard.ndim == 3 else [shard]
    return [_SplitMatrix(rows, update.shape[placement.dim]) for rows in matrices]


def _orthogonalize_sharded(updates: list[Tensor]) -> None:
    """Works in place. HSDP's replicas hold the same updates, so each takes a share and sends it to the others."""
    if not updates:
        return
    mesh = updates[0].device_mesh if isinstance(updates[0], DTensor) else None
    device = mesh.device_type if mesh else updates[0].device.type
    replicas, replica = (mesh.size(0), mesh.get_local_rank(0)) if mesh and mesh.ndim == 2 else (1, 0)
    # Ranks that work at the same time get matrices of like size, and finish together.
    updates = sorted(updates, key=lambda update: update.shape[-2:].numel())
    split = []
    for update in updates[replica::replicas]:
        if matrices := _split_matrices(update):
            split += matrices
        else:
            shard = local_shard(update)
            shard.copy_(orthogonalized(_working_copy(shard, device)))
    if mesh is None:
        return
    group = mesh.get_group(mesh.ndim - 1)
    for first in range(0, len(split), group.size()):
        _orthogonalize_on_owners(split[first : first + group.size()], group, device)
    if replicas > 1:
        for number, shard in enumerate(map(local_shard, updates)):
            sent = _working_copy(shard, device)
            dist.broadcast(sent, group=mesh.get_group(0), group_src=number % replicas)
            shard.copy_(sent)


def _orthogonalize_on_owners(matrices: list[_SplitMatrix], group: dist.ProcessGroup, device: str) -> None:
    """Rank `i` of the group gathers matrix `i`, orthogonalizes it, and gives each rank its rows back."""
    rank = group.rank()
    ranks = group.size()
    sent = [matrix.rows.numel() for matrix in matrices] + [0] * (ranks - len(matrices))
    received = matrices[rank].shard_sizes(ranks) if rank < len(matrices) else [0] * ranks
    parts = torch.cat([_working_copy(matrix.rows, device).flatten() for matrix in matrices])
    whole = parts.new_empty(sum(received))
    dist.all_to_all_single(whole, parts, received, sent, group)
    if rank < len(matrices):
        whole = orthogonalized(whole.view(matrices[rank].height, -1)).flatten()
    dist.all_to_all_single(parts, whole, sent, received, group)
    for matrix, part in zip(matrices, parts.split(sent)):
        matrix.rows.copy_(part.view_as(matrix.rows))
