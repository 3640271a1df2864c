"""What the ranks agree on before a step: what all of them read, whether any must stop, and the data's state.

Figures are reduced on the CPU and never gathered, so a rank's work does not grow with the number of ranks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from torchtitan_packing.data.loader import Step, StepLoader
from torchtitan_packing.data.order.state import with_lanes
from torchtitan_packing.data.sources.records import Counts, as_numbers
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.distributed.mesh import Mesh
from torchtitan_packing.training.distributed.ranks import Ranks


@dataclass(frozen=True)
class BatchStats:
    """A global batch in figures. It is the same on every rank."""

    stop: bool
    has_data: bool
    """False once finite data has ended."""
    targets: int
    """Those of the separate documents, however many of them share a token."""
    weight: float
    """The sum of the targets' weights."""
    tokens: int
    flops: float
    slowest_flops: float
    """Those of the data-parallel rank that has the most."""
    seconds_waited: float
    """By the rank that waited longest for its data."""
    source_targets: list[int]
    source_tokens: list[int]
    source_epochs: list[int]

    @property
    def divisor(self) -> float:
        """What the summed loss is divided by. It may be below 1, and a step with no target has a loss of 0."""
        return self.weight or 1.0


@dataclass(frozen=True)
class BatchSource:
    """Draws a step on all ranks at once, so that they fail, stop and run out of data together."""

    ranks: Ranks
    mesh: Mesh
    spec: ModelSpec

    def draw(
        self, loader: StepLoader, sources: int, stop: bool, error: BaseException | None = None
    ) -> tuple[Step, BatchStats]:
        own: dict[str, Any] = dict.fromkeys(
            ("has_data", "targets", "weight", "tokens", "seconds_waited", "flops"), 0
        )
        own |= dict.fromkeys(("source_targets", "source_tokens", "source_epochs"), [0] * sources)
        try:
            step = next(loader)
        except (UserError, OSError) as mistake:
            error = mistake
        else:
            if self.mesh.cp_rank == 0:  # The other ranks of its group hold the same rows.
                own = {name: getattr(step, name) for name in own if name != "flops"}
                own["flops"] = sum(self._flops(inputs) for inputs, _ in step.batches)
        own |= {"failed": error is not None, "stop": stop}
        total, largest = reduce_by_name(own, self.ranks.group, (dist.ReduceOp.SUM, dist.ReduceOp.MAX))
        if total["failed"]:
            self.ranks.raise_first(error)
        return step, BatchStats(
            stop=bool(total["stop"]),
            has_data=bool(total["has_data"]),
            targets=int(total["targets"]),
            weight=float(total["weight"]),
            tokens=int(total["tokens"]),
            flops=float(total["flops"]),
            slowest_flops=float(largest["flops"]),
            seconds_waited=float(largest["seconds_waited"]),
            source_targets=total["source_targets"].long().tolist(),
            source_tokens=total["source_tokens"].long().tolist(),
            source_epochs=largest["source_epochs"].long().tolist(),
        )

    def counts(self, loader: StepLoader) -> list[Counts]:
        """What became of each source's records, on all ranks together."""
        own = [as_numbers(source) for source in loader.own_counts()]
        [total] = reduce_by_name({"counts": torch.tensor(own) * self._speaks}, self.ranks.group)
        return [Counts(*source) for source in total["counts"].long().tolist()]

    def whole_state(self, loader: StepLoader, own: dict[str, Any]) -> dict[str, Any]:
        """On rank 0, which writes it, the loader's state with the parts of all ranks."""
        if loader.has_whole_state:
            return own
        parts = self.ranks.gather_on_first(loader.own_part(own) if self._speaks else None)
        return with_lanes(own, filter(None, parts))

    def _flops(self, inputs: Mapping[str, torch.Tensor]) -> float:
        if "shared_lens" in inputs:  # The spec of a model that takes no trees need not have this parameter.
            return self.spec.flops(inputs["seq_lens"], inputs["shared_lens"])
        return self.spec.flops(inputs["seq_lens"])

    @property
    def _speaks(self) -> bool:
        """The other ranks of a context-parallel group hold the same rows."""
        return self.mesh.cp_rank == 0


def reduce_by_name(
    own: Mapping[str, Any], group: Any = None, operations: Sequence[Any] = (dist.ReduceOp.SUM,)
) -> list[dict[str, torch.Tensor]]:
    """Reduces named numbers, lists or tensors over the ranks, which must all have the same names and shapes.

    Each operation costs one collective and one host sync, and gives a dict of float64 tensors on the host.
    """
    values = {name: torch.as_tensor(own[name], dtype=torch.float64) for name in sorted(own)}
    copies = [torch.cat([value.flatten() for value in values.values()]) for _ in operations]
    for work in [dist.all_reduce(*pair, group, async_op=True) for pair in zip(copies, operations)]:
        work.wait()
    sizes = [value.numel() for value in values.values()]
    return [
        {name: part.view_as(values[name]) for name, part in zip(values, copy.cpu().split(sizes))}
        for copy in copies
    ]
