"""`verify`'s timing of the back ends on the user's rows."""

import time
from collections.abc import Iterable
from itertools import islice

from torch import Tensor, nn
from torch.utils.data import default_collate

from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.distributed.mesh import Mesh
from torchtitan_packing.training.probe import observe

_MOST_BATCHES = 8
_ENOUGH_SECONDS = 2.0
# A smaller gain can be noise.
_WORTH_A_CHANGE = 1.1


class Race:
    """Owns the batches that every back end is timed on, and their times."""

    def __init__(self, rows: Iterable[tuple[dict[str, Tensor], Tensor]], batch_size: int) -> None:
        inputs = [row for row, _ in islice(rows, _MOST_BATCHES * batch_size)]
        starts = range(0, max(len(inputs) - batch_size + 1, 1), batch_size)
        self.batches = [default_collate(inputs[start : start + batch_size]) for start in starts if inputs]
        self.seconds: dict[str, float] = {}

    def run(self, backend: str, spec: ModelSpec, model: nn.Module, mesh: Mesh) -> str:
        """Times the forward and backward pass up to the loss, which is the same on every back end."""

        def timed(batch: dict[str, Tensor]) -> float:
            start = time.perf_counter()
            total = observe(spec, model, mesh, batch)[0].sum()
            total.backward()
            total.item()  # waits for all that the device has queued
            return time.perf_counter() - start

        if not self.batches:
            return "no row to time"
        timed(self.batches[0])  # compiles
        times = []
        for batch in self.batches:
            times.append(timed(batch))
            if not self.seconds and sum(times) > _ENOUGH_SECONDS:
                break
        del self.batches[len(times) :]
        self.seconds[backend] = sum(times) / len(times)
        return f"{1000 * self.seconds[backend]:,.1f} ms a batch"

    def advice(self, own: str) -> str:
        others = {backend: seconds for backend, seconds in self.seconds.items() if backend != own}
        if not others:
            return ""
        best = min(others, key=others.__getitem__)
        if own not in self.seconds:
            return f"Set model.attn_type = {best!r}."
        gain = self.seconds[own] / others[best]
        if gain > _WORTH_A_CHANGE:
            return f"Set model.attn_type = {best!r}: it is {gain:.1f} times as fast as {own}."
        return f"Keep model.attn_type: {own} is {1 / gain:.1f} times as fast as {best}."
