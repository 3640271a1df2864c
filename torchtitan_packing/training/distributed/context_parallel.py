"""Context parallelism as in Ulysses: by exchanging heads for sequence.

Outside attention a rank holds all heads of its part of a row. Inside, it holds its share of the heads
of the whole row, so masks need no change and the work is even whatever the documents' lengths.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.spec import Attend, RowSplit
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


def row_split(mesh: Mesh) -> RowSplit:
    def exchange(x: Tensor, split: int, join: int) -> Tensor:
        """Sends each rank a part along one dimension, and joins what arrives along another."""
        outgoing = x.unflatten(split, (ranks, -1)).movedim(split, 0).contiguous()
        return compat.all_to_all(outgoing, group).movedim(0, join).flatten(join, join + 1).contiguous()

    def over_whole_rows(attend: Attend) -> Attend:
        def attend_to_parts(
            q_BTHD: Tensor, k_BTHD: Tensor, v_BTHD: Tensor, *args: Any, **kwargs: Any
        ) -> Tensor:
            q, k, v = (exchange(x, split=2, join=1) for x in (q_BTHD, k_BTHD, v_BTHD))
            return exchange(attend(q, k, v, *args, **kwargs), split=1, join=2)

        return attend_to_parts

    group, ranks = mesh.cp_group, mesh.cp_size
    return RowSplit(ranks, lambda x: cut(x, mesh), over_whole_rows)
