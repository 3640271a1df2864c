"""Draws a lane's pieces from its sources, so that each gives its share of the tokens."""

import math
from collections import deque
from concurrent.futures import Executor

import numpy as np

from torchtitan_packing.data.packing.pieces import Piece, Pointer, fetch
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.stream.feed import Feed
from torchtitan_packing.data.stream.rules import rules
from torchtitan_packing.data.stream.state import LaneState


class Mixer:
    """The source furthest behind its share gives the next piece. One whose turn has not come reads nothing."""

    def __init__(self, recipe: Recipe, lane: int, state: LaneState, pool: Executor) -> None:
        pieces = fetch(state.pointers, recipe, state.outdated)
        self.carried = deque(pieces[pointer] for pointer in state.carried if pointer in pieces)
        self._feeds = [Feed(recipe, i, lane, feed, pieces, pool) for i, feed in enumerate(state.feeds)]
        self.is_mix = len(self._feeds) > 1
        self._by_tokens_owed, self._half_row = rules(recipe).mix_by_tokens_owed, recipe.seq_len // 2
        # A tie goes to the first, so each lane starts the list at another source.
        first = lane * len(self._feeds) // recipe.packing.lanes if self._by_tokens_owed else 0
        self._running = self._feeds[first:] + self._feeds[:first]
        self._leave_out_ended()

    def state(self, first_row: int) -> LaneState:
        carried = tuple(piece.pointer() for piece in self.carried)
        return LaneState(tuple(feed.state() for feed in self._feeds), carried, first_row)

    def take(self, limit: int) -> Piece | None:
        """The next piece of at most `limit` tokens, carried ones first, or None where a window must close.

        That is at the end of the data, and of a lone source's epoch: all of one epoch then comes before any
        of the next. In a mix, a small source's epochs would keep windows too small to fill their rows.
        """
        if self.carried:
            piece, rest = self.carried.popleft().cut(limit)
            if rest:
                self.carried.appendleft(rest)
            return piece
        if not self.is_mix:
            return self._feeds[0].take(limit)
        while self._running:
            behind = self._furthest_behind()
            if taken := self._running[behind].take(limit):
                self._taken[behind] += taken.length
                self._total += taken.length
                return taken
            if not self._running[behind].next_epoch():
                self._leave_out_ended()
        return None

    def next_epoch(self) -> bool:
        """Whether anything follows a None from `take`."""
        return not self.is_mix and self._feeds[0].next_epoch()

    def pop_dropped(self) -> list[Pointer]:
        """The documents that were dropped as too long since the last call."""
        return [feed.dropped.pop() for feed in self._feeds for _ in range(len(feed.dropped))]

    def _furthest_behind(self) -> int:
        if self._by_tokens_owed:
            # What is owed sums to nothing, so many light sources together cannot get ahead of a heavy one.
            return int((self._shares * (self._total + self._half_row) - self._taken).argmax())
        return int((self._taken / self._shares).argmin())

    def _leave_out_ended(self) -> None:
        self._running = [feed for feed in self._running if not feed.ended]
        self._total = sum(feed.taken for feed in self._running)
        self._taken = np.array([feed.taken for feed in self._running], np.float64)
        self._shares = np.array([feed.share for feed in self._running])
        if self._by_tokens_owed:
            self._shares /= math.fsum(self._shares)
