"""How many lanes the streamed data gets, and which rows of a step, and so which lanes, a rank reads.

More lanes spread the tokenizing over more ranks. But the rows do not depend on the ranks, so a lone rank must
hold all lanes at once, and reads a file once for each lane that has a part of it.
"""

import math
from collections.abc import Sequence

from torchtitan_packing.data.order.state import Stage
from torchtitan_packing.data.sources.records import Shard
from torchtitan_packing.data.sources.source import FileShard, LoaderShard, Source

LEAST_LANE_SIZE = 1 << 23
"""In bytes of text, or in tokens of a store. Smaller lanes would differ too much in their numbers of rows."""

_MOST_LANES = 128
_MOST_MEGABYTES = 1024
_CHUNK_TOKENS = 1 << 20

# The cost of reading a byte for one more lane, where 1 is what a lone rank may lose in all.
_PLAIN_COST = 0.3
_PACKED_COST = 2.0

_BALANCED_RANKS = 8  # A rank looks up the cost of each row that they share, so more would slow large jobs.
_LONG_ROW = 4096
_BALANCED_RANKS_OF_OTHER_LANES = 4  # Each of them tokenizes the lanes of all, which pays only for long rows.


def choose_lanes(streams: Sequence[Source]) -> int:
    """The largest power of two that the sources' sizes, their files and a lone rank's memory allow."""
    # An iterable has no parts that could be read apart, and lanes of unknown size could not be made even.
    if any(isinstance(source.shards[0], LoaderShard) or source.size is None for source in streams):
        return 1
    size = sum(source.size or 0 for source in streams)
    weight = sum(source.config.weight for source in streams)
    # In each lane, a source holds its open files and a small block. Up to eight of them hold large blocks.
    lane_megabytes = len(streams) + 4 * min(len(streams), 8)

    def suits(lanes: int) -> bool:
        cost = sum(source.config.weight * _cost_of_splitting(source, lanes) for source in streams) / weight
        return cost <= 1 and lanes * LEAST_LANE_SIZE <= size and lanes * lane_megabytes <= _MOST_MEGABYTES

    lanes = _MOST_LANES
    while lanes > 1 and not suits(lanes):
        lanes //= 2
    return lanes


def _cost_of_splitting(source: Source, lanes: int) -> float:
    """A file or chunk that is larger than a lane's share is read whole by several lanes."""
    size = source.size or 1
    if source.stored:
        return _PLAIN_COST * max(lanes * min(_CHUNK_TOKENS / size, 1) - 1, 0)
    shares = ((shard, shard.size / size) for shard in source.shards)
    return sum(
        _cost_of_a_byte(shard) * share * (share * lanes - 1) for shard, share in shares if share * lanes > 1
    )


def _cost_of_a_byte(shard: Shard) -> float:
    """The lines of a plain local file are passed over with no need to fetch, unpack or parse them."""
    if not isinstance(shard, FileShard) or shard.format not in ("json", "text"):
        return _PACKED_COST
    return _PLAIN_COST if shard.file.is_local and not shard.file.compression else _PACKED_COST


def spread(number: int) -> float:
    """A place from 0 to 1: the number's bits, reversed behind the point. Any run of numbers is spread evenly."""
    return int(f"{number:b}"[::-1], 2) / 2 ** number.bit_length()


class RankShare:
    """One rank's part of each step. The ranks' parts together are always the step's rows.

    Ranks that are equal modulo `gcd(lanes, ranks)` are a group, which has lanes of its own. The group sorts its
    rows of a step by lane, and each rank takes an equal stretch, so it keeps to a few lanes on any number of
    ranks. With `balances`, a team of neighbours pools its stretches and deals those rows out by cost.
    """

    def __init__(self, stage: Stage, rank: int, ranks: int, balances: bool) -> None:
        is_long = balances and stage.seq_len > _LONG_ROW
        least_team = _BALANCED_RANKS_OF_OTHER_LANES if is_long else 1
        groups = math.gcd(stage.lanes or 1, ranks)
        groups //= math.gcd(groups, least_team)
        self._rank = rank
        self._ranks = ranks
        self._stage_lanes = stage.lanes
        self._neighbours = ranks // groups
        neighbour = rank // groups

        self.lanes = range(rank % groups, stage.lanes, groups)
        """Those of the rank's group. The rank reads no other."""

        # A step may have rows of only a run of lanes. In this order, a stretch has nearly the same ones in all.
        order = sorted(self.lanes, key=lambda lane: spread(lane // groups))
        self._places = {lane: place for place, lane in enumerate(order)}
        self.own_lanes = frozenset(
            lane
            for lane, place in self._places.items()
            if place * self._neighbours // len(order) == neighbour
        )
        """The lanes whose state this rank gives to a checkpoint. Each lane has one such rank."""

        self.shares_lanes = self._neighbours > 1
        """Whether other ranks take rows of its lanes too."""

        ranks_of_a_lane = self._neighbours // max(len(order), 1)
        team = min(max(ranks_of_a_lane, least_team), _BALANCED_RANKS) if balances else 1
        first = neighbour - neighbour % team
        self.team = range(first, min(first + team, self._neighbours))
        self.place_in_team = neighbour - first
        self._takes_turns = team == 1 and len(order) <= 1

    def team_rows(self, batch: range) -> Sequence[int]:
        """After a change of batch size, or if the lanes do not divide it, `batch` starts at any lane."""
        if self._takes_turns:
            return batch[(self._rank - batch.start) % self._ranks :: self._ranks]
        groups = self.lanes.step
        rows: Sequence[int] = batch[(self._rank - batch.start) % groups :: groups]
        if len(self.lanes) > 1 and len(self.team) < self._neighbours:
            rows = sorted(rows, key=lambda row: self._places[row % self._stage_lanes])
        start = len(rows) * self.team.start // self._neighbours
        stop = len(rows) * self.team.stop // self._neighbours
        return rows[start:stop]
