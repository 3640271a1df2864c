"""Context parallelism by exchanging heads for sequence.

Outside attention a rank holds all heads of its part of a row. Inside, it holds its share of the heads
of the whole row, so masks need no change and the work is even whatever the documents' lengths.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.layers import Attention, InnerAttention
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.segments import Mask
from torchtitan_packing.training.distributed.mesh import Mesh


def check_row_length(length: int, mesh: Mesh, name: str = "the row length (seq_len)") -> None:
    if length % mesh.cp_size:
        raise UserError(
            f"parallelism.context_parallel_degree = {mesh.cp_size} must divide {name}, which is {length}."
        )


def cut(x_BT: Tensor, mesh: Mesh) -> Tensor:
    """This rank's part of each row."""
    check_row_length(x_BT.shape[1], mesh)
    return x_BT.chunk(mesh.cp_size, dim=1)[mesh.cp_rank]


def join(x_BT: Tensor, mesh: Mesh) -> Tensor:
    """Whole rows from every rank's part. No gradient flows through it."""
    if mesh.cp_group is None:
        return x_BT
    x_BT = x_BT.contiguous()
    parts = [torch.empty_like(x_BT) for _ in range(mesh.cp_size)]
    dist.all_gather(parts, x_BT, group=mesh.cp_group)
    return torch.cat(parts, dim=1)


def apply_context_parallel(model: Decoder, mesh: Mesh) -> None:
    """Makes `model` take whole rows, with their positions and masks, and give this rank's part of them."""
    if mesh.cp_group is None:
        return
    config = model.config
    if config.kv_heads % mesh.cp_size:
        raise UserError(
            f"parallelism.context_parallel_degree = {mesh.cp_size} must divide both model.n_heads = "
            f"{config.n_heads} and model.n_kv_heads = {config.kv_heads}."
        )
    for entry in (model.tok_embeddings, model.rope):
        entry.register_forward_pre_hook(lambda _, args: (cut(args[0], mesh),))
    for module in list(model.modules()):
        if isinstance(module, Attention):
            module.inner_attention = _WholeRowAttention(mesh.cp_group)


class _WholeRowAttention(InnerAttention):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group, self.ranks = group, group.size()

    def forward(self, q_BTHD: Tensor, k_BTHD: Tensor, v_BTHD: Tensor, mask: Mask | None) -> Tensor:
        q, k, v = (self._exchange(x, split=2, join=1) for x in (q_BTHD, k_BTHD, v_BTHD))
        return self._exchange(super().forward(q, k, v, mask), split=1, join=2)

    def _exchange(self, x: Tensor, split: int, join: int) -> Tensor:
        """Sends each rank a part along one dimension, and joins what arrives along another."""
        outgoing = x.unflatten(split, (self.ranks, -1)).movedim(split, 0).contiguous()
        incoming = compat.all_to_all(outgoing, self.group)
        return incoming.movedim(0, join).flatten(join, join + 1).contiguous()
