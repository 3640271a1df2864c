"""Draws a lane's pieces from its sources, so that each gives its share of the tokens."""

from collections import deque
from concurrent.futures import Executor

from torchtitan_packing.data.packing.pieces import Piece, fetch
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.stream.feed import Feed
from torchtitan_packing.data.stream.state import LaneState


class Mixer:
    """The source furthest behind its share gives the next piece, so none is ever off by more than a row."""

    def __init__(self, recipe: Recipe, lane: int, state: LaneState, pool: Executor) -> None:
        rests = [feed.rest for feed in state.feeds if feed.rest]
        pieces = fetch([*rests, *state.carried], recipe, state.outdated)
        rest_of = {rest.source: pieces.get(rest) for rest in rests}
        self.carried = deque(pieces[pointer] for pointer in state.carried if pointer in pieces)
        self._feeds = [
            Feed(recipe, i, lane, feed, rest_of.get(i), pool) for i, feed in enumerate(state.feeds)
        ]
        self.is_mix = len(self._feeds) > 1
        self._running = list(zip(self._feeds, recipe.shares))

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
            behind = min(self._running, key=lambda entry: entry[0].taken / entry[1])
            if taken := behind[0].take(limit):
                return taken
            if not behind[0].next_epoch():
                self._running.remove(behind)
        return None

    def next_epoch(self) -> bool:
        """Whether anything follows a None from `take`."""
        return not self.is_mix and self._feeds[0].next_epoch()
