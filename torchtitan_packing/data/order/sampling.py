"""What a sample of a source's records tells about a source that has not been tokenized."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from torchtitan_packing.data.documents.blocks import Block, BlockReader
from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.order.dealing import epoch_cursor, files_side_by_side
from torchtitan_packing.data.order.feeds import block_tokens
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.state import Stage
from torchtitan_packing.data.packing.layout import Layout, Spans, kept_spans, lay_out
from torchtitan_packing.data.sources.hands import files_of
from torchtitan_packing.data.sources.records import Batch, BrokenRecord, first_records
from torchtitan_packing.data.sources.samples import Excerpt, counting_lines_from, take_samples
from torchtitan_packing.data.sources.source import LoaderShard, Source
from torchtitan_packing.data.store.corpus import Corpus
from torchtitan_packing.data.store.index import IndexedCorpus

_FIRST_RECORDS = 256
_SHARING_TOKENS = 1 << 21
_MOST_BLOCKS = 32
_LEAST_BLOCK_DOCUMENTS = 100  # Fewer lengths would fit together worse than those of a real block.
_MOST_BLOCK_DOCUMENTS = 4096
_MOST_EPOCHS = 4  # The deal is another in each. Later ones would change a lane's mean little.
_LEAST_LANE_EXCERPTS = 12  # Fewer places do not stand for files that may be sorted inside.
_DOUBT = 0.6  # Divided by the root of a lane's sampled documents: how far chance may overstate its rows.


class _Documents(NamedTuple):
    """The documents of an excerpt, each of which stands for `weight` of the source's."""

    lengths: np.ndarray
    """The input tokens that the overflow policy leaves."""

    weight: float
    excerpt: Excerpt
    has_labels: bool = False

    @property
    def tokens(self) -> float:
        return float(self.lengths.sum() * self.weight)

    @property
    def places(self) -> np.ndarray:
        """From 0 at the start of the file to 1 at its end."""
        middles = np.cumsum(self.lengths) - self.lengths / 2
        return np.interp(middles, (0, self.lengths.sum()), self.excerpt.extent)

    def times(self, factor: float) -> "_Documents":
        return self._replace(weight=self.weight * factor)


def longest_of_first_chats(data: OpenData, source: Source) -> int:
    """In tokens. 0 if the source begins with plain text."""
    return Corpus([_first_block(data, source)]).longest_conversation()


def first_lengths(data: OpenData, source: Source) -> list[int]:
    """The input tokens of the first documents, which are cut to the length of a row."""
    lengths = _first_block(data, source).lengths
    pieces = []
    for length in lengths.tolist():
        whole_rows, rest = divmod(length - 1, data.seq_len)
        pieces += [data.seq_len] * whole_rows + [rest]
    return [length for length in pieces if length]


def _first_block(data: OpenData, source: Source) -> Block:
    records = first_records(source.shards, _FIRST_RECORDS)
    return Block.of(source, records, data.encoder(source).encode(records))


def estimate_epoch(data: OpenData, stage: Stage, number: int) -> tuple[float, float, float] | None:
    """The rows, their tokens and the shared tokens of one pass over a stream. None if its size is unknown.

    Finite data lasts until its longest lane ends, so the rows include the empty ones of the other lanes.
    """
    source = data.sources[number]
    if source.size is None or (isinstance(source.shards[0], LoaderShard) and not source.size):
        return None
    encoder = data.encoder(source)
    layout = data.layout(source)

    def documents_of(excerpt: Excerpt) -> _Documents:
        batch = [(excerpt.file, record) for record in excerpt.records]
        with counting_lines_from(excerpt.offset):
            block = _unbroken(source, encoder, batch)
        lengths = _kept_lengths(block, layout) if batch else np.empty(0, np.int64)
        return _Documents(lengths, excerpt.weight, excerpt, block.labels is not None)

    parts: list[_Documents] = []
    sampled_bytes: dict[int, float] = defaultdict(float)
    for excerpts, head_and_whole in take_samples(source.shards):
        for excerpt in excerpts:
            sampled_bytes[excerpt.file] += excerpt.size
        own = [documents for documents in map(documents_of, excerpts) if documents.tokens]
        if head_and_whole:
            head, whole = map(documents_of, head_and_whole)
            if head.tokens and whole.tokens:
                own = [_continued(documents, head, whole) for documents in own]
        parts += own
    if not parts:
        return 0, 0, 0
    rows = _rows_of_parts(parts, stage, number)
    if stage.epochs and stage.lanes > 1 and stage.sources[number].deal.sizes:
        # An excerpt also stands for the files around it. Here it is to stand for its own.
        of_file: dict[int, list[_Documents]] = defaultdict(list)
        for part in parts:
            file = part.excerpt.file
            of_file[file].append(part.times(source.shards[file].size / sampled_bytes[file]))
        lanes = (_rows_of_lane(stage, source, number, lane, of_file, rows) for lane in range(stage.lanes))
        rows = max(rows, stage.lanes * max(lanes))
    tokens = sum(part.tokens for part in parts)
    if layout.share_prefixes == "off" or not any(part.has_labels for part in parts):
        return rows, tokens, 0
    rows_left, tokens_left = _left_by_sharing(data, stage, number)
    return rows * rows_left, tokens * tokens_left, tokens * (1 - tokens_left)


def _unbroken(source: Source, encoder: Encoder, batch: Batch) -> Block:
    """The run reports a broken record when it gets there, and knows its line."""
    results = [() if isinstance(result, BrokenRecord) else result for result in encoder.encode(batch)]
    return Block.of(source, batch, results)


def _left_by_sharing(data: OpenData, stage: Stage, number: int) -> tuple[float, float]:
    """The shares of a stream's rows and tokens that shared prefixes leave.

    A sample parts records from their neighbours, so this lays out the stream's first blocks as the run will.
    """
    source = data.sources[number]
    saved = stage.sources[number]
    encode = partial(_unbroken, source, data.encoder(source))
    readers = (
        BlockReader(source, encode, epoch_cursor(stage, source, 0, lane), None) for lane in range(stage.lanes)
    )
    layouts = (saved.layout, replace(saved.layout, share_prefixes="off"))
    sizes = np.zeros((2, 2))
    tokens = 0
    for reader in readers:
        while tokens < _SHARING_TOKENS and (block := reader.take(block_tokens(stage, saved))):
            tokens += block.size
            corpus = IndexedCorpus(source, Corpus([block]), [range(1)], 0, None)
            sizes += [(index.rows, index.counts.tokens) for index in map(corpus.index, layouts)]
    shared, apart = sizes.clip(1)
    rows_left, tokens_left = (shared / apart).tolist()
    return rows_left, tokens_left


def _rows_of_lane(
    stage: Stage,
    source: Source,
    number: int,
    lane: int,
    of_file: Mapping[int, list[_Documents]],
    all_rows: float,
) -> float:
    """The rows that a lane has at least in a mean epoch. Files without a sample of their own count as typical.

    Lanes get equal bytes, but their files may differ in their tokens a byte and in how well they fill rows.
    """
    sizes = stage.sources[number].deal.sizes
    rows_of_a_byte = all_rows / sum(sizes)
    epochs = range(min(stage.epochs or 1, _MOST_EPOCHS))
    rows = 0.0
    for epoch in epochs:
        hand = files_of(source, epoch_cursor(stage, source, epoch, lane))
        shares = [(entry.file, (entry.part.high - entry.part.low) / entry.part.period) for entry in hand]
        parts = [part.times(share) for file, share in shares for part in of_file.get(file, ())]
        if len(parts) < _LEAST_LANE_EXCERPTS:
            parts = [part for part in parts if part.excerpt.extent == (0, 1)]
        sampled = {part.excerpt.file for part in parts}
        rows += rows_of_a_byte * sum(sizes[file] * share for file, share in shares if file not in sampled)
        if parts:
            documents = sum(len(part.lengths) for part in parts)
            rows += _rows_of_parts(parts, stage, number) * (1 - _DOUBT / documents**0.5)
    return rows / len(epochs)


def _rows_of_parts(parts: list[_Documents], stage: Stage, number: int) -> float:
    saved = stage.sources[number]
    lengths = np.concatenate([part.lengths for part in parts])
    weights = np.concatenate([np.full(len(part.lengths), part.weight) for part in parts])
    files = np.concatenate([np.full(len(part.lengths), part.excerpt.file) for part in parts])
    places = np.concatenate([part.places for part in parts])
    # Files that are read side by side are about equally far on. Where a lane reads one or two at a time, its
    # blocks are also as uniform as a file is.
    orders = [np.lexsort((files, places))]
    if min(files_side_by_side(stage.packing), len(saved.identity.files) / stage.lanes) <= 2:
        orders.append(np.lexsort((places, files)))
    tokens_of_block = block_tokens(stage, saved)
    return max(_rows(lengths[order], weights[order], saved.layout, tokens_of_block) for order in orders)


def _continued(own: _Documents, head: _Documents, whole: _Documents) -> _Documents:
    """What follows the head `own`, if it goes on as `head` goes on to `whole`."""
    stretched = np.rint(whole.lengths * own.lengths.mean() / head.lengths.mean())
    lengths = stretched.clip(1, max(own.lengths.max(), whole.lengths.max())).astype(np.int64)
    tokens = own.tokens * whole.tokens / head.tokens
    return own._replace(lengths=lengths, weight=tokens / lengths.sum())


def _kept_lengths(block: Block, layout: Layout) -> np.ndarray:
    corpus = Corpus([block])
    records = range(block.count)
    long = corpus.conversations(records, layout.seq_len) if layout.overflow == "auto" else ()
    held_out = corpus.held_out(records, layout.held_out)
    spans, _ = kept_spans(corpus.bounds(records), layout, [start for start, _ in long], held_out)
    return spans.lengths


def _rows(lengths: np.ndarray, weights: np.ndarray, layout: Layout, tokens_of_block: int) -> float:
    """The rows of weighted documents, which are given in the order in which the stream meets them.

    Only neighbours share a block, and those fill their rows worse if the source is sorted by length. So each run
    of documents is made into a block like those for which it stands, and that block is packed.
    """
    tokens = lengths * weights
    blocks = tokens.sum() / tokens_of_block
    runs = max(min(round(blocks), len(lengths) // _LEAST_BLOCK_DOCUMENTS, _MOST_BLOCKS), 1)
    run_of = (np.cumsum(tokens) - tokens / 2) * runs // tokens.sum()
    rows = 0.0
    for run in np.unique(run_of):
        own = run_of == run
        own_tokens = tokens[own].sum()
        scale = min(1, tokens_of_block / own_tokens, _MOST_BLOCK_DOCUMENTS / weights[own].sum())
        copies = np.diff(np.ceil(np.cumsum(weights[own] * scale) - 1e-6), prepend=0).astype(np.int64)
        block = np.repeat(lengths[own], copies)
        _, firsts = lay_out(Spans(np.cumsum(block) - block, block), layout)
        packed = len(firsts) - 1
        if runs == 1 and scale == 1:
            return float(packed)
        # A block's last row is about half empty. That is added for the real blocks, not scaled up from this one.
        full_rows = max(packed - 0.5, block.sum() / layout.seq_len)
        rows += full_rows * own_tokens / block.sum()
    return float(rows + blocks / 2)
