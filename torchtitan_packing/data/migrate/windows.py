"""Finds what a lane of an older state had read and not yet given.

Such a state names the start of a window of rows, and how many of them were consumed. So this module packs that
window once more by the older rules, of which there were two versions. It needs only the pieces' lengths.
"""

import math
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.state import FeedState, Stage, note_other_tokens
from torchtitan_packing.data.packing.packer import fewest_rows, in_arrival_order, pack
from torchtitan_packing.data.sources.reading import (
    Cursor,
    FileCursor,
    Leftover,
    lane_share,
    read_batches,
    seeded,
    shuffled_files,
)
from torchtitan_packing.data.sources.records import BrokenRecord, Counts, RecordPosition

_MOST_PIECES = 1 << 18
_MOST_CARRIED_PIECES = 2048
_MOST_CARRIES = 4
_MOST_EPOCHS_APART = 32


class _Piece(NamedTuple):
    """In the order of the stored pointers."""

    source: int
    epoch: int
    file: int
    record: int
    offset: int
    line: int
    start: int
    length: int
    age: int = 0
    document: int = 0

    def cut(self, limit: int) -> tuple["_Piece", "_Piece | None"]:
        if self.length <= limit:
            return self, None
        rest = self._replace(start=self.start + limit, length=self.length - limit)
        return self._replace(length=limit), rest


class _Feed:
    """One source in one lane, a piece at a time."""

    def __init__(
        self, data: OpenData, stage: Stage, rules: int, number: int, lane: int, saved: dict[str, Any]
    ) -> None:
        self._data = data
        self._stage = stage
        self._rules = rules
        self._number = number
        self._lane = lane
        self._source = data.sources[number]
        cursor = saved.get("cursor", {})
        self.taken = saved.get("taken", 0)
        self.ended = saved.get("ended", False)
        self.rest = _Piece(*saved["rest"]) if saved.get("rest") else None
        self.waiting = deque(_Piece(*pointer) for pointer in saved.get("waiting", ()))
        self.documents: deque[_Piece]
        self._records: Iterator[list[_Piece]]
        self.doubled = cursor.get("doubled", 0)
        start = self.epoch_start(cursor.get("epoch", 0), cursor.get("late", 0))
        by_number = {entry.file: entry for entry in start.files}
        opened = [
            by_number[file]._replace(position=RecordPosition(*at))
            for file, at in cursor.get("open_files", ())
        ]
        not_begun = start.files[cursor.get("files_begun", 0) :]
        self._start(replace(start, files=(*opened, *not_begun), skip=cursor.get("skip", 0)))
        self._taken_before_epoch = -1 if self.taken or cursor.get("files_begun") else 0
        if given := saved.get("nth", 0):  # documents of the record at the cursor
            self.documents = deque(next(self._records, [])[given:])

    def epoch_start(self, epoch: int, late: int = 0) -> Cursor:
        """The files of the last `late` stages that added any come last."""
        packing = self._stage.packing
        seed = self._stage.seed
        lanes = math.ceil(self._stage.lanes / 2**self.doubled)
        turn = seeded("lanes", seed, epoch).randint(lanes) if self._rules > 1 and epoch else 0
        shares = [lane_share(group, self._lane % lanes, lanes, turn) for group in self._source.file_groups]
        in_time = len(shares) - late
        files: list[FileCursor] = []
        for share in [sum(shares[:in_time], []), *shares[in_time:]]:
            files += shuffled_files(share, seed, epoch, self._lane) if packing.shuffle else share
        return Cursor(epoch, tuple(files), packing.shuffle_files if packing.shuffle else 1)

    def is_past_the_end(self, epoch: int) -> bool:
        return self._stage.epochs is not None and epoch >= self._stage.epochs

    def take(self, limit: int) -> _Piece | None:
        """None at the end of an epoch."""
        if (piece := self.rest or self._next_document()) is None:
            return None
        piece, self.rest = piece.cut(limit)
        self.taken += piece.length
        return piece

    def next_epoch(self) -> bool:
        self.ended = self.is_past_the_end(self.cursor.epoch + 1)
        if self._stage.epochs is None and self.taken == self._taken_before_epoch:
            self.ended = 2**self.doubled >= self._stage.lanes
            self.doubled += 1
        if not self.ended:
            self._start(self.epoch_start(self.cursor.epoch + 1))
        return not self.ended

    def _start(self, cursor: Cursor) -> None:
        self._taken_before_epoch = self.taken
        self.cursor = cursor
        self.documents = deque()
        is_over = self._rules > 1 and self.is_past_the_end(cursor.epoch)
        self._records = iter(()) if is_over else self._read(cursor)

    def _read(self, start: Cursor) -> Iterator[list[_Piece]]:
        """Each record's documents. `cursor` always stands behind the last record given."""
        encoder = self._data.encoder(self._source)
        for cursor, batch in read_batches(self._source.shards, start):
            for count, ((file, record), result) in enumerate(zip(batch, encoder.encode(batch)), 1):
                self.cursor = cursor.skipping(count)
                documents = () if isinstance(result, BrokenRecord) else result
                yield [
                    _Piece(self._number, start.epoch, file, *record[:3], 0, len(tokens.ids) - 1, document=i)
                    for i, tokens in enumerate(documents)
                ]

    def _next_document(self) -> _Piece | None:
        overflow = self._stage.sources[self._number].layout.overflow
        seq_len = self._stage.seq_len
        while True:
            if self.waiting and not self.is_past_the_end(self.waiting[0].epoch):
                piece = self.waiting.popleft()
            elif self.documents:
                piece = self.documents.popleft()
            elif (documents := next(self._records, None)) is None:
                return None
            else:
                self.documents = deque(documents)
                continue
            if piece.length <= seq_len or overflow in ("split", "error"):
                return piece
            if overflow == "truncate":
                return piece._replace(length=seq_len)


class _Lane:
    def __init__(self, data: OpenData, stage: Stage, rules: int, lane: int, saved: dict[str, Any]) -> None:
        self._stage = stage
        self._rules = rules
        self._lane = lane
        self._shares = data.shares
        self.feeds = [
            _Feed(data, stage, rules, number, lane, feed) for number, feed in enumerate(saved["feeds"])
        ]
        self._notes = data.sources[0].notes
        self.carried = deque(_Piece(*pointer) for pointer in saved.get("carried", ()))
        first = lane * len(self.feeds) // stage.lanes if rules > 1 else 0
        self._running = [
            n for n in [*range(first, len(self.feeds)), *range(first)] if not self.feeds[n].ended
        ]

    def catch_up(self, saved: dict[str, Any], consumed: int) -> list[_Piece]:
        """Packs windows until `consumed` rows are given. Returns the pieces that were read and not given."""
        first_row = saved.get("first_row", 0)
        check = saved.get("check")
        left = []
        while first_row < consumed and (rows := self._window()):
            if check not in (None, self._checksum(rows)):
                note_other_tokens(self._notes)
            left = [piece for row in self._shuffled(rows, first_row)[consumed - first_row :] for piece in row]
            first_row = first_row + len(rows)
            check = None
        return [*left, *self.carried]

    def _window(self) -> list[list[_Piece]]:
        """The rows of the next window, before they are shuffled. There are none at the end of the data."""
        packing = self._stage.packing
        seq_len = self._stage.seq_len
        longest = min(seq_len, 8192) if self._rules > 1 else seq_len
        count = max(packing.window_rows * longest // seq_len, 16 * packing.group_rows // self._stage.lanes, 1)
        while True:
            rows = self._best_fit(count) if packing.strategy == "bfd" else self._in_order(count)
            if rows or len(self.feeds) > 1 or not self.feeds[0].next_epoch():
                return rows

    def _shuffled(self, rows: list[list[_Piece]], first_row: int) -> list[list[_Piece]]:
        stage = self._stage
        packing = self._stage.packing
        if packing.shuffle:
            rng = seeded("rows", stage.seed, stage.number, self._lane, first_row)
            rows = [rows[i] for i in rng.permutation(len(rows))]
        turns = (first_row + np.arange(len(rows))) * stage.lanes + self._lane
        if packing.group_rows:
            rows = sorted(rows, key=self._cost)
            turns = turns // packing.group_rows
        elif len(self.feeds) > 1 and (packing.shuffle or packing.strategy == "bfd"):
            rows = sorted(rows, key=_main_source)
        else:
            return rows
        shifted = turns.astype(np.uint64) + np.uint64(stage.seed % 2**32)
        keys = shifted * np.uint64(0x9E3779B9) % np.uint64(2**32)
        return [rows[i] for i in np.argsort(np.argsort(keys, kind="stable"), kind="stable")]

    def _checksum(self, rows: list[list[_Piece]]) -> int:
        pieces = [piece for row in rows for piece in row]
        places = [piece.file << 40 | piece.record for piece in pieces] if self._rules > 1 else []
        return zlib.crc32(np.array([piece.length for piece in pieces] + places, "<i8").tobytes())

    def _cost(self, row: list[_Piece]) -> int:
        padding = self._stage.seq_len - sum(piece.length for piece in row)
        return sum(piece.length**2 for piece in row) + padding**2

    def _take(self, limit: int) -> _Piece | None:
        if self.carried:
            piece, rest = self.carried.popleft().cut(limit)
            self.carried.extendleft([rest] if rest else [])
            return piece
        if len(self.feeds) == 1:
            return self.feeds[0].take(limit)
        while self._running:
            taken = np.array([self.feeds[number].taken for number in self._running], np.float64)
            shares = np.array([self._shares[number] for number in self._running])
            owed = shares / math.fsum(shares) * (taken.sum() + self._stage.seq_len // 2) - taken
            number = self._running[int(owed.argmax() if self._rules > 1 else (taken / shares).argmin())]
            if found := self.feeds[number].take(limit):
                return found
            if not self.feeds[number].next_epoch():
                self._running.remove(number)
        return None

    def _in_order(self, count: int) -> list[list[_Piece]]:
        rows: list[list[_Piece]] = []
        is_wrapped = self._stage.packing.strategy == "wrapped"
        pieces = 0
        while len(rows) < count and (pieces < _MOST_PIECES or not is_wrapped):
            row = []
            room = self._stage.seq_len
            while room and (piece := self._take(room)):
                row.append(piece)
                room = room - piece.length if is_wrapped else 0
            rows = rows + [row] * bool(row)
            pieces = pieces + len(row)
            if room:
                break
        return rows

    def _best_fit(self, count: int) -> list[list[_Piece]]:
        """The pieces of the emptiest rows are carried into the next window."""
        seq_len = self._stage.seq_len
        pool = list[_Piece]()
        while self.carried and (piece := self._take(seq_len)):
            pool.append(piece)
        overdue = sum(piece.age >= _MOST_CARRIES for piece in pool)
        room = count * seq_len - sum(piece.length for piece in pool)
        while piece := self._take(seq_len):
            pool.append(piece)
            if (room := room - piece.length) <= 0 or len(pool) >= _MOST_PIECES:
                break
        lengths = [piece.length for piece in pool]
        if piece is None:
            return [[pool[i] for i in row] for row in pack(lengths, seq_len)]
        (rows, gaps) = fewest_rows(lengths, seq_len, overdue)
        carried = list[int]()
        rows_left = min(len(rows) // 4, 3 if len(self.feeds) > 1 else len(rows))
        for number in sorted(range(len(rows)), key=gaps.__getitem__, reverse=True):
            row = rows[number]
            fits = len(carried) + len(row) <= _MOST_CARRIED_PIECES
            if rows_left and gaps[number] and min(row) >= overdue and fits:
                carried = carried + row
                rows[number] = []
                rows_left = rows_left - 1
        self.carried += [pool[i]._replace(age=pool[i].age + 1) for i in sorted(carried)]
        return [[pool[i] for i in row] for row in in_arrival_order([row for row in rows if row])]


def _main_source(row: list[_Piece]) -> tuple[int, int]:
    tokens: Counter[int] = Counter()
    for piece in row:
        tokens[piece.source] += piece.length
    return tokens.most_common(1)[0]


def migrated_lanes(
    data: OpenData, stage: Stage, rules: int, saved: list[dict[str, Any]], row: int
) -> list[tuple[FeedState, ...]]:
    """Each source's state in each lane, after the first `row` rows of all lanes."""
    lanes = [_Lane(data, stage, rules, number, own) for number, own in enumerate(saved)]
    left = [
        lane.catch_up(own, (row - n + stage.lanes - 1) // stage.lanes)
        for n, (lane, own) in enumerate(zip(lanes, saved))
    ]

    def feed_state(source: int, lane: int) -> FeedState:
        feed = lanes[lane].feeds[source]
        pieces = [piece for piece in [*left[lane], feed.rest] if piece and piece.source == source]
        pieces += [
            piece for piece in [*feed.waiting, *feed.documents] if not feed.is_past_the_end(piece.epoch)
        ]
        pieces.sort(key=lambda piece: (*piece[:4], piece.document, piece.start))
        queued = [Cursor(pieces[0].epoch, leftovers=_leftovers(pieces))] if pieces else []
        # The lanes now split the files in another way, so an epoch that any lane has begun keeps the old split.
        furthest = max(other.feeds[source].cursor.epoch for other in lanes)
        last = min(furthest, feed.cursor.epoch + _MOST_EPOCHS_APART)
        queued += [feed.cursor, *map(feed.epoch_start, range(feed.cursor.epoch + 1, last + 1))]
        counts = Counts(**saved[lane]["feeds"][source].get("counts", {}))
        return FeedState((), tuple(queued), last + 1, counts=counts)

    return [
        tuple(feed_state(source, lane) for lane in range(stage.lanes)) for source in range(len(data.sources))
    ]


def _leftovers(pieces: list[_Piece]) -> tuple[Leftover, ...]:
    """Joins neighbouring pieces of a document again, so that it is cut only as the rows now need."""
    joined = pieces[:1]
    for piece in pieces[1:]:
        last = joined[-1]
        if (last[:4], last.document, last.start + last.length) == (piece[:4], piece.document, piece.start):
            joined[-1] = last._replace(length=last.length + piece.length)
        else:
            joined.append(piece)
    return tuple(
        Leftover(p.file, RecordPosition(p.record, p.offset, p.line), p.document, p.start, p.length)
        for p in joined
    )
