"""A keyed permutation of `range(size)`, whose tables grow only with the root of `size`.

A Feistel network permutes the smallest square that covers the range. A result outside the range goes through
the network again (cycle walking), which is rare. Loader states name permutations by key, so they never change.
"""

import hashlib
from array import array
from math import isqrt

import numpy as np


class Permutation:
    """With no key, it leaves every number in its place."""

    def __init__(self, size: int, key: str | None) -> None:
        self._size = size
        self._side = isqrt(max(size - 1, 0)) + 1
        keys = np.frombuffer(b"" if key is None else hashlib.sha256(key.encode()).digest(), "<u8")
        halves = np.arange(self._side, dtype=np.uint64)
        tables = (_scrambled(halves ^ keys[:, None]) % self._side).astype(np.uint32)
        self._rounds = [array("I", table.tobytes()) for table in tables]
        """What each round adds to one half of a number, by the other half."""

    def __getitem__(self, place: int) -> int:
        side = self._side
        number = place
        while True:
            left, right = divmod(number, side)
            for added in self._rounds:
                left, right = right, (left + added[right]) % side
            if (number := left * side + right) < self._size:
                return number

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """The inverse: where each of `numbers` comes."""
        side = self._side
        places = numbers.astype(np.int64)
        walking = np.arange(len(numbers))
        rounds = [np.asarray(table) for table in reversed(self._rounds)]
        while len(walking):
            left, right = np.divmod(places[walking], side)
            for added in rounds:
                left, right = (right - added[left]) % side, left
            places[walking] = left * side + right
            walking = walking[places[walking] >= self._size]
        return places


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """Products wrap around at 64 bits."""
    mixed = numbers * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> 32) * np.uint64(0xD6E8FEB86659FD93) >> 24
