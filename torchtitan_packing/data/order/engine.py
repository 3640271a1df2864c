"""The row engine: row `g` of a data stage is a turn of one source, and that turn is a row of one block.

With only global sources, `Schedule` computes the turn of any row. A streamed source's rows are not known before
they are read, so with any of those the turns are picked one after another, and row `g` comes from lane `g % L`.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torchtitan_packing.data.documents.blocks import BATCHES_AHEAD
from torchtitan_packing.data.documents.transforms import CONVERSATION_RULES
from torchtitan_packing.data.order.dealing import rows_behind
from torchtitan_packing.data.order.feeds import GlobalFeed, OpenBlock, StreamFeed, block_tokens, paused
from torchtitan_packing.data.order.lanes import RankShare, spread
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.schedule import GROUPED_RUNS, Schedule, deal, sorted_strip
from torchtitan_packing.data.order.state import FeedState, LaneState, LoaderState, Stage
from torchtitan_packing.data.packing.reduction import record_scales
from torchtitan_packing.data.packing.rows import Row
from torchtitan_packing.data.sources.records import Counts
from torchtitan_packing.data.store.corpus import check_spans

Turn = tuple[int, int]
"""A source's number, and which of its rows in this stage is meant."""


class _Found(NamedTuple):
    source: int
    turn: int
    block: OpenBlock

    def cost(self) -> int:
        return self.block.row_index.cost(self.block.row_at(self.turn))

    def kind_and_cost(self, stage: Stage) -> tuple[int, int]:
        """A row changes places only with one of its own source, so that the sources keep their shares."""
        return self.source if stage.version > 3 else 0, self.cost()


_FAR_BEHIND_BLOCKS = 4
_MOST_TOKENS_AHEAD = 1 << 26
_LEAST_SORTED_ROWS = 64  # Each lane sorts its own rows. Of fewer, the lanes' nth cheapest would not be alike.
_GOLDEN = (5**0.5 - 1) / 2


def _rows_before(row: int, lane: int, lanes: int) -> int:
    """How many of the first `row` rows come from `lane`."""
    return (row - lane + lanes - 1) // lanes


class _Scheduled:
    """The turns of a stage whose sources are all global. A slot is a row's number before grouping by cost."""

    def __init__(self, stage: Stage, feeds: Sequence[GlobalFeed]) -> None:
        self._stage = stage
        self._feeds = feeds
        # Shares are of tokens, so a source whose rows are emptier gives more of them.
        weights = [
            max(round(source.share * 2**64) * feed.whole.rows // max(feed.whole.counts.tokens, 1), 1)
            for source, feed in zip(stage.sources, feeds)
        ]
        totals = None if stage.epochs is None else [feed.turns or 0 for feed in feeds]
        self.schedule = Schedule(weights, totals)
        self._slots: tuple[range, dict[int, int]] = range(0), {}

    def find(self, row: int) -> _Found | None:
        if self.schedule.rows is not None and row >= self.schedule.rows:
            return None
        return self._at_slot(self._slot(row) if self._stage.packing.group_rows else row)

    def consumed(self, rows: int) -> list[tuple[int, list[int]]]:
        """For each source, how many of its first turns are among the first `rows`, and which later ones."""
        first = self._group(rows).start if self._stage.packing.group_rows and self.find(rows) else rows
        others: list[list[int]] = [[] for _ in self._feeds]
        for source, turn, _ in filter(None, map(self.find, range(first, rows))):
            others[source].append(turn)
        return list(zip(self.schedule.given(first), others))

    def _at_slot(self, slot: int) -> _Found:
        source, turn = self.schedule[slot]
        block = self._feeds[source].block(turn)
        assert block
        return _Found(source, turn, block)

    def _slot(self, row: int) -> int:
        group, slots = self._slots
        if row not in group:
            group = self._group(row)
            slots = {}
            self._slots = group, slots
        if row not in slots:
            key = f"{self._stage.seed}/{self._stage.number}/runs/{group.start}"
            stage = self._stage
            slots |= sorted_strip(
                group,
                row,
                stage.packing.group_rows,
                GROUPED_RUNS,
                key,
                lambda n: self._at_slot(n).kind_and_cost(stage),
            )
        return slots[row]

    def _group(self, row: int) -> range:
        """The rows that are sorted by cost together. A lone source's epoch ends before its next begins."""
        size = GROUPED_RUNS * self._stage.packing.group_rows
        first = row - row % size
        is_mix = len(self._feeds) > 1
        limits = range(self.schedule.rows or first + size) if is_mix else self._at_slot(row).block.turns
        return range(max(first, limits.start), min(first + size, limits.stop))


class _Lane:
    """Picks one lane's turns in order. The next is from the source that is furthest behind its share of tokens.

    Of a global source's turns, lane `l` of `L` takes `l, l + L, ...`.
    """

    def __init__(self, stage: Stage, state: LaneState, feeds: list[GlobalFeed | StreamFeed]) -> None:
        self._stage = stage
        self._number = state.lane
        self._feeds = feeds
        self.row = state.row
        self._pending = deque(state.pending)
        self._turns = list(state.turns)
        self._due = list(state.due)
        if not self._turns:
            self._turns = [state.lane if isinstance(feed, GlobalFeed) else 0 for feed in feeds]
            # Staggered starts keep light sources from coming together, and lanes from moving in step.
            offset = spread(state.lane) if stage.version > 3 else state.lane / stage.lanes
            phases = ((0.5 + number * _GOLDEN + offset) % 1 for number in range(len(feeds)))
            self._due = sorted(
                (phase * stage.seq_len / stage.sources[n].share, n) for n, phase in enumerate(phases)
            )

    def state(self) -> LaneState:
        feeds = tuple(feed.state if isinstance(feed, StreamFeed) else None for feed in self._feeds)
        return LaneState(
            self._number, feeds, self.row, tuple(self._turns), tuple(self._due), tuple(self._pending)
        )

    def knows(self, index: int) -> bool:
        """Whether `find` would answer without reading further."""
        return index < self.row + len(self._pending) or not self._due

    def find(self, index: int, consumed: int) -> _Found | None:
        """The lane's row `index`. Its first `consumed` rows will not be asked for again."""
        while not self.knows(index):
            self.consume(consumed)
            self._pick_group()
        if index >= self.row + len(self._pending):
            return None
        return self._found(self._pending[index - self.row])

    def consume(self, rows: int) -> None:
        while self.row < rows and self._pending:
            self._pending.popleft()
            self.row += 1

    def _found(self, turn: Turn) -> _Found:
        block = self._block(*turn)
        assert block
        return _Found(*turn, block)

    def _block(self, source: int, turn: int) -> OpenBlock | None:
        feed = self._feeds[source]
        if isinstance(feed, GlobalFeed):
            return feed.block(turn)
        return feed.block(turn, partial(self._oldest_needed, source))

    def _oldest_needed(self, source: int) -> int:
        return min((turn for number, turn in self._pending if number == source), default=self._turns[source])

    def _pick_group(self) -> None:
        """Picks the rows that are sorted by cost together, or else one row. An error changes nothing."""
        stage = self._stage
        first = self.row + len(self._pending)
        run_rows = stage.packing.group_rows and max(stage.packing.group_rows // stage.lanes, 1)
        runs = GROUPED_RUNS
        if run_rows and stage.lanes > 1 and stage.version > 3:
            runs = max(runs, _LEAST_SORTED_ROWS // run_rows)
        size = runs * run_rows or 1
        turns = self._turns.copy()
        due = self._due.copy()
        picked = list[Turn]()
        epoch = None
        while due and len(picked) < size - first % size:
            time, source = due[0]
            if (block := self._block(source, turns[source])) is None:
                heapq.heappop(due)
                continue
            if len(turns) == 1 and epoch not in (None, block.state.epoch):
                break  # A lone source's epoch ends before its next begins.
            picked.append((source, turns[source]))
            epoch = block.state.epoch
            turns[source] += stage.lanes if isinstance(self._feeds[source], GlobalFeed) else 1
            heapq.heapreplace(due, (time + block.tokens_per_row / stage.sources[source].share, source))
        if run_rows:
            # All lanes use one key, so that a step's rows are of like cost in all of them.
            key = f"{stage.seed}/{stage.number}/runs/{first // size}"
            group = range(first, first + len(picked))
            slots: dict[int, int] = {}
            for row in group:
                if row not in slots:
                    slots |= sorted_strip(
                        group,
                        row,
                        run_rows,
                        runs,
                        key,
                        lambda n: self._found(picked[n - first]).kind_and_cost(stage),
                    )
            picked = [picked[slots[row] - first] for row in group]
        self._turns = turns
        self._due = due
        self._pending += picked


class RowEngine:
    """Gives the rows from `position` on. It opens a source, a lane or a thread only when a row needs it."""

    def __init__(self, data: OpenData, state: LoaderState) -> None:
        self.data = data
        self.stage = state.stage
        self.position = state.row
        self._saved = state
        self._lanes: dict[int, _Lane] = {}
        self._lane_states = dict(state.lanes)
        self._moved: set[int] = set()
        """The lanes that have been read since their entries in `_lane_states` were made."""

        self._scouts: dict[int, _Lane] = {}
        self._global: dict[int, GlobalFeed] | None = None
        self._scheduled: _Scheduled | None = None
        self._pools = ThreadPoolExecutor(1, "packing"), ThreadPoolExecutor(BATCHES_AHEAD, "tokenizing")

    def prepare(self) -> dict[int, GlobalFeed]:
        """Tokenizes and indexes the global sources, unless that has been done. Returns their feeds."""
        if self._global is None:
            sources = list(self.stage.sources)
            feeds = {
                n: GlobalFeed(self.data, self.stage, n)
                for n, saved in enumerate(sources)
                if saved.order == "global"
            }
            for number, feed in feeds.items():
                sources[number] = replace(
                    sources[number],
                    index_check=feed.whole.check,
                    token_sum=feed.token_sum,
                    rules=CONVERSATION_RULES,
                )
            if tuple(sources) != self.stage.sources:
                self.stage = replace(self.stage, sources=tuple(sources))
            self._scheduled = None if self.stage.lanes else _Scheduled(self.stage, list(feeds.values()))
            self._global = feeds
        return self._global

    def rows(self, numbers: Iterable[int]) -> list[Row]:
        """A row past the end of finite data, or of its lane, is empty."""
        return self._rows_of(list(map(self._find, numbers)))

    def rank_rows(self, batch: range, share: RankShare) -> list[Row]:
        """One rank's rows of a global batch."""
        found = list(map(self._find, share.team_rows(batch)))
        if len(share.team) > 1:
            costs = [row.cost() if row else self.stage.seq_len for row in found]
            found = [found[i] for i in deal(costs, len(share.team))[share.place_in_team]]
        return self._rows_of(found)

    def catch_up(self, lanes: Iterable[int]) -> None:
        """Brings lanes to `position`, past the rows that other ranks took."""
        for number in lanes:
            rows = _rows_before(self.position, number, self.stage.lanes)
            if rows > self._lane_states[number].row:
                self._lane(number).find(rows - 1, rows - 1)

    def has_rows_left(self, among: Iterable[int] | None = None) -> bool:
        """Whether any row from `position` on is not empty. With `among`, only the rows of those lanes count."""
        if not (lanes := self.stage.lanes):
            return self._find(self.position) is not None
        among = range(lanes) if among is None else among
        numbers = sorted(among, key=lambda number: number not in self._lanes)
        return any(self._has_row(number, _rows_before(self.position, number, lanes)) for number in numbers)

    def scout(self, rows: range) -> None:
        """Reads the lanes that give this rank no rows as far as `rows`, which `has_rows_left` is then spared."""
        for row in rows[-self.stage.lanes :]:
            index, number = divmod(row, self.stage.lanes)
            scout = self._scouts.get(number) or self._saved.lane(number)
            if number not in self._lanes and index >= scout.row:
                self._has_row(number, index)

    def state(self) -> LoaderState:
        for number in self._moved:
            lane = self._lanes[number]
            lane.consume(_rows_before(self.position, number, self.stage.lanes))
            self._lane_states[number] = lane.state()
        self._moved.clear()
        return LoaderState(self.stage, self.position, self._lane_states.copy())

    def counts(self, state: LoaderState) -> dict[int, list[Counts]]:
        """What became of each source's records in each lane. Lane 0 has one epoch of each global source."""

        def own(lane: int, number: int, feed: FeedState | None) -> Counts:
            if feed:
                return sum((block.counts for block in feed.begun), feed.counts)
            return Counts() if lane else self.prepare()[number].whole.counts

        lanes = state.lanes.values() or [LaneState(0, (None,) * len(self.stage.sources))]
        return {lane.lane: [own(lane.lane, *entry) for entry in enumerate(lane.feeds)] for lane in lanes}

    def paused(self) -> list[tuple[FeedState, ...]]:
        """Where each source stands, for the next stage. A streamed source has a state for each lane."""
        feeds = self.prepare()
        stage = self.stage
        if self._scheduled:
            return [(feeds[n].paused(*own),) for n, own in enumerate(self._scheduled.consumed(self.position))]
        lanes = [self._lane(number) for number in range(stage.lanes)]
        self.catch_up(range(stage.lanes))
        for number, lane in enumerate(lanes):
            lane.consume(_rows_before(self.position, number, stage.lanes))
        states = [lane.state() for lane in lanes]
        return [self._paused_source(number, states) for number in range(len(stage.sources))]

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)

    def _paused_source(self, number: int, lanes: list[LaneState]) -> tuple[FeedState, ...]:
        def split(lanes: list[LaneState], step: int) -> tuple[int, list[int]]:
            """The consumed turns of these lanes, as a number of first turns and the later ones."""
            pending = {turn for lane in lanes for source, turn in lane.pending if source == number}
            first = min([*pending, *(lane.turns[number] for lane in lanes)])
            picked = (turn for lane in lanes for turn in range(lane.turns[number] - step, first - 1, -step))
            return first, [turn for turn in picked if turn not in pending]

        if feed := self.prepare().get(number):
            return (feed.paused(*split(lanes, len(lanes))),)
        source = self.stage.sources[number]
        return tuple(paused(lane.feeds[number] or FeedState(), source, *split([lane], 1)) for lane in lanes)

    def _find(self, row: int) -> _Found | None:
        if self._global is None:
            self.prepare()
        if self._scheduled:
            return self._scheduled.find(row)
        index, lane = divmod(row, self.stage.lanes)
        return self._lane(lane).find(index, _rows_before(self.position, lane, self.stage.lanes))

    def _rows_of(self, found: list[_Found | None]) -> list[Row]:
        pieces = [row.block.row_index.spans(row.block.row_at(row.turn)) if row else ([], []) for row in found]
        check_spans([spans for spans, _ in pieces])
        rows = []
        is_by_record = self.data.loss_reduction == "record"
        for (spans, shared), row in zip(pieces, found):
            if row is None:
                rows.append(Row())
                continue
            scales = record_scales(spans, self.stage.sources[row.source].layout) if is_by_record else ()
            rows.append(Row(spans, row.source, row.block.state.epoch, scales, shared))
        return rows

    def _has_row(self, number: int, index: int) -> bool:
        lane = self._lanes.get(number)
        if not (lane and lane.knows(index)):
            # A copy looks ahead, so that the state does not depend on which ranks had to ask.
            lane = self._scouts.get(number) or self._new_lane(
                lane.state() if lane else self._saved.lane(number)
            )
            self._scouts[number] = lane
        return lane.find(index, index) is not None

    def _lane(self, number: int) -> _Lane:
        """The lane, for a caller that may move it."""
        if number not in self._lanes:
            saved = self._saved.lane(number)
            self._report_if_behind(saved)
            self._lanes[number] = self._new_lane(saved)
        self._moved.add(number)
        return self._lanes[number]

    def _report_if_behind(self, lane: LaneState) -> None:
        rows = rows_behind(self._saved, lane)
        has_ended = lane.turns and not lane.due
        if rows > _FAR_BEHIND_BLOCKS * self.stage.packing.window_rows and not has_ended:
            self.data.sources[0].notes.warn(
                "behind",
                f"The loader state was saved by a rank that did not read lane {lane.lane}, so {rows:,} rows of "
                "it, and of each such lane, are read again to find the place. The rows will be right. To resume "
                "at once, save merge_states of all ranks' states.",
            )

    def _new_lane(self, state: LaneState) -> _Lane:
        # To bound the memory of a rank with many lanes, its last ones make no block before it is needed.
        streams = (source for source in self.stage.sources if source.order == "stream")
        lanes = len(self._lanes) + len(self._scouts)
        tokens_ahead = lanes * sum(block_tokens(self.stage, source) for source in streams)
        pools = self._pools if tokens_ahead < _MOST_TOKENS_AHEAD else (None, self._pools[1])
        feeds = [
            StreamFeed(self.data, self.stage, number, state.lane, feed, pools)
            if feed
            else self.prepare()[number]
            for number, feed in enumerate(state.feeds)
        ]
        return _Lane(self.stage, state, feeds)
