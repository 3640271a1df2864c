"""Decides which records `validation.fraction` holds out, and collects a bounded set of them.

The hash is of a record's tokens, which are all that a token store or a Megatron pair has of it. A loader state
names rows by number, so `is_held_out` must never change.
"""

import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from torchtitan_packing.data.documents.blocks import Block, BlockReader
from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.sources.reading import Cursor, FileCursor
from torchtitan_packing.data.sources.records import Tokens
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.segments import IGNORE_INDEX

_OPENING_TARGETS = 32
_FILES_AT_ONCE = 32
_TURN_TOKENS = 1 << 16
# A rare fraction ends the search after this many times the set's size, if a few records have been found by then.
_READ_PER_HELD_OUT = 64
_FEW_RECORDS = 8
_MOST_READ_TOKENS = 1 << 30


class Collected(NamedTuple):
    records: list[tuple[Tokens, ...]]
    tokens: int
    is_whole: bool
    """Whether the source was read to its end, so that these are all of its held-out records."""


def is_held_out(tokens: np.ndarray, labels: np.ndarray | None, fraction: float) -> bool:
    """The arrays are those of all the documents of one record. A smaller fraction holds out a subset."""
    deciding = tokens if labels is None else tokens[: _end_of_opening(labels)]
    crc = zlib.crc32(np.ascontiguousarray(deciding, "<i4").data)
    # A CRC is linear, so similar records would get related values. A multiplication spreads them.
    spread = (crc ^ crc >> 16) * 0x9E3779B97F4A7C15 % 2**64
    return len(tokens) > 1 and spread < fraction * 2**64


def _end_of_opening(labels: np.ndarray) -> int:
    """Where the first answer ends with which a conversation has had a few targets. Plain text is one answer.

    Conversations that branch off after it have those targets in common, so they must fall on one side. A short
    answer does not count, because all of a source's conversations may begin with the same greeting.
    """
    is_context = labels == IGNORE_INDEX
    targets = np.flatnonzero(~is_context)
    if len(targets) < _OPENING_TARGETS:
        return len(labels)
    inside = int(targets[_OPENING_TARGETS - 1])
    later_context = np.flatnonzero(is_context[inside:])
    return inside + int(later_context[0]) if len(later_context) else len(labels)


def spread_out(files: int) -> tuple[int, ...]:
    """The files' numbers, sorted by their reversed bits, so that any beginning of the list covers them evenly."""
    return tuple(sorted(range(files), key=lambda file: f"{file:032b}"[::-1]))


def collect(
    source: Source, files: Sequence[int], encoder: Encoder, fraction: float, most_tokens: int
) -> Collected:
    """The first held-out records of these files of the source, up to about `most_tokens`.

    Only numbers of tokens decide how far each file is read, so a text and its store give the same records.
    """
    records: list[tuple[Tokens, ...]] = []
    tokens = 0
    read = 0
    for block in _in_turns(source, files, encoder):
        for number, (begin, end) in enumerate(pairwise(block.offsets.tolist())):
            labels = None if block.labels is None else block.labels[begin:end]
            if is_held_out(block.tokens[begin:end], labels, fraction):
                if tokens >= most_tokens:
                    return Collected(records, tokens, is_whole=False)
                records.append(_documents(block[number : number + 1]))
                tokens += end - begin
        read += block.size
        has_enough = len(records) >= _FEW_RECORDS and read > _READ_PER_HELD_OUT * most_tokens
        if has_enough or read > _MOST_READ_TOKENS:
            return Collected(records, tokens, is_whole=False)
    return Collected(records, tokens, is_whole=True)


def _in_turns(source: Source, files: Sequence[int], encoder: Encoder) -> Iterator[Block]:
    """Reads the first files in turn. When one ends, the next takes its place."""
    cursors = (Cursor(files=(FileCursor(file),)) for file in files)
    waiting = (BlockReader(source, encoder.block, cursor, None) for cursor in cursors)
    readers = deque(islice(waiting, _FILES_AT_ONCE))
    while readers:
        reader = readers.popleft()
        if block := reader.take(_TURN_TOKENS):
            readers.append(reader)
            yield block
        else:
            readers.extend(islice(waiting, 1))


def _documents(record: Block) -> tuple[Tokens, ...]:
    """These are copies, which let the block go. They have no weights, because validation uses none."""
    edges = record.lengths.cumsum()[:-1]
    ids = np.split(record.tokens.copy(), edges)
    labels = ids if record.labels is None else np.split(record.labels.copy(), edges)
    return tuple(map(Tokens, ids, labels))
