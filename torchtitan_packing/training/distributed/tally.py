"""The one CPU-side collective of a step: what all ranks drew, and whether any must stop."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from torchtitan_packing.data.loader import Step, StepLoader
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.distributed.mesh import Mesh
from torchtitan_packing.training.distributed.ranks import Ranks


@dataclass(frozen=True)
class Tally:
    """A global batch in figures. It is the same on every rank."""

    stop: bool
    rows: int
    """Rows that are not empty. 0 means that the data has ended."""
    targets: int
    tokens: int
    flops: float
    slowest_flops: float
    """Those of the data-parallel rank that has the most."""
    seconds_waited: float
    """By the rank that waited longest for its data."""
    source_tokens: list[int]
    source_epochs: list[int]


@dataclass(frozen=True)
class BatchSource:
    """Draws a step on all ranks at once, so that they fail, stop and run out of data together."""

    ranks: Ranks
    mesh: Mesh
    spec: ModelSpec

    def draw(
        self, loader: StepLoader, sources: int, stop: bool, error: BaseException | None = None
    ) -> tuple[Step, Tally]:
        own = torch.zeros(7 + 2 * sources, dtype=torch.float64)
        try:
            step = next(loader)
        except (UserError, OSError) as mistake:
            error = mistake
        else:
            if self.mesh.cp_rank == 0:  # The other ranks of its group hold the same rows.
                flops = sum(self.spec.flops(inputs["seq_lens"]) for inputs, _ in step.batches)
                figures = [step.rows, step.targets, step.tokens, flops, step.seconds_waited]
                own[2:] = own.new_tensor(figures + step.source_tokens + step.source_epochs)
        own[0], own[1] = error is not None, stop
        table = own.new_empty(self.ranks.size, len(own))
        dist.all_gather(list(table), own, group=self.ranks.group)
        total, largest = table.sum(0).tolist(), table.amax(0).tolist()
        failed, stopping, rows, targets, tokens, flops = total[:6]
        if failed:
            self.ranks.raise_first(error)
        return step, Tally(
            stop=stopping > 0,
            rows=int(rows),
            targets=int(targets),
            tokens=int(tokens),
            flops=flops,
            slowest_flops=largest[5],
            seconds_waited=largest[6],
            source_tokens=[int(count) for count in total[7 : 7 + sources]],
            source_epochs=[int(epoch) for epoch in largest[7 + sources :]],
        )


def sum_over_ranks(values: torch.Tensor) -> list[float]:
    """One collective and one host sync, however many values there are."""
    total = values.detach().to(torch.float64, copy=True)
    dist.all_reduce(total)
    return total.tolist()
