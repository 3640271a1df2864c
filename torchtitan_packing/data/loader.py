"""The trainer's loader: one rank's batches for a whole step, balanced and made ahead of time."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch

from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.data.order.lanes import RankShare
from torchtitan_packing.data.order.state import LoaderState
from torchtitan_packing.data.packing.rows import Row, Tensors
from torchtitan_packing.data.sources.reading import read_ahead
from torchtitan_packing.data.sources.records import Counts, total_counts
from torchtitan_packing.segments import IGNORE_INDEX

logger = logging.getLogger(__name__)

_CHUNK_TOKENS = 1 << 16  # for fewer, the hand-over between threads costs as much as the work


@dataclass
class Step:
    """One rank's part of a global batch."""

    batches: list[Tensors]
    """One for each accumulation step."""

    filled_rows: int
    """Rows that are not empty."""

    has_data: bool
    """Finite data has ended when no rank has any. A step can be empty before that, if it has only ended lanes."""

    targets: int
    """Those of the separate documents, however many of them share a token."""

    weight: float
    """The sum of the targets' weights, by which the loss is divided."""

    tokens: int
    """Input tokens that are not padding. A shared token counts once."""

    source_targets: list[int]
    source_tokens: list[int]
    source_epochs: list[int]
    """Counted from 1; 0 for a source that has no row here."""

    token_sources: list[torch.Tensor] | None = None
    """For each micro-batch, the number of each token's source. None with one source."""

    rows: Sequence[Row] = ()
    """The rows that the batches were made from."""

    seconds_waited: float = 0.0


class StepLoader:
    """Never ends: past the end of finite data it gives empty rows, and the ranks agree when to stop.

    Its state has only the lanes that its own rows may come from, so a checkpoint holds `merge_states` of all
    ranks' states. It works in threads, so `num_workers` changes nothing.

    `global_rows` may be fewer than the ranks' micro-batches hold. Empty rows then fill them up.
    """

    def __init__(
        self,
        dataset: HuggingFaceTextDataset,
        local_batch_size: int,
        accumulation: int = 1,
        *,
        global_rows: int | None = None,
        num_workers: int = 0,
        prefetch: int = 2,
        pin_memory: bool = False,
    ) -> None:
        self.dataset = dataset
        self._batch_size = local_batch_size
        self._prefetch = prefetch
        self._pin_memory = pin_memory
        self._own_rows = local_batch_size * accumulation
        self._global_rows = global_rows or self._own_rows * dataset.dp_world_size
        if num_workers:
            logger.info(
                "dataloader.num_workers has no effect: the loader tokenizes in threads, on all cores."
            )
        self._running: tuple[ThreadPoolExecutor, Iterator[tuple[Step, LoaderState]]] | None = None
        self._engine: RowEngine
        self._restart()

    def __iter__(self) -> "StepLoader":
        return self

    def __next__(self) -> Step:
        started = time.perf_counter()
        if self._running is None:
            self.prepare()  # in this thread, where Ctrl-C reaches it
            pool = ThreadPoolExecutor(1, "loading")
            own_tokens = self._own_rows * self.dataset.seq_len
            chunk = min(max(_CHUNK_TOKENS // own_tokens, 1), 8)
            steps = map(self._step, repeat(self._engine), repeat(self._share))
            # The first steps may each open new lanes, so a chunk of them would keep the very first waiting.
            first = read_ahead(islice(steps, len(self._share.lanes) // self._own_rows), pool, self._prefetch)
            self._running = pool, chain(first, read_ahead(steps, pool, self._prefetch, chunk))
        try:
            step, self._state = next(self._running[1])
        except BaseException:
            self.close()
            raise
        step.seconds_waited = time.perf_counter() - started
        return step

    def prepare(self) -> None:
        """Tokenizes and indexes the sources in global order, which the first step would otherwise wait for."""
        self._engine.prepare()
        self._state = replace(self._state, stage=self._engine.stage)

    def state_dict(self) -> dict[str, Any]:
        """The state after the last step that was taken, however far ahead the threads are."""
        return self._state.to_dict()

    def own_part(self, state_dict: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Of a state that this rank gave, its `own_lanes`. `with_lanes` joins the parts of all ranks."""
        return [lane for lane in state_dict["lanes"] if lane["lane"] in self._share.own_lanes]

    @property
    def has_whole_state(self) -> bool:
        """Whether every rank's state is that of all ranks."""
        return self._state.stage.lanes <= 1 or self.dataset.dp_world_size == 1

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.dataset.load_state_dict(state_dict)
        self._restart()

    def load_torchtitan_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.dataset.load_torchtitan_state(states)
        self._restart()

    def counts(self) -> dict[int, list[Counts]]:
        """For each of this rank's lanes and each source. `total_counts` joins those of all ranks."""
        return self._engine.counts(self._state)

    def own_counts(self) -> list[Counts]:
        """For each source, this rank's part of the sum over all ranks."""
        own = {lane: counts for lane, counts in self.counts().items() if lane in self._share.own_lanes}
        if not self._state.stage.lanes and self.dataset.dp_rank == 0:
            own = self.counts()
        return total_counts([own]) or [Counts()] * len(self.dataset.data.sources)

    def close(self) -> None:
        """Stops the threads. A later step starts them again."""
        if self._running:
            self._running[0].shutdown(wait=False, cancel_futures=True)
            self._engine.close()
            self._engine = RowEngine(self.dataset.data, self._state)
            self._running = None

    def _restart(self) -> None:
        self.close()
        state = self.dataset.state
        ranks = self.dataset.dp_world_size
        is_full = self._global_rows == self._own_rows * ranks
        balances = state.stage.packing.balance and is_full and self._own_rows > 1
        self._share = RankShare(state.stage, self.dataset.dp_rank, ranks, balances)
        lanes = {lane: state.lane(lane) for lane in self._share.lanes}
        self._state = LoaderState(state.stage, state.row, lanes)
        self._engine = RowEngine(self.dataset.data, self._state)

    def _step(self, engine: RowEngine, share: RankShare) -> tuple[Step, LoaderState]:
        data = engine.data
        batch = range(engine.position, engine.position + self._global_rows)
        rows = engine.rank_rows(batch, share)
        rows += [Row()] * (self._own_rows - len(rows))
        groups = [rows[at : at + self._batch_size] for at in range(0, len(rows), self._batch_size)]
        batches = [data.batch_tensors(group) for group in groups]
        sources = None
        if len(data.sources) > 1:
            sources = [
                torch.tensor([[row.source] for row in group]).repeat(1, data.seq_len) for group in groups
            ]
        if self._pin_memory:
            batches = [({k: v.pin_memory() for k, v in b.items()}, y.pin_memory()) for b, y in batches]
            sources = sources and [numbers.pin_memory() for numbers in sources]
        targets, weight = _count_targets(groups, batches, len(data.sources))
        tokens = [0] * len(data.sources)
        epochs = [0] * len(data.sources)
        for row in filter(None, rows):
            tokens[row.source] += sum(row.lengths)
            epochs[row.source] = max(epochs[row.source], row.epoch + 1)
        engine.position = batch.stop
        if share.shares_lanes:
            engine.catch_up(share.own_lanes)
        filled = sum(map(bool, rows))
        misses_lanes = len(batch) < engine.stage.lanes and data.epochs is not None
        has_data = filled > 0 or (misses_lanes and engine.has_rows_left(share.own_lanes))
        step = Step(
            batches,
            filled,
            has_data,
            sum(targets),
            weight,
            sum(tokens),
            targets,
            tokens,
            epochs,
            sources,
            rows,
        )
        return step, engine.state()


def _count_targets(groups: list[list[Row]], batches: list[Tensors], sources: int) -> tuple[list[int], float]:
    """Each source's targets, and the sum of all their weights."""
    targets = [0] * sources
    weight = 0.0
    for group, (inputs, labels) in zip(groups, batches):
        is_target_BT = labels.numpy() != IGNORE_INDEX
        count = int(np.count_nonzero(is_target_BT))
        if sources == 1:
            targets[0] += count
        else:  # Counting row by row is several times as fast as along an axis.
            for row, is_target_T in zip(group, is_target_BT):
                targets[row.source] += int(np.count_nonzero(is_target_T))
        for row in group:
            targets[row.source] += row.shared_targets
        weights = inputs.get("loss_weights")
        weight += count if weights is None else float(weights.numpy().sum(dtype=np.float64))
    return targets, weight
