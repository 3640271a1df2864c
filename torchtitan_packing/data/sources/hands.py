"""Deals a source to the lanes by size, and puts each lane's hand in order.

A loader state only names a hand, so what this module computes is part of the stored format and never changes.
The seed decides only the order within a hand: a new data stage may change it while the lanes are in different
epochs.
"""

import heapq
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

from torchtitan_packing.data.sources.amounts import deal_of
from torchtitan_packing.data.sources.reading import Cursor, FileCursor, Hand, read_batches, seeded
from torchtitan_packing.data.sources.records import Batch, Part
from torchtitan_packing.data.sources.source import Source

# The ratio of two Fibonacci numbers spreads the records of any cut evenly over even a short file.
_STEP = 1_134_903_170
_PERIOD = 1_836_311_903

# A cut takes runs of records, since neighbours may share prefixes. Many runs in each lane keep the lanes even.
_LONGEST_RUN = 64
_LEAST_RUNS = 128

_SLACK = 50  # A lane may be off its share by one part in this many, if that spares a cut.
_EPOCH_TIME = 1 << 48


class Cut(NamedTuple):
    """The share from `low` to `high` of an item, out of `_PERIOD`."""

    item: int
    low: int = 0
    high: int = _PERIOD
    run: int = 1

    @property
    def share(self) -> int:
        return self.high - self.low

    def part(self, chunk: int | None = None) -> Part:
        if self.share == _PERIOD:
            return Part(chunk=chunk)
        return Part(self.low, self.high, _PERIOD, _STEP, chunk, self.run)


def read_source(source: Source, cursor: Cursor) -> Iterator[tuple[Cursor, Batch]]:
    """`read_batches` for any cursor, with a hand or without."""
    yield from read_batches(source.shards, cursor, dealt_files(source, cursor))


def files_of(source: Source, cursor: Cursor) -> list[FileCursor]:
    """All that the cursor has yet to read."""
    return [*cursor.files, *dealt_files(source, cursor)[cursor.taken :]]


def dealt_files(source: Source, cursor: Cursor) -> Sequence[FileCursor]:
    """All of the cursor's hand, in the order in which the files are opened."""
    if (hand := cursor.hand) is None:
        return ()
    groups = source.file_groups[slice(*hand.groups)]
    if source.is_chunked and (hand.key or hand.lanes > 1):
        return cast(Any, source.shards[0]).chunk_hand(source.shards, groups, hand, cursor.epoch)
    if hand.key is None and hand.lanes == 1:
        return [FileCursor(file) for group in groups for file in group]
    deal = deal_of(source)
    # Files that joined the run together are dealt together, so that later ones move no file to another lane.
    cuts = []
    for group in groups:
        sizes = deal.sizes[group.start : group.stop]
        lane_size = sum(sizes) // hand.lanes
        for cut in own_cuts(sizes, hand, cursor.epoch):
            file = group[cut.item]
            run = _run(deal.sizes[file], deal.records[file], lane_size)
            cuts.append(cut._replace(item=file, run=run))
    if hand.key is None:
        return [FileCursor(cut.item, cut.part()) for cut in sorted(cuts)]
    return _ending_together(cuts, deal.sizes, deal.records, cursor.width, hand.key)


def _run(size: int, records: int, lane_size: int) -> int:
    """How many records of a file a lane takes at a time."""
    if records >= size:  # They could not be counted, and may be few.
        return 1
    return min(max(lane_size * records // (size * _LEAST_RUNS), 1), _LONGEST_RUN)


def own_cuts(sizes: tuple[int, ...], hand: Hand, epoch: int) -> list[Cut]:
    """The lanes change places in each epoch, so that errors in the sizes even out."""
    return _cuts_of_lanes(sizes, hand.lanes, epoch)[(hand.lane + epoch) % hand.lanes]


@lru_cache(64)  # One rank may read all lanes.
def _cuts_of_lanes(sizes: tuple[int, ...], lanes: int, epoch: int) -> list[list[Cut]]:
    """Gives all lanes the same amount. Every lane that has a cut of a file reads all of it, so cuts are few."""
    share = -(-sum(sizes) * _PERIOD // lanes)
    most = share + share // _SLACK
    cuts: list[list[Cut]] = [[] for _ in range(lanes)]
    loads = [(0, lane) for lane in range(lanes)]
    spare = []
    for item in _large_first(sizes, f"epoch {epoch}" if epoch else None):
        cut = Cut(item)
        # An item that is too large for one lane fills empty lanes first.
        while cut.share * sizes[item] > most and loads[0][0] == 0:
            edge = cut.low + share // sizes[item]
            cuts[loads[0][1]].append(cut._replace(high=edge))
            heapq.heapreplace(loads, (share, loads[0][1]))
            cut = cut._replace(low=edge)
        spare.append(cut)
    too_large = []
    for cut in sorted(spare, key=lambda cut: -(cut.share * sizes[cut.item]).bit_length()):
        load, lane = loads[0]
        if (load := load + cut.share * sizes[cut.item]) <= most:
            cuts[lane].append(cut)
            heapq.heapreplace(loads, (load, lane))
        else:
            too_large.append(cut)
    for lane, cut in _poured(too_large, sizes, sorted(loads), share):
        cuts[lane].append(cut)
    return cuts


def _poured(
    spare: list[Cut], sizes: Sequence[int], loads: list[tuple[int, int]], share: int
) -> Iterator[tuple[int, Cut]]:
    """Cuts `spare` so that it fills the emptiest lanes to one level, and as few of them as the slack allows."""
    total = sum(cut.share * sizes[cut.item] for cut in spare)
    for count, (load, _) in enumerate(loads, 1):
        total += load
        level = total // count
        next_load = loads[count][0] if count < len(loads) else share
        if level <= share + share // _SLACK and next_load >= min(level, share - share // _SLACK):
            break
    for number, (load, lane) in enumerate(loads[:count], 1):
        while spare and (load < level or number == count):
            cut = spare.pop()
            edge = cut.low + (level - load) // sizes[cut.item] + 1
            if edge < cut.high and number < count:
                spare.append(cut._replace(low=edge))
                cut = cut._replace(high=edge)
            load += cut.share * sizes[cut.item]
            yield lane, cut


def _large_first(sizes: Sequence[int], key: str | None) -> list[int]:
    """Items of about the same size come in a random order, so that the deal is another in each epoch."""
    return sorted(_shuffled(len(sizes), key), key=lambda item: -sizes[item].bit_length())


def _shuffled(count: int, key: str | None) -> list[int]:
    return seeded(key).permutation(count).tolist() if key else list(range(count))


def _ending_together(
    cuts: list[Cut], sizes: Sequence[int], records: Sequence[int], width: int, key: str
) -> list[FileCursor]:
    """Lays the cuts on `width` tracks, and gives each the rate at which its track lasts the whole epoch."""
    amounts = [cut.share * sizes[cut.item] for cut in cuts]
    loads = [(0, track) for track in range(width)]
    tracks = {}
    for number in _large_first(amounts, key):
        load, tracks[number] = loads[0]
        heapq.heapreplace(loads, (load + amounts[number], tracks[number]))
    totals = {track: load for load, track in loads}
    filled = [0] * width
    by_start = []
    for number in _shuffled(len(cuts), f"{key}/order"):
        cut = cuts[number]
        track = tracks[number]
        interval = _EPOCH_TIME * _PERIOD * sizes[cut.item] // (totals[track] * records[cut.item])
        entry = FileCursor(cut.item, cut.part(), interval=interval, wait=interval // 2)
        by_start.append((_EPOCH_TIME * filled[track] // totals[track], entry))
        filled[track] += amounts[number]
    return [entry for _, entry in sorted(by_start, key=lambda pair: pair[0])]
