"""Deals the chunks of a store in a bucket to the lanes, and shuffles them, without a list of them.

Like `sources/hands.py`, this is part of the stored format.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torchtitan_packing.data.packing.permutation import Permutation
from torchtitan_packing.data.sources.hands import own_cuts
from torchtitan_packing.data.sources.reading import FileCursor, Hand
from torchtitan_packing.data.sources.records import Part


class _ChunksOfGroup:
    """One lane's share of the full chunks of some shards, and its cuts of the chunks that are left.

    The full chunks go round the lanes. Those of an incomplete last round are dealt by size, together with the
    last chunk of each part, which is short.
    """

    def __init__(self, shards: Sequence[Any], group: range, hand: Hand, epoch: int) -> None:
        self._shards = shards
        self._group = group
        self._lanes = hand.lanes
        self._seat = (hand.lane + epoch) % hand.lanes
        self._firsts = [0, *accumulate(len(shards[file].full_chunks) for file in group)]
        self._rounds = self._firsts[-1] // hand.lanes
        left = [self._full_chunk(number) for number in range(self._rounds * hand.lanes, self._firsts[-1])]
        left += [(file, chunk) for file in group for chunk in shards[file].short_chunks]
        sizes = tuple(max(shards[file].part.chunk_tokens(chunk), 1) for file, chunk in left)
        cuts = sorted(own_cuts(sizes, hand, epoch))
        self._cuts = [(left[cut.item][0], cut.part(left[cut.item][1])) for cut in cuts]

    def __len__(self) -> int:
        return self._rounds + len(self._cuts)

    def __getitem__(self, number: int) -> tuple[int, Part]:
        if number >= self._rounds:
            return self._cuts[number - self._rounds]
        file, chunk = self._full_chunk(number * self._lanes + self._seat)
        return file, Part(chunk=chunk)

    def _full_chunk(self, number: int) -> tuple[int, int]:
        """Its file, and its number in that file."""
        shard = bisect_right(self._firsts, number) - 1
        file = self._group[shard]
        return file, self._shards[file].full_chunks[number - self._firsts[shard]]


class ChunkHand(Sequence[FileCursor]):
    """A hand of a store in a bucket. A permutation orders it, so each entry is computed when it is needed."""

    def __init__(self, shards: Sequence[Any], groups: list[range], hand: Hand, epoch: int) -> None:
        self._shards = shards
        self._groups = [_ChunksOfGroup(self._shards, group, hand, epoch) for group in groups]
        self._firsts = [0, *accumulate(map(len, self._groups))]
        self._permutation = Permutation(len(self), hand.key)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, place: int) -> FileCursor:  # type: ignore[override]
        if place >= len(self):
            raise IndexError(place)
        number = self._permutation[place]
        group = bisect_right(self._firsts, number) - 1
        file, part = self._groups[group][number - self._firsts[group]]
        stored = self._shards[file].part
        return FileCursor(file, part, interval=stored.tokens // sum(stored.records))
