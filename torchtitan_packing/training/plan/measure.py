"""Measures the training data for `derive`. Sources in global order are tokenized here, before step 1."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from torchtitan_packing.data.open import RunOnce
from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.data.order.feeds import block_tokens
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.sampling import estimate_epoch, longest_of_first_chats
from torchtitan_packing.data.order.start import choose_order, start_state
from torchtitan_packing.data.order.state import LoaderState
from torchtitan_packing.data.sources.files import SMALL_SOURCE_BYTES
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import FileShard, Source
from torchtitan_packing.data.store.cache import whole_corpus
from torchtitan_packing.training.plan.data import TrainingData
from torchtitan_packing.training.plan.defaults import Derived
from torchtitan_packing.training.plan.forecast import (
    DataFacts,
    EpochSize,
    LongestChat,
    SizeKey,
    TreeTrial,
    size_keys,
)
from torchtitan_packing.training.plan.kept import SHARE_PREFIXES
from torchtitan_packing.training.plan.stages import naming_stage
from torchtitan_packing.training.plan.trials import tree_trials
from torchtitan_packing.training.plan.values import StagePlan

_MUCH_OF_A_SOURCE = 0.1
_COUNTED_TOKENS = 1 << 26

# A change of stage that is only rehearsed says nothing. The run logs it when it happens.
SILENT = logging.Logger("rehearsal", logging.CRITICAL)

Derive = Callable[[DataFacts], Derived]
ChooseTrials = Callable[[DataFacts], Sequence[TreeTrial]]


def measure_data(
    data: TrainingData, derive: Derive, run_once: RunOnce, whole: bool, fitting: ChooseTrials | None = None
) -> tuple[TrainingData, DataFacts]:
    """Returns the data with the order of each source settled, and the facts about it.

    What is worth measuring depends on the plan, so this works from drafts that `derive` makes of the facts
    so far. Unless `whole` is set, a source is tokenized only if some unset key depends on its size.
    On a GPU, `fitting` gives those trials of trees for which the card has room.
    """
    facts = _facts(data, derive, run_once, whole, fitting)
    if much_read := _much_read_streams(data, derive(facts)):
        sources = {
            key: source.with_order("global") if key in much_read else source
            for key, source in data.sources.items()
        }
        data = replace(data, sources=sources)
        estimates = {key: size for key, size in facts.sizes.items() if key[0] not in much_read}
        facts = _facts(data, derive, run_once, whole, fitting, estimates)
    draft = derive(facts)
    if draft.stages[0].data.epochs and (whole or draft.needs_sizes):
        facts = _with_rows_left(facts, data, draft, run_once)
    return data, facts


def _facts(
    data: TrainingData,
    derive: Derive,
    run_once: RunOnce,
    whole: bool,
    fitting: ChooseTrials | None,
    known: dict[SizeKey, EpochSize] | None = None,
) -> DataFacts:
    draft = derive(DataFacts())
    packing = draft.stages[0].data.packing
    orders = {key: choose_order(source, packing) for key, source in data.sources.items()}
    facts = replace(data.saved_facts(), orders=orders)
    if data.saved is None:
        facts = replace(facts, longest_chats=_longest_chats(data, draft))
        if _needs_trials(draft):
            trials = run_once(partial(tree_trials, data, derive(facts)))
            facts = replace(facts, tree_trials=trials)
            if fitting:
                facts = replace(facts, tree_trials=fitting(facts))
    draft = derive(facts)

    sizes = dict(known or {})
    tokenizes = whole or draft.needs_sizes or draft.batch_needs_sizes
    rows_done = 0
    for stage in draft.stages:
        is_first = stage is draft.stages[0]
        keys = size_keys(stage.data)
        if not is_first and all(key in sizes for key in keys):
            continue
        with naming_stage(stage.start_step):
            opened, state = data.going_on(stage.data, data.saved if is_first else None, SILENT)
            if tokenizes:
                with closing(RowEngine(opened, state)) as engine:
                    for number, feed in engine.prepare().items():
                        counts = feed.whole.counts
                        sizes[keys[number]] = EpochSize(feed.whole.rows, counts.tokens, counts.shared_tokens)
            for number, (key, source, saved) in enumerate(zip(keys, opened.sources, state.stage.sources)):
                is_wanted = key not in sizes and saved.order == "stream" and _needs_estimate(source, draft)
                if is_wanted and (estimate := run_once(partial(estimate_epoch, opened, state.stage, number))):
                    sizes[key] = EpochSize(*estimate)
        if is_first:
            rows_done = state.row
    return replace(facts, sizes=sizes, rows_done=rows_done)


def _longest_chats(data: TrainingData, draft: Derived) -> list[LongestChat]:
    """Measures the sources of the stages whose row length is unset."""
    chats = {}
    for stage in draft.stages[: draft.stages_with_open_length]:
        listed = data.listed(stage.data)
        state = start_state(listed).stage
        for config, source, saved in zip(stage.data.mix, listed.sources, state.sources):
            with naming_stage(stage.start_step):
                tokens = longest_of_first_chats(listed, source)
                if tokens and saved.order == "global":
                    block = block_tokens(state, saved)
                    whole = whole_corpus(source, data.tokenizer, data.vocab_size, listed.packing.seed, block)
                    tokens = whole.corpus.longest_conversation()
            chats[config.unweighted] = LongestChat(tokens, is_exact=saved.order == "global")
    return list(chats.values())


def _needs_trials(draft: Derived) -> bool:
    """Whether the choice of trees, or a row length that leaves room for them, is still to be made."""
    if draft.kept.has_begun or draft.config.packing.why_no_trees():
        return False
    if SHARE_PREFIXES not in draft.config.given:
        return True
    return any(stage.has_trees for stage in draft.stages[: draft.stages_with_open_length])


def _needs_estimate(source: Source, draft: Derived) -> bool:
    """An estimate reads up to a few hundred megabytes, which a plain run on a remote stream is spared."""
    is_small = source.size is not None and source.size <= SMALL_SOURCE_BYTES
    return draft.needs_sizes or _may_become_global(source, draft) or (draft.batch_needs_sizes and is_small)


def _may_become_global(source: Source, draft: Derived) -> bool:
    """Whether the source is local, and neither the user nor an earlier start has chosen its order."""
    if draft.config.packing.order != "auto" or source.order or draft.kept.is_of_earlier_release:
        return False
    return all(isinstance(shard, FileShard) and shard.file.is_local for shard in source.shards)


def _much_read_streams(data: TrainingData, draft: Derived) -> set[SourceConfig]:
    """The local streams of which the run reads so much that shuffling all of them is worth their tokenizing."""
    epochs = dict.fromkeys(data.sources, 0.0)
    for stage in draft.stages:
        for config, source in zip(stage.data.mix, stage.sources):
            if source.order == "stream":
                epochs[config.unweighted] += source.epochs or 0
    much_read = (key for key, read in epochs.items() if read > _MUCH_OF_A_SOURCE)
    return {key for key in much_read if _may_become_global(data.sources[key], draft)}


def _with_rows_left(facts: DataFacts, data: TrainingData, draft: Derived, run_once: RunOnce) -> DataFacts:
    """Rehearses the changes of stage, because what a source has left is packed again for another row length.

    The global order reaches any row at once. A stream does not, so the stages after one are only estimated.
    """
    rows_in_stage = {}
    saved = data.saved
    step = draft.kept.step
    for stage in draft.stages:
        with naming_stage(stage.start_step):
            opened, state = data.going_on(stage.data, saved, SILENT)
            with closing(RowEngine(opened, state)) as engine:
                turns = {number: feed.turns or 0 for number, feed in engine.prepare().items()}
        rows_in_stage[stage.data.stage] = [
            turns[number] if number in turns else _stream_rows_left(stage, state, number, facts)
            for number in range(len(opened.sources))
        ]
        if state.stage.lanes:
            if _can_be_counted(opened, state, facts.sizes_of(stage.data)):
                end = run_once(partial(_count_rows, opened, state))
                facts = replace(facts, counted_rows={stage.data.stage: end})
            break
        rows = max(stage.last_step - step, 0) * stage.batch.global_rows
        saved = LoaderState(engine.stage, state.row + rows)
        step = max(stage.last_step, step)
    return replace(facts, rows_in_stage=rows_in_stage)


def _can_be_counted(data: OpenData, state: LoaderState, sizes: list[EpochSize | None]) -> bool:
    """Whether every stream is a token store, and the stage is so short that reading it through takes seconds."""
    pairs = zip(data.sources, state.stage.sources)
    if (
        not data.epochs
        or None in sizes
        or any(saved.order == "stream" and not own.stored for own, saved in pairs)
    ):
        return False
    stored = sum(source.size or 0 for source in data.sources if source.stored)
    in_rows = sum(size.rows for size in sizes if size) * data.seq_len
    return data.epochs * max(stored, in_rows) <= _COUNTED_TOKENS


def _count_rows(data: OpenData, state: LoaderState) -> int:
    """The number of the row after the stage's last. Lanes that end sooner give empty rows until then."""
    with closing(RowEngine(data, state)) as engine:
        end = engine.position
        while True:
            batch = range(engine.position, engine.position + state.stage.lanes)
            filled = [number for number, row in zip(batch, engine.rows(batch)) if row]
            if not filled:
                return end
            end = filled[-1] + 1
            engine.position = batch.stop


def _stream_rows_left(stage: StagePlan, state: LoaderState, number: int, facts: DataFacts) -> float:
    size = facts.sizes_of(stage.data)[number]
    if size is None or stage.data.epochs is None:
        return math.inf
    return max(stage.data.epochs * size.rows - state.stage.sources[number].tokens / stage.data.seq_len, 0)
