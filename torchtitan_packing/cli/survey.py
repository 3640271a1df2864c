"""The figures of `inspect`: one epoch of the real stream, or a sample from its start."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, cast, get_args

import numpy as np

from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.start import start_state
from torchtitan_packing.data.packing.layout import kept_spans
from torchtitan_packing.data.packing.rows import Row
from torchtitan_packing.data.packing.settings import PackingConfig, Strategy
from torchtitan_packing.data.sources.records import Counts, SourceWarnings, first_records, total_counts
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import FileShard, Source
from torchtitan_packing.data.store.corpus import Corpus, MappedShard
from torchtitan_packing.data.store.megatron import MegatronShard
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.plan import Inputs, StagePlan

KEPT_ROWS = 32


@dataclass
class Survey:
    data: OpenData
    orders: list[str]
    sampled: bool = False
    rows: int = 0
    pieces: int = 0
    cost: int = 0
    shared_tokens: int = 0
    weight: float = 0.0
    counts: list[Counts] = field(default_factory=list)
    source_tokens: Counter[int] = field(default_factory=Counter)
    source_targets: Counter[int] = field(default_factory=Counter)
    cut_targets: Counter[int] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)
    """Of the documents, in input tokens, before any is split or truncated."""

    first_rows: list[Row] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return self.source_tokens.total()

    @cached_property
    def unused(self) -> list[list[str]]:
        return [_unused(source, self.data) for source in self.data.sources]

    def add(self, row: Row) -> None:
        self.rows += 1
        self.cost += row.attention_cost(self.data.seq_len)
        if len(self.first_rows) < KEPT_ROWS:
            self.first_rows.append(row)
        for piece in row:
            self.pieces += 1
            self.shared_tokens += piece.shared
            self.weight += piece.weight
            self.source_tokens[row.source] += piece.length - piece.shared
            self.source_targets[row.source] += piece.targets
            self.cut_targets[row.source] += piece.cut_targets
            if piece.start == 0:
                self.lengths[len(piece.document.ids) - 1] += 1

    def packing_figures(self) -> dict[str, Any]:
        seq_len = self.data.seq_len
        rows = max(self.rows, 1)
        return {
            "rows": self.rows,
            "fill": self.tokens / (rows * seq_len),
            "cuts": self.pieces - self.lengths.total(),
            "attention_cost": self.cost / (rows * seq_len**2),
        }


def survey(data: OpenData, most_tokens: int, progress: Callable[[int], None]) -> Survey:
    """Reads rows until the epoch ends or `most_tokens` are reached."""
    data = replace(data, epochs=1, is_preview=True)
    with closing(RowEngine(data, start_state(data))) as engine:
        result = Survey(data, [source.order for source in engine.stage.sources])
        while engine.has_rows_left() and result.tokens < most_tokens:
            for row in filter(None, engine.rows(range(engine.position, engine.position + KEPT_ROWS))):
                result.add(row)
            engine.position += KEPT_ROWS
            progress(result.tokens)
        result.sampled = engine.has_rows_left()
        result.counts = total_counts([engine.counts(engine.state())])
    return result


def compare_strategies(found: Survey, progress: Callable[[int], None]) -> dict[str, Survey]:
    """Only a sample that is all of the data is worth a row index for each strategy."""
    # What would go wrong under a strategy that is not in use is no warning.
    sources = [replace(source, notes=SourceWarnings(silent=True)) for source in found.data.sources]
    data = replace(found.data, sources=sources)
    packing = replace(data.packing, order="stream") if found.sampled else data.packing
    most_tokens = found.tokens if found.sampled else found.tokens + found.shared_tokens + 1
    return {
        strategy: found
        if strategy == data.packing.strategy
        else survey(replace(data, packing=_with_strategy(packing, strategy)), most_tokens, progress)
        for strategy in get_args(Strategy)
    }


def _with_strategy(packing: PackingConfig, strategy: Strategy) -> PackingConfig:
    """A strategy that cannot lay out trees only merges."""
    merging = replace(packing, strategy=strategy, share_prefixes="merge")
    if packing.share_prefixes == "tree" and merging.why_no_trees():
        return merging
    return replace(packing, strategy=strategy)


def epoch_tokens(found: Survey, number: int) -> int | None:
    """A source's input tokens in one epoch. A store's offsets tell them, and text must have been read."""
    source = found.data.sources[number]
    if not found.sampled or found.orders[number] == "global":
        return found.counts[number].tokens
    if not isinstance(source.shards[0], MappedShard):
        return None
    corpus = Corpus(cast(list[MappedShard], source.shards))
    layout = found.data.layout(source)
    if found.counts[number].shared_tokens or layout.held_out:  # The offsets tell neither.
        return None
    return sum(
        kept_spans(corpus.bounds(part), layout)[1].tokens for part in corpus.parts(range(len(source.shards)))
    )


def _unused(source: Source, data: OpenData) -> list[str]:
    """The columns and fields that reach no token, in the records read so far and in the very first ones.

    Training may read tokens from a cache, and only some columns of a table, so those are read once more.
    """
    shard = source.shards[0]
    if isinstance(shard, FileShard) and shard.format in ("parquet", "arrow"):
        shard = replace(shard, all_columns=True)
    with suppress(UserError):  # a column that training does not read may be too large
        data.encoder(source).encode(first_records([shard], 64))
    return sorted(source.notes.unused)


def source_figures(found: Survey, stage: StagePlan) -> list[dict[str, Any]]:
    """Shares and epochs are the plan's. Where the plan has not measured a stream, the survey may have."""
    sample_fill = found.packing_figures()["fill"] or 1
    sources = []
    for number, (source, planned) in enumerate(zip(found.data.sources, stage.sources)):
        tokens = epoch_tokens(found, number)
        epochs = planned.epochs
        if epochs is None and tokens:
            epochs = planned.tokens * sample_fill / tokens
        sources.append(
            {
                "name": source.name,
                "share": planned.share,
                "order": found.orders[number],
                "epoch_tokens": tokens,
                "epochs": epochs,
                **asdict(found.counts[number]),
                "targets": found.source_targets[number],
                "cut_targets": found.cut_targets[number],
                "unused": found.unused[number],
                "megatron": isinstance(source.shards[0], MegatronShard),
            }
        )
    return sources


def figures(found: Survey, strategies: dict[str, Survey], stage: StagePlan) -> dict[str, Any]:
    """What `--json` prints."""
    data = found.data
    lengths = np.repeat(list(found.lengths), list(found.lengths.values())) if found.lengths else [0]
    percentiles = np.percentile(lengths, [0, 50, 90, 99, 100], method="nearest").tolist()
    return {
        **asdict(sum(found.counts, Counts())),
        "tokens": found.tokens,
        "shared_tokens": found.shared_tokens,
        "targets": found.source_targets.total(),
        "weight": found.weight,
        "cut_targets": found.cut_targets.total(),
        **found.packing_figures(),
        "sampled": found.sampled,
        "order": "stream" if "stream" in found.orders else "global",
        "seq_len": data.seq_len,
        "strategy": data.packing.strategy,
        "share_prefixes": data.packing.share_prefixes,
        "lengths": dict(zip(["min", "median", "p90", "p99", "max"], percentiles)),
        "steps": stage.steps,
        "global_batch_size": stage.batch.global_rows,
        "sources": source_figures(found, stage),
        "strategies": {name: other.packing_figures() for name, other in strategies.items()},
    }


def _rows_key(stage: StagePlan) -> Hashable:
    return stage.data.mix, stage.data.seq_len, stage.data.packing


def stage_figures(
    stages: Sequence[StagePlan],
    inputs: Inputs,
    found: Survey,
    most_tokens: int,
    progress: Callable[[int], None],
) -> list[dict[str, Any]]:
    """Each planned stage, with its sources' epochs so far. `found` is the survey of the first stage."""
    surveys = {_rows_key(stages[0]): found}
    totals: dict[SourceConfig, float | None] = {}
    figures = []
    for stage in stages:
        key = _rows_key(stage)
        if key not in surveys:
            surveys[key] = survey(inputs.listed(stage), most_tokens, progress)
        sources = source_figures(surveys[key], stage)
        for config, entry in zip(stage.data.mix, sources):
            before = totals.get(config.unweighted, 0.0)
            total = None if before is None or entry["epochs"] is None else before + entry["epochs"]
            entry["total_epochs"] = totals[config.unweighted] = total
        figures.append(
            {
                "start_step": stage.start_step,
                "steps": stage.steps,
                "global_batch_size": stage.batch.global_rows,
                "seq_len": stage.data.seq_len,
                "fill": surveys[key].packing_figures()["fill"],
                "sources": sources,
            }
        )
    return figures
