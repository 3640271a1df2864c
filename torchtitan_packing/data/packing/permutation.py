"""A keyed permutation of `range(size)` that holds no table.

A Feistel network permutes the smallest square that covers the range. A result outside the range goes through
the network again (cycle walking), which is rare. Loader states name permutations by key, so they never change.
"""

import hashlib
import struct
from math import isqrt
from typing import TypeVar

import numpy as np

Numbers = TypeVar("Numbers", int, np.ndarray)

_MASK = 2**64 - 1


class Permutation:
    """With no key, it leaves every number in its place."""

    def __init__(self, size: int, key: str | None) -> None:
        self._size = size
        self._side = isqrt(max(size - 1, 0)) + 1
        self._keys = () if key is None else struct.unpack("<4Q", hashlib.sha256(key.encode()).digest())

    def __getitem__(self, place: int) -> int:
        side = self._side
        number = place
        while True:
            left, right = divmod(number, side)
            for key in self._keys:
                left, right = right, (left + _scrambled(right, key)) % side
            if (number := left * side + right) < self._size:
                return number

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """The inverse: where each of `numbers` comes."""
        side = self._side
        places = numbers.astype(np.uint64)
        walking = np.arange(len(numbers))
        while len(walking):
            left, right = np.divmod(places[walking], side)
            for key in reversed(self._keys):
                left, right = (right + side - _scrambled(left, key) % side) % side, left
            places[walking] = left * side + right
            walking = walking[places[walking] >= self._size]
        return places.astype(np.int64)


def _scrambled(numbers: Numbers, key: int) -> Numbers:
    mixed = (numbers ^ key) * 0x9E3779B97F4A7C15 & _MASK
    return ((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK) >> 24
