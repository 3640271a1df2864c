"""Adapts a `StepLoader` to the way that torchtitan reads batches and saves a loader."""

import logging
import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from torchtitan_packing.data import unweighted
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.migrate.torchtitan import dataset_states
from torchtitan_packing.data.open import SourceOpener
from torchtitan_packing.data.order.state import with_lanes
from torchtitan_packing.data.packing.rows import Tensors
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.checkpoint.folder import unpickle
from torchtitan_packing.training.distributed.ranks import Ranks

logger = logging.getLogger(__name__)

# A distributed checkpoint restores only the keys of its template. These are the ones that torchtitan
# 0.2.2's own loader writes at any world size, so its checkpoints load too.
_STATE = "dp_rank_0"
_RANKS = "world_size"


class Microbatches:
    """Yields one micro-batch at a time. All ranks must iterate together, and call `state_dict` together."""

    def __init__(self, steps: StepLoader, validates: bool = False) -> None:
        """Weights are refused, except in a loader that `validates`, where each target counts once."""
        unweighted.check_settings(steps.dataset.data)
        self._validates = validates
        self._steps = steps
        self._pending: deque[Tensors] = deque()
        self._ranks = steps.dataset.dp_world_size
        self._group = _group_of(self._ranks)

    def __iter__(self) -> Iterator[Any]:
        """Ends on all ranks at once. A step with no target is passed over: torchtitan would divide by 0."""
        while True:
            while self._pending:
                yield self._pending.popleft()
            step = next(self._steps)
            for inputs, _ in step.batches:
                if self._validates:
                    inputs.pop("loss_weights", None)
                unweighted.check_batch(inputs)
            totals = torch.tensor([step.has_data, step.targets])
            if self._group is not None:
                dist.all_reduce(totals, group=self._group)
            has_data, targets = totals.tolist()
            if not has_data:
                return
            if targets:
                self._pending.extend(step.batches)
            else:
                logger.info("Passing over a batch that has no target on any rank.")

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of all ranks, so that it loads at any data-parallel degree."""
        if self._pending:
            raise UserError("The loader's state can be taken between steps, not between their micro-batches.")
        state = self._steps.state_dict()
        if not self._steps.has_whole_state and self._group is not None:
            parts: list[Any] = [None] * self._group.size()
            dist.all_gather_object(parts, self._steps.own_part(state), self._group)
            state = with_lanes(state, parts)
        return {_STATE: pickle.dumps({"dataset_state": state}), _RANKS: self._ranks}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not state_dict:
            return
        self._pending.clear()
        stored = unpickle(state_dict[_STATE])
        if "fingerprint" in stored.get("dataset_state", ()):
            return self._steps.load_state_dict(stored["dataset_state"])
        if state_dict[_RANKS] > 1:
            logger.warning("Each of torchtitan's ranks is taken to have read as far as its first one.")
        self._steps.load_torchtitan_state(dataset_states(stored) * state_dict[_RANKS])

    def close(self) -> None:
        self._steps.close()


def opener_of_ranks(dp_world_size: int) -> SourceOpener:
    """An opener with which only the first rank lists a dataset's files. All ranks must use it alike."""
    if (group := _group_of(dp_world_size)) is None:
        return SourceOpener()
    return SourceOpener(Ranks(group.rank(), group.size(), torch.device("cpu"), group).from_first)


def _group_of(dp_world_size: int) -> Any:
    # The fake backend of a dry run has no other process to ask.
    shared = dp_world_size > 1 and dist.is_initialized() and dist.get_backend() != "fake"
    return _host_group(dist.group.WORLD) if shared else None


@cache
def _host_group(world: dist.ProcessGroup) -> Any:
    """The ranks of `world` over gloo, where agreeing on a few numbers does not wait for the GPU."""
    return dist.new_group(backend="gloo")
