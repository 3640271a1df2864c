"""Muon for weights that FSDP2 has sharded by rows. Each matrix is orthogonalized once, on one rank.

The update is that of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, which takes neither shards nor
stacked experts.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan_packing.model.shards import local_rows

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
            gradient = _local(weight.grad)
            momentum = _local(self.state[weight]["momentum_buffer"])
            gradient.lerp_(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)  # Nesterov's look-ahead
        _orthogonalize_sharded([weight.grad for weight in weights])
        for weight in weights:
            rate = group["lr"] * _ADAMW_RMS * max(weight.shape[-2:]) ** 0.5
            _local(weight).mul_(1 - group["lr"] * group["weight_decay"]).sub_(_local(weight.grad), alpha=rate)
            weight.grad = None  # AdamW passes over a weight that has no gradient.


def _local(tensor: Tensor) -> Tensor:
    return local_rows(tensor)[0]


def _working_copy(tensor: Tensor) -> Tensor:
    """This rank's rows on the device that computes: in bfloat16 on a GPU, and in float32 on a CPU."""
    device = tensor.device_mesh.device_type if isinstance(tensor, DTensor) else tensor.device.type
    return _local(tensor).to(device, torch.float32 if device == "cpu" else torch.bfloat16)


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


def _orthogonalize_sharded(updates: list[Tensor]) -> None:
    """Works in place. HSDP's replicas hold the same updates, so each takes a share and sends it to the others."""
    mesh = updates[0].device_mesh if updates and isinstance(updates[0], DTensor) else None
    shards = mesh.size(mesh.ndim - 1) if mesh else 1
    replicas, replica = (mesh.size(0), mesh.get_local_rank(0)) if mesh and mesh.ndim == 2 else (1, 0)
    updates = sorted(updates, key=Tensor.numel)  # Ranks that work at the same time then finish together.
    split = []
    for update in updates[replica::replicas]:
        if update.ndim == 2 and shards > 1:
            split.append(update)
        else:  # Stacked experts are sharded by expert, so this rank holds whole matrices.
            _local(update).copy_(orthogonalized(_working_copy(update)))
    if mesh is None:
        return
    for first in range(0, len(split), shards):
        _orthogonalize_on_owners(split[first : first + shards], mesh.get_group(mesh.ndim - 1))
    if replicas > 1:
        for number, update in enumerate(updates):
            rows = _working_copy(update)
            dist.broadcast(rows, group=mesh.get_group(0), group_src=number % replicas)
            _local(update).copy_(rows)


def _orthogonalize_on_owners(matrices: list[Tensor], group: dist.ProcessGroup) -> None:
    """Rank `i` of the group gathers matrix `i`, orthogonalizes it, and gives each rank its rows back."""
    rank = group.rank()
    ranks = group.size()

    def shard_sizes(matrix: Tensor) -> list[int]:
        rows = len(matrix)
        most = -(-len(matrix) // ranks)
        return [min(max(rows - other * most, 0), most) * matrix.shape[1] for other in range(ranks)]

    sent = [_local(matrix).numel() for matrix in matrices] + [0] * (ranks - len(matrices))
    received = shard_sizes(matrices[rank]) if rank < len(matrices) else [0] * ranks
    parts = torch.cat([_working_copy(matrix).flatten() for matrix in matrices])
    whole = parts.new_empty(sum(received))
    dist.all_to_all_single(whole, parts, received, sent, group)
    if rank < len(matrices):
        whole = orthogonalized(whole.view(matrices[rank].shape)).flatten()
    dist.all_to_all_single(parts, whole, sent, received, group)
    for matrix, part in zip(matrices, parts.split(sent)):
        _local(matrix).copy_(part.view_as(_local(matrix)))
