"""The trainer's loader: one rank's batches for a whole step, balanced and made ahead of time."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.data.packing.balance import attention_cost, deal
from torchtitan_packing.data.packing.pieces import Row
from torchtitan_packing.data.packing.rows import Tensors, batch_tensors
from torchtitan_packing.data.sources.counts import Counts
from torchtitan_packing.data.sources.prefetch import read_ahead
from torchtitan_packing.data.stream.lanes import Stream
from torchtitan_packing.data.stream.state import StreamState, to_dict
from torchtitan_packing.errors import UserError
from torchtitan_packing.segments import IGNORE_INDEX

logger = logging.getLogger(__name__)

_CHUNK_TOKENS = 1 << 16  # for fewer, the hand-over between threads costs as much as the work


@dataclass
class Step:
    """One rank's part of a global batch."""

    batches: list[Tensors]
    """One for each accumulation step."""

    rows: int
    """Rows that are not empty. Finite data has ended when no rank has any."""

    targets: int
    tokens: int
    """Input tokens that are not padding."""

    source_tokens: list[int]
    source_epochs: list[int]
    """Counted from 1; 0 for a source that has no piece here."""

    seconds_waited: float = 0.0


_Lookahead = tuple[Step, StreamState, dict[int, list[Counts]]]


class StepLoader:
    """Never ends: past the end of finite data it gives empty rows, and the ranks agree when to stop.

    It opens only the lanes that its rows come from, and its state has only those. A checkpoint holds
    `merge_states` of all ranks' states. It works in threads, so `num_workers` changes nothing.
    """

    def __init__(
        self,
        dataset: HuggingFaceTextDataset,
        local_batch_size: int,
        accumulation: int = 1,
        *,
        num_workers: int = 0,
        prefetch: int = 2,
        pin_memory: bool = False,
    ) -> None:
        self.dataset = dataset
        self._batch_size, self._prefetch, self._pin_memory = local_batch_size, prefetch, pin_memory
        self._global_rows = local_batch_size * accumulation * dataset.dp_world_size
        lanes = dataset.recipe.packing.lanes
        if self._global_rows % lanes:
            raise UserError(
                f"The global batch of {self._global_rows} rows does not divide by packing.lanes = {lanes}. "
                "Set training.global_batch_size to a multiple of it."
            )
        if num_workers:
            logger.info(
                "dataloader.num_workers has no effect: the loader tokenizes in threads, on all cores."
            )
        # Ranks that are equal modulo this number read the same lanes.
        self.lane_groups = math.gcd(lanes, dataset.dp_world_size)
        self._lanes = range(dataset.dp_rank % self.lane_groups, lanes, self.lane_groups)
        self._running: tuple[Stream, ThreadPoolExecutor, Iterator[_Lookahead]] | None = None
        self._state: StreamState
        self._counts: dict[int, list[Counts]]
        self._restart()

    def __iter__(self) -> "StepLoader":
        return self

    def __next__(self) -> Step:
        started = time.perf_counter()
        if self._running is None:
            stream, pool = Stream(self.dataset.recipe, self._state.lanes), ThreadPoolExecutor(1, "loading")
            steps = (self._step(stream, first) for first in count(self._state.row, self._global_rows))
            own_tokens = self._global_rows // self.dataset.dp_world_size * self.dataset.seq_len
            chunk = min(max(_CHUNK_TOKENS // own_tokens, 1), 8)
            self._running = stream, pool, read_ahead(steps, pool, self._prefetch, chunk)
        try:
            step, self._state, self._counts = next(self._running[2])
        except BaseException:
            self.close()
            raise
        step.seconds_waited = time.perf_counter() - started
        return step

    def state_dict(self) -> dict[str, Any]:
        """The state after the last step that was taken, however far ahead the threads are."""
        return to_dict(self._state, self.dataset.fingerprint)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.dataset.load_lanes(state_dict, self._lanes)
        self._restart()

    def load_torchtitan_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.dataset.load_torchtitan_state(states)
        self._restart()

    def counts(self) -> dict[int, list[Counts]]:
        """For each of this rank's lanes and each source; `total_counts` joins those of all ranks."""
        return self._counts

    def close(self) -> None:
        if self._running:
            stream, pool, _ = self._running
            pool.shutdown(wait=False, cancel_futures=True)
            stream.close()
            self._running = None

    def _restart(self) -> None:
        self.close()
        state = self.dataset.state
        self._state = StreamState(state.row, {lane: state.lanes[lane] for lane in self._lanes})
        self._counts = {lane: [feed.counts for feed in s.feeds] for lane, s in self._state.lanes.items()}

    def _own_rows(self, stream: Stream, first: int) -> list[Row]:
        rank, ranks, recipe = self.dataset.dp_rank, self.dataset.dp_world_size, stream.recipe
        end = first + self._global_rows
        # After a change of batch size, a step need not start at lane 0. The rank keeps to its lanes.
        if not recipe.packing.balance or ranks == self.lane_groups:
            return [stream.row(g) for g in range(first + (rank - first) % ranks, end, ranks)]
        rows = [
            stream.row(g) for g in range(first + (rank - first) % self.lane_groups, end, self.lane_groups)
        ]
        rows_of_rank = deal([attention_cost(row, recipe.seq_len) for row in rows], ranks // self.lane_groups)
        return [rows[i] for i in rows_of_rank[rank // self.lane_groups]]

    def _step(self, stream: Stream, first: int) -> _Lookahead:
        rows, size = self._own_rows(stream, first), self._batch_size
        batches = [batch_tensors(rows[at : at + size], stream.recipe) for at in range(0, len(rows), size)]
        targets = sum(int(np.count_nonzero(labels.numpy() != IGNORE_INDEX)) for _, labels in batches)
        if self._pin_memory:
            batches = [({k: v.pin_memory() for k, v in b.items()}, y.pin_memory()) for b, y in batches]
        tokens, epochs = [0] * len(stream.recipe.sources), [0] * len(stream.recipe.sources)
        for document, _, length, _ in (piece for row in rows for piece in row):
            tokens[document.source] += length
            epochs[document.source] = max(epochs[document.source], document.epoch + 1)
        step = Step(batches, sum(map(bool, rows)), targets, sum(tokens), tokens, epochs)
        return step, StreamState(first + self._global_rows, stream.lanes), stream.counts()
