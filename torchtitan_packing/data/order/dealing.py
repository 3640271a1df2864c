"""Where a lane's epochs start. All lanes must deal an epoch alike, whenever each of them comes to it."""

from collections.abc import Sequence
from dataclasses import replace

from torchtitan_packing.data.order.state import FeedState, LaneState, LoaderState, Stage
from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.reading import Cursor, Hand, lane_share, shuffled_files
from torchtitan_packing.data.sources.source import Deal, Source

_MOST_LANES_OF_FULL_WIDTH = 16


def files_side_by_side(packing: PackingConfig) -> int:
    """In one lane. Many lanes mix many files anyway, and one rank may have to hold all of them open."""
    if not packing.shuffle:
        return 1
    lanes = max(packing.lanes or 1, _MOST_LANES_OF_FULL_WIDTH)
    return max(packing.shuffle_files * _MOST_LANES_OF_FULL_WIDTH // lanes, 1)


def epoch_cursor(
    stage: Stage, source: Source, epoch: int, lane: int | None, groups: slice = slice(None)
) -> Cursor:
    """The start of an epoch of one lane's files, or with `lane=None` of all files."""
    lane, lanes = (0, 1) if lane is None else (lane, stage.packing.lanes or 1)
    shuffle = stage.packing.shuffle
    if source.deal.first_epoch is not None and epoch >= source.deal.first_epoch:
        first, stop, _ = groups.indices(len(source.file_groups))
        hand = Hand(f"{stage.seed}/{epoch}/{lane}" if shuffle else None, lane, lanes, (first, stop))
        return Cursor(epoch, width=files_side_by_side(stage.packing), hand=hand)
    files = [file for group in source.file_groups[groups] for file in lane_share(group, lane, lanes, epoch)]
    if not shuffle:
        return Cursor(epoch, tuple(files))
    return Cursor(epoch, tuple(shuffled_files(files, stage.seed, epoch, lane)), stage.packing.shuffle_files)


def with_newest_files(feeds: Sequence[FeedState], stage: Stage, source: Source) -> tuple[FeedState, ...]:
    """The newest files join the epoch of the slowest lane. Epochs that a lane has not begun have them anyway.

    A lane reads its share of them for the epochs that it has begun at the end of its current one.
    """
    current = max(min(feed.next_epoch for feed in feeds) - 1, 0)
    joined = []
    for lane, feed in enumerate(feeds):
        # Lanes of endless data may be many epochs apart, and no lane is to repeat the new files that often.
        first = current if stage.epochs else max(current, feed.next_epoch - 2)
        epochs = range(first, feed.next_epoch)
        newest = (epoch_cursor(stage, source, epoch, lane, groups=slice(-1, None)) for epoch in epochs)
        joined.append(replace(feed, queued=(*feed.queued, *newest)))
    return tuple(joined)


def dealt_by_size(source: Source, feeds: Sequence[FeedState | None]) -> Source:
    """A stream that an earlier release began changes its deal at the first epoch that no lane has begun."""
    if source.deal.first_epoch is not None:
        return source
    return replace(source, deal=Deal(max(feed.next_epoch for feed in feeds if feed)))


def rows_behind(state: LoaderState, lane: LaneState) -> int:
    """The rows of a lane that the run has consumed, and that the ranks which saved the state had not read."""
    return len(range(lane.lane, state.row, state.stage.lanes)) - lane.row - len(lane.pending)


def is_merged(state: LoaderState) -> bool:
    """Whether the state shows where every lane stands, and every rank is sure to have loaded the same one.

    No rank among several reads the last rows of two lanes, unless rows are picked ahead in groups.
    """
    lanes = state.lanes.values()
    is_telling = len(lanes) == state.stage.lanes > 1 and not state.stage.packing.group_rows
    return is_telling and all(rows_behind(state, lane) <= 0 for lane in lanes)
