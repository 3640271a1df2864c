"""Lays samples of the data out in rows, to find what shared prefixes save. Plain text is not sampled."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from torchtitan_packing.data.documents.blocks import Block
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.packing.rows import Row
from torchtitan_packing.data.packing.settings import SharePrefixes
from torchtitan_packing.data.sources.reading import payload_size
from torchtitan_packing.data.sources.records import Batch, BrokenRecord, first_records
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.data.store.bucket import BucketShard
from torchtitan_packing.data.store.corpus import Corpus, MappedShard
from torchtitan_packing.data.store.index import IndexedCorpus, RowIndex
from torchtitan_packing.training.plan.data import TrainingData
from torchtitan_packing.training.plan.defaults import SEQ_LEN_MULTIPLE, Derived
from torchtitan_packing.training.plan.forecast import TreeTrial
from torchtitan_packing.training.plan.stages import StageRequest, from_step, naming_stage, stage_requests

T = TypeVar("T")

_SOURCES = 8
_FIRST_RECORDS = 16
# Only neighbours share, so a sample is a few runs of records from the heads of a few files.
_FILES = 4
_RUNS = 8
_RUNS_OF_HEADS = 128
_RUN_BYTES = 256 << 10

_MOST_ROOM = 3  # times the length that the longest conversation needs
_LONGEST_ROW = 32_768
_LONGER_ROWS = 16


def tree_trials(data: TrainingData, draft: Derived) -> list[TreeTrial]:
    """A trial for each value that `training.seq_len` may get, shortest first. It is empty for plain text.

    The figures are those of the stage that gains most.
    """
    config = draft.config
    lengths = [config.training.seq_len]
    if draft.stages_with_open_length:
        lengths += _longer_rows(config.training.seq_len, draft.model.max_seq_len)
    of_stages = []
    for request, stage in zip(from_step(stage_requests(config), draft.kept.step + 1), draft.stages):
        if request.share_prefixes in (None, "tree"):
            with naming_stage(stage.start_step):
                of_stages.append(_trials_of_stage(data.listed(stage.data), request, lengths))
    return [min(trials, key=lambda trial: trial.tokens) for trials in zip(*filter(None, of_stages))]


def sampled_rows(data: OpenData, source: Source) -> list[Row]:
    """The rows of a source's sample. Plain text has none."""
    if not (sample := _sample(data, source)):
        return []
    index = _laid_out(sample, data, source, data.packing.share_prefixes, data.seq_len)
    return [Row(spans, shared=shared) for spans, shared in map(index.spans, range(index.rows))]


def _longer_rows(seq_len: int, max_seq_len: int | None) -> range:
    longest = min(_MOST_ROOM * seq_len, _LONGEST_ROW, max_seq_len or _LONGEST_ROW)
    step = SEQ_LEN_MULTIPLE * max(math.ceil((longest - seq_len) / _LONGER_ROWS / SEQ_LEN_MULTIPLE), 1)
    return range(seq_len + step, longest + 1, step)


def _trials_of_stage(data: OpenData, request: StageRequest, lengths: list[int]) -> list[TreeTrial]:
    weights = data.shares
    if request.is_unweighted_mix and data.epochs:  # Its weights will be its sources' sizes.
        weights = [source.size or 1 for source in data.sources]
    largest = sorted(zip(weights, data.sources), key=lambda pair: -pair[0])[:_SOURCES]
    total = sum(weight for weight, _ in largest)
    chats = [(weight / total, source, own) for weight, source in largest if (own := _sample(data, source))]
    if not chats:
        return []
    trials = []
    for length in lengths:
        seq_len = request.seq_len or length
        tokens = padded = 1.0
        for share, source, sample in chats:
            merged = _laid_out(sample, data, source, "merge", data.seq_len)
            trees = _laid_out(sample, data, source, "tree", seq_len)
            if merged.rows:
                tokens += share * (trees.counts.tokens / merged.counts.tokens - 1)
                padded += share * (trees.rows * seq_len / (merged.rows * data.seq_len) - 1)
        trials.append(TreeTrial(length, tokens, padded))
    return trials


def _laid_out(
    sample: IndexedCorpus, data: OpenData, source: Source, sharing: SharePrefixes | None, seq_len: int
) -> RowIndex:
    packing = replace(data.packing, share_prefixes=sharing)
    layout = replace(data, packing=packing, seq_len=seq_len).layout(source)
    if layout.overflow == "error":  # The run refuses a long document when it gets there.
        layout = replace(layout, overflow="split")
    return sample.index(layout)


def _sample(data: OpenData, source: Source) -> IndexedCorpus | None:
    """None if the source begins with plain text."""
    key = "runs", data.tokenizer.identity
    if key not in source.memo:
        source.memo[key] = None
        if _begins_with_prompts(data, source):
            files = _spread(range(len(source.shards)), _FILES)
            runs = [run for file in files for run in _runs(source, file, _RUNS_OF_HEADS // len(files))]
            block = _encoded(data, source, [record for run in _spread(runs, _RUNS) for record in run])
            source.memo[key] = IndexedCorpus(source, Corpus([block]), [range(1)], 0, None)
    return source.memo[key]


def _begins_with_prompts(data: OpenData, source: Source) -> bool:
    shard = source.shards[0]
    if isinstance(shard, MappedShard):
        return shard.labels is not None
    if isinstance(shard, BucketShard):
        return shard.part.has_labels
    return _encoded(data, source, first_records(source.shards, _FIRST_RECORDS)).labels is not None


def _runs(source: Source, file: int, most: int) -> Iterator[Batch]:
    """The head of a file, in runs of about equal size."""
    run: Batch = []
    size = 0
    for record in source.shards[file].records():
        run.append((file, record))
        size += payload_size(record[3]) + 1
        if size >= _RUN_BYTES:
            yield run
            run = []
            size = 0
            most -= 1
            if not most:
                return
    if run:
        yield run


def _spread(items: Sequence[T], most: int) -> list[T]:
    count = min(len(items), most)
    return [items[number * len(items) // count] for number in range(count)]


def _encoded(data: OpenData, source: Source, records: Batch) -> Block:
    """The run reports a broken record when it gets there."""
    results = data.encoder(source).encode(records)
    return Block.of(source, records, [() if isinstance(own, BrokenRecord) else own for own in results])
