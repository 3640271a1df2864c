"""A feed numbers one source's rows in the order in which they come. Its `k`th row in a stage is its turn `k`.

A feed is a sequence of blocks, and each block's rows come in the order of a permutation. In global order every
block is the whole source, and any turn can be computed. In stream order, blocks are read one after another.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import replace
from typing import NamedTuple

from torchtitan_packing.data.documents.blocks import Block, BlockReader
from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.documents.transforms import CONVERSATION_RULES, may_give_other_tokens
from torchtitan_packing.data.order.dealing import epoch_cursor
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.state import (
    BlockState,
    FeedState,
    SourceState,
    Stage,
    data_changed,
    note_other_tokens,
)
from torchtitan_packing.data.packing.layout import Layout
from torchtitan_packing.data.packing.permutation import Permutation
from torchtitan_packing.data.sources.reading import Cursor
from torchtitan_packing.data.sources.records import Counts
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.data.store.cache import whole_corpus
from torchtitan_packing.data.store.corpus import Corpus
from torchtitan_packing.data.store.index import Consumed, IndexedCorpus, RowIndex
from torchtitan_packing.errors import UserError

_FULL_SHARE = 1 / 8  # Sources with a smaller share have smaller blocks, so that a large mix stays small.
_LEAST_BLOCK_ROWS = 64
_LONGEST_ROW = 8192  # Blocks of longer rows have fewer of them.
_LONGEST_ROW_OF_SMALL_LANES = 4096
_LEAST_LONG_ROWS = 32
_MOST_TARGETS_LOST = 0.01


class OpenBlock(NamedTuple):
    state: BlockState
    row_index: RowIndex
    permutation: Permutation
    skip: int
    """The rows at the permutation's start that an earlier stage has consumed."""

    turns: range
    tokens_per_row: float

    def row_at(self, turn: int) -> int:
        return self.permutation[self.skip + turn - self.turns.start]


def block_tokens(stage: Stage, source: SourceState) -> int:
    """A block has `packing.window_rows` rows, and fewer for a light source, for long rows and in many lanes."""

    def tokens(rows: int, longest_row: int) -> int:
        rows = max(int(rows * min(source.share / _FULL_SHARE, 1)), min(rows, _LEAST_BLOCK_ROWS))
        return rows * min(stage.seq_len, longest_row)

    whole = tokens(stage.packing.window_rows, _LONGEST_ROW)
    if source.order == "global" or not stage.has_small_lanes:
        return whole
    small = tokens(stage.packing.window_rows // 2, _LONGEST_ROW_OF_SMALL_LANES)
    return max(small, min(whole, _LEAST_LONG_ROWS * stage.seq_len))  # A block's last row is seldom full.


def _file_groups(source: SourceState) -> int:
    return len(source.joined) + 1 if source.order == "global" else 1


def _earlier_and_skip(block: BlockState, source: SourceState) -> tuple[tuple[Consumed, ...], int]:
    """A block whose layout has not changed keeps its rows. Otherwise what is left of it is packed again."""
    last = block.consumed[-1] if block.consumed else None
    if last and last == Consumed(source.layout, last.rows, (), _file_groups(source)):
        return block.consumed[:-1], last.rows
    return block.consumed, 0


def _open(block: BlockState, corpus: IndexedCorpus, source: SourceState, first_turn: int) -> OpenBlock:
    earlier, skip = _earlier_and_skip(block, source)
    index = corpus.index(source.layout, block.key, earlier)
    whole = corpus.index(source.layout)
    turns = range(first_turn, first_turn + max(index.rows - skip, 0))
    block = replace(block, rows=len(turns), counts=whole.counts if block.cursor else block.counts)
    tokens_per_row = whole.counts.tokens / max(whole.rows, 1)
    return OpenBlock(block, index, Permutation(index.rows, block.key), skip, turns, tokens_per_row)


def paused(feed: FeedState, source: SourceState, turns: int, others: Sequence[int]) -> FeedState:
    """Where a feed stands for the next stage, after this one has consumed its first `turns` and some `others`."""
    begun = []
    counts = feed.counts
    first = feed.first_turn
    for number, block in enumerate(feed.begun, 1):
        own = range(first, first + (block.rows or 0))
        first = own.stop
        earlier, skip = _earlier_and_skip(block, source)
        rows = min(max(turns - own.start, 0), len(own))
        places = tuple(sorted(skip + turn - own.start for turn in others if turn in own))
        if rows or places:
            consumed = Consumed(source.layout, skip + rows, places, _file_groups(source))
            block = replace(block, consumed=(*earlier, consumed))
        # The last block stays even if it is finished: reading goes on behind it, and new files join its epoch.
        is_finished = block.rows == rows + len(places) and (len(own) > 0 or own.stop <= turns)
        if is_finished and number < len(feed.begun):
            counts += block.counts
        else:
            begun.append(replace(block, rows=None))
    return replace(feed, begun=tuple(begun), first_turn=0, counts=counts)


class GlobalFeed:
    """Making one tokenizes and indexes the source, unless that has been done."""

    def __init__(self, data: OpenData, stage: Stage, number: int) -> None:
        source = data.sources[number]
        saved = stage.sources[number]
        self._saved = saved
        [self._start] = saved.feeds
        self._key = f"{stage.seed}/{stage.number}/{number}" if stage.packing.shuffle else None
        self.corpus = whole_corpus(
            source, data.tokenizer, data.vocab_size, stage.packing.seed, block_tokens(stage, saved)
        )
        self.whole = self.corpus.index(saved.layout)
        sums = [getattr(shard, "token_sum", None) for shard in self.corpus.corpus.shards]
        self.token_sum = None if None in sums else sum(filter(None, sums))
        pairs = (saved.index_check, self.whole.check), (saved.token_sum, self.token_sum)
        if any(then != now and None not in (then, now) for then, now in pairs):
            is_of_version_2 = saved.token_sum is None and not source.stored
            if not (is_of_version_2 or may_give_other_tokens(source, saved.rules)):
                raise data_changed(source.name)
            note_other_tokens(source.notes)
        if stage.epochs is None and not self.whole.rows:
            raise _no_documents(source, self.whole.counts)

        self._begun: list[OpenBlock] = []
        self._firsts = [0]
        for block in self._start.begun:
            self._begun.append(_open(block, self.corpus, saved, self._firsts[-1]))
            self._firsts.append(self._begun[-1].turns.stop)
        self.turns = None
        """All that it has, or None if the data repeats without end."""

        if stage.epochs is not None:
            self.turns = self._firsts[-1] + max(stage.epochs - self._start.next_epoch, 0) * self.whole.rows
        self._last: OpenBlock | None = None
        if saved.index_check is None:  # Otherwise the stage has passed this check before.
            _check_conversations(data, source, saved.layout, self.corpus.corpus)
        _report_losses(source, saved.layout, self.whole.counts)

    def block(self, turn: int) -> OpenBlock | None:
        if (last := self._last) and turn in last.turns:
            return last
        if self.turns is not None and turn >= self.turns:
            return None
        if turn < self._firsts[-1]:
            block = self._begun[bisect_right(self._firsts, turn) - 1]
        else:
            epochs, rest = divmod(turn - self._firsts[-1], self.whole.rows)
            epoch = self._start.next_epoch + epochs
            state = BlockState(epoch, self._key and f"{self._key}/{epoch}")
            block = _open(state, self.corpus, self._saved, turn - rest)
        self._last = block
        return block

    def paused(self, turns: int, others: Sequence[int]) -> FeedState:
        blocks: list[OpenBlock] = []
        turn = max(turns - 1, 0)
        end = max(turns, max(others, default=-1) + 1, self._firsts[-1])
        while turn < end and (block := self.block(turn)):
            blocks.append(block)
            turn = block.turns.stop
        if not blocks:
            return self._start
        next_epoch = max(self._start.next_epoch, blocks[-1].state.epoch + 1)
        feed = FeedState(tuple(block.state for block in blocks), (), next_epoch, blocks[0].turns.start)
        return paused(feed, self._saved, turns, others)


class StreamFeed:
    """One source as one lane reads it. It opens nothing before its first turn, and then works one block ahead."""

    def __init__(
        self,
        data: OpenData,
        stage: Stage,
        number: int,
        lane: int,
        state: FeedState,
        pools: tuple[Executor | None, Executor],
    ) -> None:
        self.state = state
        self._data = data
        self._stage = stage
        self._lane = lane
        self._source = data.sources[number]
        self._saved = stage.sources[number]
        self._encoder = Encoder(self._source, data.tokenizer, data.vocab_size, stage.packing.seed)
        self._key = f"{stage.seed}/{stage.number}/{number}/{lane}" if stage.packing.shuffle else None
        # A light source has too little work to be worth a hand-over between threads.
        is_light = self._saved.share < _FULL_SHARE
        self._packing_pool = None if is_light else pools[0]
        self._tokenizing_pool = None if is_light else pools[1]
        self._last_counts = Counts()
        self._open: list[OpenBlock] = []
        self._coming: Iterator[tuple[OpenBlock, FeedState]] | None = None
        self._next: Future[tuple[OpenBlock, FeedState] | None] | None = None
        self._read_ahead_at = 0

    def block(self, turn: int, oldest_needed: Callable[[], int]) -> OpenBlock | None:
        """The block that holds `turn`, or None at the end. Blocks before `oldest_needed` may be let go."""
        while not (self._open and turn < self._open[-1].turns.stop):
            if not self._open_next(oldest_needed()):
                return None
        if self._next is None and self._coming and self._packing_pool and turn >= self._read_ahead_at:
            self._next = self._packing_pool.submit(next, self._coming, None)
        return next(block for block in self._open if turn in block.turns)

    def _open_next(self, oldest_needed: int) -> bool:
        if self._coming is None:
            self._open = []
            self._coming = self._blocks(self.state)
        try:
            found = self._next.result() if self._next else next(self._coming, None)
        except BaseException:
            self._coming = None  # The next call starts again from the state, and meets the same error.
            raise
        finally:
            self._next = None
        if found is None:
            return False
        block, rest = found
        if not self._open:  # Any sooner, the second block would hold up the first blocks of other lanes.
            self._read_ahead_at = block.turns.start + len(block.turns) // 2
        counts = self.state.counts
        while self._open and self._open[0].turns.stop <= oldest_needed:
            counts += self._open.pop(0).state.counts
        self._open.append(block)
        begun = (*(kept.state for kept in self._open), *rest.begun)
        self.state = replace(rest, begun=begun, first_turn=self._open[0].turns.start, counts=counts)
        return True

    def _blocks(self, rest: FeedState) -> Iterator[tuple[OpenBlock, FeedState]]:
        """Each block, with the state of what comes after it."""
        turn = rest.first_turn
        reader = None
        epochs = self._stage.epochs or float("inf")
        while rest.begun:
            saved = rest.begun[0]
            rest = replace(rest, begun=rest.begun[1:])
            if saved.epoch >= epochs:  # A new stage has lowered them.
                return
            block, reader = reread(self._source, self._encoder, saved, self._tokenizing_pool)
            saved = replace(saved, crc=block.crc(), rules=CONVERSATION_RULES)
            yield (opened := self._opened(saved, block, turn)), rest
            turn = opened.turns.stop

        def read_on(reader: BlockReader) -> Iterator[tuple[OpenBlock, FeedState]]:
            nonlocal turn
            tokens = block_tokens(self._stage, self._saved)
            while (cursor := reader.cursor).epoch < epochs and (block := reader.take(tokens)):
                key = self._key and f"{self._key}/{turn}"
                state = BlockState(
                    cursor.epoch,
                    key,
                    cursor=cursor,
                    records=block.count,
                    crc=block.crc(),
                    rules=CONVERSATION_RULES,
                )
                yield (opened := self._opened(state, block, turn)), rest
                turn = opened.turns.stop

        if reader:
            yield from read_on(reader)
        while rest.queued and rest.queued[0].epoch < epochs:
            cursor = rest.queued[0]
            rest = replace(rest, queued=rest.queued[1:])
            yield from read_on(self._reader(cursor))
        while rest.next_epoch < epochs:
            epoch = rest.next_epoch
            rest = replace(rest, next_epoch=rest.next_epoch + 1)
            first = turn
            yield from read_on(self._reader(epoch_cursor(self._stage, self._source, epoch, self._lane)))
            if turn == first and self._stage.epochs is None and self._stage.lanes > 1:
                # Endless data must keep its share of every lane, so a lane that got nothing reads all of it.
                yield from read_on(self._reader(epoch_cursor(self._stage, self._source, epoch, None)))
            if turn == first and self._stage.epochs is None:
                raise _no_documents(self._source, self._last_counts)

    def _reader(self, cursor: Cursor) -> BlockReader:
        return BlockReader(self._source, self._encoder.block, cursor, self._tokenizing_pool)

    def _opened(self, state: BlockState, block: Block, turn: int) -> OpenBlock:
        corpus = IndexedCorpus(self._source, Corpus([block]), [range(1)], block.broken, None)
        opened = _open(state, corpus, self._saved, turn)
        self._last_counts = opened.state.counts
        if turn == 0:  # The first block stands for the source, so that a run is refused only at its start.
            _check_conversations(self._data, self._source, self._saved.layout, corpus.corpus)
        _report_losses(self._source, self._saved.layout, opened.state.counts)
        return opened


def reread(
    source: Source, encoder: Encoder, saved: BlockState, pool: Executor | None = None
) -> tuple[Block, BlockReader]:
    """A begun block, and the reader that goes on behind it."""
    assert saved.cursor
    reader = BlockReader(source, encoder.block, saved.cursor, pool)
    if (block := reader.take(records=saved.records)) is None:
        raise data_changed(source.name)
    if block.crc() != saved.crc:
        if not may_give_other_tokens(source, saved.rules):
            raise data_changed(source.name)
        note_other_tokens(source.notes)
    return block, reader


def _no_documents(source: Source, counts: Counts) -> UserError:
    held_out = f"{counts.held_out} are held out by validation.fraction, " if counts.held_out else ""
    return UserError(
        f"{source.name} has no document to train on: {counts.empty} records are empty or have no target, "
        f"{held_out}{counts.broken} are broken, and {counts.dropped} were dropped as longer than a row."
    )


def _report_losses(source: Source, layout: Layout, counts: Counts) -> None:
    """Says once for each source what the overflow policy costs it."""
    if counts.lost_tokens:
        kept = counts.tokens + counts.shared_tokens
        source.notes.warn(
            "overflow",
            f"{source.name} has documents that are longer than a row of {layout.seq_len}, and overflow is "
            f"{layout.overflow}: {counts.lost_tokens:,} tokens are lost, beside {kept:,} that are kept.",
        )


def _check_conversations(data: OpenData, source: Source, layout: Layout, corpus: Corpus) -> None:
    """Under `overflow = "auto"`, refuses a layout that would cut conversations, or lose much of them."""
    if layout.overflow != "auto" or not (longest := corpus.longest_conversation()):
        return
    if layout.strategy == "wrapped":
        problem = (
            f"{source.name} holds conversations, which packing.strategy = 'wrapped' would cut from their "
            "start. Set it to 'bfd', or accept the cuts with packing.overflow = 'split'."
        )
    else:
        parts = corpus.parts(range(len(corpus.shards)))
        long = (is_target for part in parts for _, is_target in corpus.conversations(part, layout.seq_len))
        if not (lost := sum(int(is_target[layout.seq_len :].sum()) for is_target in long)):
            return
        share = lost / corpus.count_targets()
        if share <= _MOST_TARGETS_LOST:
            return
        problem = (
            f"{source.name} has conversations that are longer than a row of {layout.seq_len} tokens, and "
            f"truncating them would lose {share:.1%} of its targets. A training.seq_len of {longest} fits "
            "them all. Or choose packing.overflow: 'truncate', 'drop', or 'split', which trains answers "
            "without the start of their conversation."
        )
    if not data.is_preview:
        raise UserError(problem)
    source.notes.warn("conversations", f"The trainer will refuse this: {problem}")
