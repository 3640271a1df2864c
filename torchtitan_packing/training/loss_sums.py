"""A step's losses, added up on the device, so that reading all of them takes one host sync."""

from typing import Any

import torch

from torchtitan_packing.training.distributed.tally import sum_over_ranks
from torchtitan_packing.training.forward import Loss


class LossSums:
    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)
        self._has_aux = False

    def add(self, loss: Loss) -> None:
        self._sums[0].add_(loss.total.detach())
        if loss.aux is not None:
            self._sums[1].add_(loss.aux.detach())
            self._has_aux = True

    def means(self, targets: int) -> dict[str, Any]:
        """Over all ranks, which must all call it."""
        loss, aux = (total / max(targets, 1) for total in sum_over_ranks(self._sums))
        return {"loss": loss} | ({"aux_loss": aux} if self._has_aux else {})
