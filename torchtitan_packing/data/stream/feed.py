"""One source as one lane sees it: documents in order, under the overflow policy, a piece at a time."""

import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

from torchtitan_packing.data.documents.encoder import Document, Encoded, Encoder
from torchtitan_packing.data.packing.pieces import Piece
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.sources.prefetch import map_ahead
from torchtitan_packing.data.sources.records import Batch, BrokenRecord, place
from torchtitan_packing.data.sources.source import report_broken
from torchtitan_packing.data.stream.reading_order import Cursor, read_epoch
from torchtitan_packing.data.stream.state import FeedState
from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)

# While one batch is in the tokenizer, the next is parsed and the last is turned into arrays.
BATCHES_AHEAD = 3
_BROKEN_SHOWN = 10

_Encoded = tuple[Cursor, Batch, list[Encoded]]


def _encode(encoder: Encoder, item: tuple[Cursor, Batch]) -> _Encoded:
    return *item, encoder.encode(item[1])


class Feed:
    """Owns one lane's place in one source, and the counts of what became of its records."""

    def __init__(
        self, recipe: Recipe, number: int, lane: int, state: FeedState, rest: Piece | None, pool: Executor
    ) -> None:
        self.taken = state.taken
        self._recipe, self._number, self._lane, self._pool = recipe, number, lane, pool
        self._source = recipe.sources[number]
        self._encoder = recipe.encoder(self._source)
        self._counts, self._rest, self._nth = replace(state.counts), rest, state.nth
        self._start(state.cursor)

    def state(self) -> FeedState:
        cursor = replace(self._cursor, skip=self._cursor.skip + self._at)
        return FeedState(
            cursor, self._rest and self._rest.pointer(), self.taken, replace(self._counts), self._nth
        )

    def take(self, limit: int) -> Piece | None:
        """The next piece of at most `limit` tokens, or None at the end of an epoch."""
        piece = self._rest or self._next_document()
        if piece is None:
            return None
        self._rest = None
        if piece.length > limit:
            piece, self._rest = piece.cut(limit)
        self.taken += piece.length
        return piece

    def next_epoch(self) -> bool:
        """Starts the next epoch, if there is one."""
        epoch, epochs = self._cursor.epoch + 1, self._recipe.epochs
        if epochs is not None and epoch >= epochs:
            return False
        if epochs is None and self.taken == self._taken_before_epoch:
            lanes, counts = self._recipe.packing.lanes, self._counts
            raise UserError(
                f"{self._source.name} has no document to train on"
                + (f" in lane {self._lane} of {lanes} (lower packing.lanes)" if lanes > 1 else "")
                + f": {counts.empty} records are empty or have no target, {counts.broken} are broken, and "
                f"{counts.dropped} were dropped as longer than a row."
            )
        self._start(Cursor(epoch))
        return True

    def _start(self, cursor: Cursor) -> None:
        self._taken_before_epoch = self.taken if cursor == Cursor(cursor.epoch) else None
        self._cursor, self._at = cursor, 0
        self._batch: Batch = []
        self._results: list[Encoded] = []
        packing = replace(self._recipe.packing, seed=self._recipe.shuffle_seed)
        batches = read_epoch(self._source.shards, packing, self._lane, cursor)
        encode = partial(_encode, self._encoder)
        self._batches: Iterator[_Encoded] = (
            map(encode, batches)
            if self._source.stored
            else map_ahead(encode, batches, self._pool, BATCHES_AHEAD)
        )

    def _next_document(self) -> Piece | None:
        counts = self._counts
        while True:
            if self._at == len(self._batch):
                if (encoded := next(self._batches, None)) is None:
                    return None
                (self._cursor, self._batch, self._results), self._at = encoded, 0
            (file, (record, offset, line, _)), result = self._batch[self._at], self._results[self._at]
            if isinstance(result, BrokenRecord):
                self._at += 1
                quiet = counts.broken >= _BROKEN_SHOWN
                report_broken(self._place(file, record, line), result, self._source.config, quiet)
                counts.broken += 1
                continue
            nth = self._nth
            self._at, self._nth = (self._at, nth + 1) if nth + 1 < len(result) else (self._at + 1, 0)
            if not result:
                counts.empty += 1
                continue
            ids, labels = result[nth]
            length = len(ids) - 1
            if length > self._recipe.seq_len and not (length := self._overflow(length, file, record, line)):
                continue
            counts.documents += 1
            counts.tokens += length
            document = Document(
                ids, labels, self._number, self._cursor.epoch, file, record, offset, line, nth
            )
            return Piece(document, 0, length, 0)

    def _overflow(self, length: int, file: int, record: int, line: int) -> int:
        """How many tokens are kept of a document that is longer than a row."""
        policy, seq_len, counts = self._recipe.overflow(self._source), self._recipe.seq_len, self._counts
        if policy == "split":
            counts.split += 1
            return length
        problem = (
            f"{self._place(file, record, line)}: the document has {length} tokens, and seq_len is {seq_len}"
        )
        key = "data.overflow" if self._source.config.overflow else "packing.overflow"
        if policy == "error":
            raise UserError(f"{problem}. Raise training.seq_len, or set {key} to split.")
        if not counts.lost_tokens:
            logger.warning("%s. %s is %s: the tokens lost are counted from here on.", problem, key, policy)
        kept = seq_len if policy == "truncate" else 0
        counts.truncated += policy == "truncate"
        counts.dropped += policy == "drop"
        counts.lost_tokens += length - kept
        return kept

    def _place(self, file: int, record: int, line: int) -> str:
        return place(self._source.shards[file].name, record, line)
