"""A step's losses, added up on the device, so that reading all of them takes one host sync."""

from typing import Any

import torch
from torch import Tensor

from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.segments.lengths import upload
from torchtitan_packing.training.distributed.context_parallel import cut
from torchtitan_packing.training.distributed.mesh import Mesh
from torchtitan_packing.training.distributed.tally import sum_over_ranks
from torchtitan_packing.training.forward import Loss


class LossSums:
    """Owns the sums of one step: of its loss, of the auxiliary loss, and of each source's loss and targets."""

    def __init__(self, mesh: Mesh, sources: int) -> None:
        self._mesh, self._sources, self._has_aux = mesh, sources, False
        self._sums = torch.zeros(2 + 2 * sources, dtype=torch.float64, device=mesh.device)
        self._total, self._aux, self._losses, self._targets = self._sums.split([1, 1, sources, sources])

    def add(self, loss: Loss, labels_BT: Tensor, sources_BT: Tensor | None) -> None:
        """`labels_BT` and each token's source lie on the host."""
        self._total += loss.total.detach()
        if loss.aux is not None:
            self._aux += loss.aux.detach()
            self._has_aux = True
        if sources_BT is not None and loss.by_token is not None:
            sources_N, labels_N = (cut(x, self._mesh).flatten() for x in (sources_BT, labels_BT))
            self._losses.index_add_(0, upload(sources_N, self._mesh.device), loss.by_token.flatten().double())
            targets = torch.zeros(self._sources, dtype=torch.float64)
            targets.index_add_(0, sources_N, (labels_N != IGNORE_INDEX).double())
            self._targets += upload(targets, self._mesh.device)

    def means(self, targets: int) -> dict[str, Any]:
        """Over all ranks, which must all call it. A source with no target in the step has no loss."""
        total, aux, *rest = sum_over_ranks(self._sums)
        sources = (
            zip(rest[: self._sources], rest[self._sources :]) if self._sources > 1 else [(total, targets)]
        )
        return {
            "loss": total / max(targets, 1),
            **({"aux_loss": aux / max(targets, 1)} if self._has_aux else {}),
            "sources": [{"loss": loss / n if n else None, "targets": int(n)} for loss, n in sources],
        }
