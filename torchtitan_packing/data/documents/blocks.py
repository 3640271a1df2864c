"""A block is a run of one source's whole records, held as flat arrays. Rows are always made from blocks."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from torchtitan_packing.data.sources.hands import read_source
from torchtitan_packing.data.sources.reading import Cursor, Leftover, map_ahead
from torchtitan_packing.data.sources.records import Batch, BrokenRecord, Shard, Tokens, place
from torchtitan_packing.data.sources.source import Source

Encoded = Sequence[Tokens] | BrokenRecord
"""What one record gives: any number of documents, each with at least one target."""

BATCHES_AHEAD = 3
"""While one batch is in the tokenizer, the next is being parsed and the last is being turned into arrays."""

_MOST_RECORDS = 1 << 18  # bounds a block whose records are empty or tiny
_BROKEN = -1


@dataclass(eq=False)
class Block:
    files: Sequence[Shard]
    tokens: np.ndarray
    labels: np.ndarray | None
    """Unshifted, one for each token. None means that every token is its own label."""

    lengths: np.ndarray
    text_bytes: np.ndarray
    """These two have an entry for each document."""

    records: np.ndarray
    """For each record: its file, its number and line in that file, and how many documents it gave."""

    loss_weights: np.ndarray | None = None
    """Unshifted, one for each token. None means that every weight is 1."""

    def __post_init__(self) -> None:
        self._document_offsets = np.append(0, np.cumsum(self.lengths))
        self._first_documents = np.append(0, np.cumsum(self.documents_per_record.clip(0)))
        self._inner_starts = np.delete(self._document_offsets, self._first_documents)
        self.offsets = self._document_offsets[self._first_documents]
        """Where each record starts among the tokens, and where the last one ends."""

    @classmethod
    def from_arrays(
        cls,
        source: Source,
        batch: Batch,
        tokens: np.ndarray,
        labels: np.ndarray | None,
        lengths: Any,
        text_bytes: list[int],
        documents: list[int],
        weights: np.ndarray | None = None,
    ) -> "Block":
        rows = [(file, record[0], record[2], count) for (file, record), count in zip(batch, documents)]
        sizes = np.array(lengths, np.int64), np.array(text_bytes, np.int64)
        return cls(source.shards, tokens, labels, *sizes, np.array(rows, np.int64).reshape(-1, 4), weights)

    @classmethod
    def of(cls, source: Source, batch: Batch, results: Sequence[Encoded]) -> "Block":
        documents: list[Tokens] = []
        counts = []
        for (file, (record, _, line, _)), result in zip(batch, results):
            if isinstance(result, BrokenRecord):
                source.report_broken(place(source.shards[file].name, record, line), result)
                counts.append(_BROKEN)
            else:
                documents += result
                counts.append(len(result))
        has_labels = any(document.has_labels for document in documents)
        return cls.from_arrays(
            source,
            batch,
            _joined([document.ids for document in documents]),
            _joined([document.labels for document in documents]) if has_labels else None,
            [len(document.ids) for document in documents],
            [document.text_bytes for document in documents],
            counts,
            _joined_weights([(document.ids, document.weights) for document in documents]),
        )

    @classmethod
    def join(cls, blocks: Sequence["Block"]) -> "Block":
        has_labels = any(block.labels is not None for block in blocks)
        return cls(
            blocks[0].files,
            _joined([block.tokens for block in blocks]),
            _joined([block.arrays()[1] for block in blocks]) if has_labels else None,
            np.concatenate([block.lengths for block in blocks]),
            np.concatenate([block.text_bytes for block in blocks]),
            np.concatenate([block.records for block in blocks]),
            _joined_weights([(block.tokens, block.loss_weights) for block in blocks]),
        )

    def __getitem__(self, records: slice) -> "Block":
        start, stop, _ = records.indices(self.count)
        documents = slice(self._first_documents[start], self._first_documents[stop])
        tokens = slice(self.offsets[start], self.offsets[stop])
        return replace(
            self,
            tokens=self.tokens[tokens],
            labels=None if self.labels is None else self.labels[tokens],
            lengths=self.lengths[documents],
            text_bytes=self.text_bytes[documents],
            records=self.records[records],
            loss_weights=None if self.loss_weights is None else self.loss_weights[tokens],
        )

    @property
    def documents_per_record(self) -> np.ndarray:
        return self.records[:, 3]

    @property
    def count(self) -> int:
        return len(self.records)

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def broken(self) -> int:
        return int((self.documents_per_record == _BROKEN).sum())

    @property
    def token_sum(self) -> int:
        return int(self.tokens.sum(dtype=np.int64))

    def crc(self) -> int:
        return zlib.crc32(self.tokens.data, zlib.crc32(self.lengths.data))

    # The methods of `TokenShard`, through which the row index reads a block as it reads a token store.

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return self.tokens, self.tokens if self.labels is None else self.labels

    def weights(self) -> np.ndarray | None:
        return self.loss_weights

    def extent(self, record: int) -> list[int]:
        return self.offsets[record : record + 2].tolist()

    def record_offsets(self, start: int, stop: int) -> np.ndarray:
        return self.offsets[start : stop + 1]

    def inner_starts(self, begin: int, end: int) -> np.ndarray:
        return self._inner_starts[slice(*self._inner_starts.searchsorted([begin, end]))]

    def origin(self, record: int) -> tuple[str, int, int]:
        file, number, line, _ = self.records[record].tolist()
        return self.files[file].name, number, line

    def file_order(self, records: np.ndarray) -> np.ndarray:
        files, numbers, _, _ = self.records[records].T
        return np.lexsort((numbers, files))

    def text_size(self, begin: int) -> int:
        return int(self.text_bytes[self._document_offsets.searchsorted(begin)])

    def check(self) -> None:
        """Arrays in memory cannot change."""


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int32), *arrays], dtype=np.int32, casting="unsafe")


def _joined_weights(runs: list[tuple[np.ndarray, np.ndarray | None]]) -> np.ndarray | None:
    """Each run is some tokens and their weights."""
    if all(weights is None for _, weights in runs):
        return None
    return np.concatenate(
        [np.ones(len(ids), np.float32) if weights is None else weights for ids, weights in runs]
    )


class BlockReader:
    """Tokenizes the records from a cursor on, and cuts them into blocks. With a `pool`, it works ahead."""

    def __init__(
        self, source: Source, encode: Callable[[Batch], Block], cursor: Cursor, pool: Executor | None
    ) -> None:
        self.cursor = cursor
        """Where the next block starts."""

        def encoded(item: tuple[Cursor, Batch]) -> tuple[Cursor, Block]:
            return item[0], encode(item[1])

        self._held: list[tuple[Cursor, Block]] = []
        self._batches: Iterator[tuple[Cursor, Block]]
        if cursor.leftovers:
            self._batches = iter([(cursor, _read_leftovers(source, encode, cursor.leftovers)[cursor.skip :])])
        elif pool and not source.stored:
            self._batches = map_ahead(encoded, read_source(source, cursor), pool, BATCHES_AHEAD)
        else:
            self._batches = map(encoded, read_source(source, cursor))

    def take(self, tokens: float = np.inf, records: float = _MOST_RECORDS) -> Block | None:
        """The fewest next records that reach one of the limits, or all that are left. None at the end."""
        taken: list[Block] = []
        while tokens > 0 and records > 0:
            if (item := self._held.pop() if self._held else next(self._batches, None)) is None:
                break
            cursor, batch = item
            count = int(min(records, batch.count, int(batch.offsets.searchsorted(tokens))))
            if count < batch.count:
                self._held.append((cursor.skipping(count), batch[count:]))
            taken += [batch[:count]] if count else []
            tokens = tokens - batch.offsets[count]
            records = records - count
            self.cursor = cursor.skipping(count)
        return Block.join(taken) if taken else None


def _read_leftovers(source: Source, encode: Callable[[Batch], Block], leftovers: Sequence[Leftover]) -> Block:
    """Each leftover becomes a record of its own. Each file is read once, from its first leftover to its last."""
    batch: Batch = []
    for file, group in groupby(sorted(leftovers), lambda leftover: leftover.file):
        wanted = {leftover.position.record: leftover.position for leftover in group}
        for record in source.shards[file].records(min(wanted.values())):
            batch += [(file, record)] if wanted.pop(record[0], None) else []
            if not wanted:
                break
    block = encode(batch)
    numbers = {(file, record[0]): n for n, (file, record) in enumerate(batch)}
    entries = []
    results = []
    for file, position, document, start, length in leftovers:
        number = numbers.get((file, position.record), block.count)
        own = block[number : number + 1]
        begin = own.lengths[:document].sum()
        size = own.lengths[document : document + 1].sum()
        span = slice(begin + start, begin + min(start + length + 1, size))
        ids = own.tokens[span]
        entries.append((file, (*position, None)))
        labels = ids if own.labels is None else own.labels[span]
        weights = None if own.loss_weights is None else own.loss_weights[span]
        results.append([Tokens(ids, labels, weights=weights)] if len(ids) > 1 else [])
    return Block.of(source, entries, results)
