"""A lane's rows, a window at a time. Each strategy is a function from the mixer to a window's rows.

A stored state names a window by its start, so what a window holds must never change within a
`packing.version`: that binds the constants here, the packer, and the order of rows.
"""

import zlib
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from torchtitan_packing.data.packing.cut_answers import warn_of_cut_answers
from torchtitan_packing.data.packing.packer import pack, pack_window
from torchtitan_packing.data.packing.pieces import Piece, Pointer, Row, data_changed
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.stream.mixing import Mixer
from torchtitan_packing.data.stream.rules import rules
from torchtitan_packing.data.stream.shuffling import order_rows
from torchtitan_packing.data.stream.state import LaneState

MAX_CARRIES = 4
_MIX_CARRIED_ROWS = 3  # what is carried tends to be of one source, and would hold back its share
_MAX_PIECES = 1 << 18  # bounds a window's memory where documents are only a few tokens long
_MIN_RUNS = 16  # fewer runs of `group_rows` in a window would not be alike


@dataclass(frozen=True)
class Window:
    state: LaneState
    rows: list[Row]
    after: LaneState
    dropped: list[Pointer]
    """The documents that were read for it, and dropped as too long."""

    @property
    def end(self) -> int:
        return self.after.first_row


def _best_fit(mixer: Mixer, seq_len: int, count: int) -> list[Row]:
    pool: Row = []
    while mixer.carried and (piece := mixer.take(seq_len)):
        pool.append(piece)
    overdue = sum(piece.age >= MAX_CARRIES for piece in pool)  # they came first, so they lead the pool
    room = count * seq_len - sum(piece.length for piece in pool)
    # Even a window that carried pieces fill takes a new one, so that the data moves on.
    while piece := mixer.take(seq_len):
        pool.append(piece)
        room -= piece.length
        if room <= 0 or len(pool) >= _MAX_PIECES:
            break
    lengths = [piece.length for piece in pool]
    if piece is None:
        rows = pack(lengths, seq_len)
    else:
        rows, carried = pack_window(lengths, seq_len, overdue, _MIX_CARRIED_ROWS if mixer.is_mix else None)
        for document, start, length, age in map(pool.__getitem__, carried):
            mixer.carried.append(Piece(document, start, length, age + 1))
    return [[pool[i] for i in row] for row in rows]


def _wrapped(mixer: Mixer, seq_len: int, count: int) -> list[Row]:
    rows: list[Row] = []
    pieces = 0
    while len(rows) < count and pieces < _MAX_PIECES:
        row, room = [], seq_len
        while room and (piece := mixer.take(room)):
            row.append(piece)
            room -= piece.length
        rows += [row] if row else []
        pieces += len(row)
        if room:
            break
    return rows


def _one_a_row(mixer: Mixer, seq_len: int, count: int) -> list[Row]:
    rows: list[Row] = []
    while len(rows) < count and (piece := mixer.take(seq_len)):
        rows.append([piece])
    return rows


_STRATEGIES = {"bfd": _best_fit, "wrapped": _wrapped, "none": _one_a_row}


def _window_rows(recipe: Recipe) -> int:
    packing = recipe.packing
    longest = min(recipe.seq_len, rules(recipe).window_seq_len or recipe.seq_len)
    return max(
        packing.window_rows * longest // recipe.seq_len, _MIN_RUNS * packing.group_rows // packing.lanes, 1
    )


def _checksum(rows: list[Row], recipe: Recipe) -> int:
    pieces = [piece for row in rows for piece in row]
    numbers = [piece.length for piece in pieces]
    if rules(recipe).check_covers_records:
        numbers += [piece.document.file << 40 | piece.document.record for piece in pieces]
    return zlib.crc32(np.array(numbers, "<i8").tobytes())


def lane_windows(recipe: Recipe, lane: int, state: LaneState, pool: Executor) -> Iterator[Window]:
    """The windows from `state` on. The last window of finite data has no rows."""
    count, mixer = _window_rows(recipe), Mixer(recipe, lane, state, pool)
    while True:
        rows = _STRATEGIES[recipe.packing.strategy](mixer, recipe.seq_len, count)
        if not rows and mixer.next_epoch():
            continue
        check = _checksum(rows, recipe)
        if state.check not in (None, check):
            names = " or ".join(source.name for source in recipe.sources)
            if not state.outdated:
                raise data_changed(names)
            recipe.sources[0].notes.warn(
                "outdated",
                f"Some records of {names} give other tokens than in the release that saved the loader state. "
                "The data goes on from the same window of rows, so a few of its documents may come again, be cut "
                "short or wait for the next epoch.",
            )
        warn_of_cut_answers(rows, recipe)
        after = mixer.state(state.first_row + len(rows))
        ordered = order_rows(rows, recipe, lane, state.first_row)
        yield Window(replace(state, check=check), ordered, after, mixer.pop_dropped())
        if not rows:
            return
        state = after
