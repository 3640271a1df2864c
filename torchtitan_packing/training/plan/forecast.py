"""Predicts from the sources' sizes how long the data lasts, and what each source gives in each stage."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchtitan_packing.data.open import DataSettings
from torchtitan_packing.data.packing.settings import Order, SharePrefixes
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.training.plan.values import SourceForecast, StagePlan


class EpochSize(NamedTuple):
    """One pass over one source, at one row length and with one kind of sharing."""

    rows: float
    tokens: float
    shared_tokens: float = 0


SizeKey = tuple[SourceConfig, int, SharePrefixes | None]


def size_keys(data: DataSettings) -> list[SizeKey]:
    return [(source.unweighted, data.seq_len, data.packing.share_prefixes) for source in data.mix]


class TreeTrial(NamedTuple):
    """What a sample takes as trees, relative to what it takes merged in the shortest rows."""

    seq_len: int
    tokens: float
    padded: float
    """The tokens with their rows' padding."""


class LongestChat(NamedTuple):
    tokens: int
    """0 for plain text."""

    is_exact: bool
    """Of a stream, only the first records are known."""


@dataclass(frozen=True)
class DataFacts:
    """What has been measured of the training data. A source is named by its config without the weight."""

    orders: Mapping[SourceConfig, Order] = field(default_factory=dict)
    longest_chats: Sequence[LongestChat] = ()
    """Of each source whose rows have the length that is to be derived."""

    tree_trials: Sequence[TreeTrial] = ()
    """For each length that the rows may get, shortest first. It is empty for plain text."""

    sizes: Mapping[SizeKey, EpochSize] = field(default_factory=dict)
    """They are exact in global order. A stream's is an estimate, if there is one."""

    rows_in_stage: Mapping[int, Sequence[float]] = field(default_factory=dict)
    """By data stage: the rows that each source has left at the stage's start, until its last epoch ends."""

    counted_rows: Mapping[int, int] = field(default_factory=dict)
    """By data stage: all its rows, if its streams were read through."""

    rows_done: int = 0
    """The rows of the first stage that the run has consumed."""

    saved_data_stage: int | None = None
    """That of the loader state from which the run goes on."""

    saved_sharing: SharePrefixes | None = "off"
    """That state's `packing.share_prefixes`."""

    def sizes_of(self, data: DataSettings) -> list[EpochSize | None]:
        return [self.sizes.get(key) for key in size_keys(data)]

    def orders_of(self, data: DataSettings) -> list[Order | None]:
        return [self.orders.get(source.unweighted) for source in data.mix]


def tokens_per_row(data: DataSettings, facts: DataFacts) -> list[float]:
    return [size.tokens / size.rows if size and size.rows else data.seq_len for size in facts.sizes_of(data)]


def rows_of_one_pass(data: DataSettings, facts: DataFacts) -> float | None:
    """The rows that hold, at the mix's weights, as many tokens as all its sources have."""
    sizes = facts.sizes_of(data)
    if None in sizes:
        return None
    tokens = sum(size.tokens for size in sizes if size)
    weights = [source.weight for source in data.mix]
    rows_per_token = sum(weight / filled for weight, filled in zip(weights, tokens_per_row(data, facts)))
    return tokens * rows_per_token / sum(weights)


def forecast(stages: Sequence[StagePlan], facts: DataFacts, step: int) -> tuple[list[StagePlan], int | None]:
    """Fills in the stages' sources, for a run that has finished `step`.

    Also returns the step in which the epochs end: in one of the stages, or else as if the last stage went on.
    That is None if the data repeats, or a size is unknown.
    """
    epochs_read: dict[SourceConfig, float] = defaultdict(float)
    planned = []
    data_end = None
    rows_done = facts.rows_done
    for stage in stages:
        data = stage.data
        rows_left = _rows_left(data, facts, epochs_read)
        batch = stage.batch.global_rows
        if data_end is None and math.inf not in rows_left:
            all_rows = facts.counted_rows.get(data.stage, sum(rows_left))
            last_step = step + math.ceil(max(all_rows - rows_done, 0) / batch)
            if last_step < stage.last_step or stage is stages[-1]:
                data_end = last_step
        rows = rows_done + max(stage.last_step - step, 0) * batch
        sources = _source_forecasts(data, facts, rows, rows_left)
        for config, source in zip(data.mix, sources):
            epochs_read[config.unweighted] += source.epochs or 0
        planned.append(replace(stage, sources=sources))
        step = stage.last_step
        rows_done = 0
    return planned, data_end


def _rows_left(
    data: DataSettings, facts: DataFacts, epochs_read: Mapping[SourceConfig, float]
) -> Sequence[float]:
    if data.stage in facts.rows_in_stage:
        return facts.rows_in_stage[data.stage]
    return [
        max(data.epochs - epochs_read[source.unweighted], 0) * size.rows if data.epochs and size else math.inf
        for source, size in zip(data.mix, facts.sizes_of(data))
    ]


def _source_forecasts(
    data: DataSettings, facts: DataFacts, rows: float, rows_left: Sequence[float]
) -> tuple[SourceForecast, ...]:
    filled = tokens_per_row(data, facts)
    # Weights are shares of the tokens, so a source whose rows are emptier gives more of them.
    rates = [source.weight / tokens for source, tokens in zip(data.mix, filled)]
    given = _share_out(rows, rates, rows_left)
    tokens = [own_rows * own_tokens for own_rows, own_tokens in zip(given, filled)]
    total = sum(tokens) or 1
    forecasts = []
    for source, order, own, size in zip(data.mix, facts.orders_of(data), tokens, facts.sizes_of(data)):
        known = SourceForecast(source.name, order, own, own / total)
        if size and size.tokens:
            saved = size.shared_tokens / (size.tokens + size.shared_tokens)
            known = replace(known, epochs=own / size.tokens, saved=saved)
        forecasts.append(known)
    return tuple(forecasts)


def _share_out(rows: float, rates: Sequence[float], limits: Sequence[float]) -> list[float]:
    """Splits `rows` in proportion to `rates`. A source that reaches its limit leaves the rest to the others."""
    given = [0.0] * len(rates)
    rate_left = sum(rates)
    for source in sorted(range(len(rates)), key=lambda source: limits[source] / rates[source]):
        given[source] = min(limits[source], rows * rates[source] / max(rate_left, rates[source]))
        rows -= given[source]
        rate_left -= rates[source]
    return given
