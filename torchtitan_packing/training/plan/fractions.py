"""Turns `validation.fraction` into a validation set for each training source, and refuses what would leak."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from torchtitan_packing.data.dataset import sources_in
from torchtitan_packing.data.documents.held_out import collect
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.sources.records import Tokens
from torchtitan_packing.data.sources.source import LoaderShard, Source
from torchtitan_packing.data.store.cache import as_tokenized
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.plan.kept import FRACTION
from torchtitan_packing.training.plan.split_sources import SplitSource

logger = logging.getLogger(__name__)

_MOST_TOKENS_OF_A_SET = 1 << 20
_TOKENS_OF_ALL_SETS = 1 << 22
_LEAST_TOKENS_OF_A_SET = 1 << 16

Records = list[tuple[Tokens, ...]]


class HeldOut(NamedTuple):
    data: OpenData
    """The sources of all stages."""

    entries: list[SplitSource]
    """One for each of those sources."""

    remembered: tuple[SplitSource, ...]
    """All that the run has split so far, for its checkpoints."""


def tokens_of_a_set(sources: int) -> int:
    """The bound on each set. A large mix gets smaller sets, because every start collects them all."""
    return min(max(_TOKENS_OF_ALL_SETS // sources, _LEAST_TOKENS_OF_A_SET), _MOST_TOKENS_OF_A_SET)


def check_not_raised(fraction: float, state: RunState, resumes_data: bool = False) -> None:
    """Even a source that is new to the run may repeat records that the run has trained on."""
    if saved := sources_in(state.data):
        before = min(source.layout.held_out for source in saved)
    elif state.step or state.derived or resumes_data:
        before = (state.derived or {}).get(FRACTION, 0)
    else:
        return
    if fraction > before:
        raise UserError(
            f"validation.fraction is {fraction:g}, but this run has held out only {before:g}, so it may have "
            f"trained on the records that would be scored. Set it to {before:g}, name other data in "
            "validation.dataset, or begin a new run in another job.dump_folder."
        )


def name_sources(held_out: HeldOut, taken: Collection[str]) -> dict[str, int]:
    """Each source's number, by the name of its set. A text and its store, which have one entry, count once."""
    named: dict[str, int] = {}
    for number, (source, entry) in enumerate(zip(held_out.data.sources, held_out.entries)):
        if all(held_out.entries[other] is not entry for other in named.values()):
            named[next(name for name in _names(source) if name not in named and name not in taken)] = number
    return named


def _names(source: Source) -> Iterator[str]:
    yield source.name
    if selection := source.config.selection:
        yield f"{source.name} ({', '.join(selection.values())})"
    yield from (f"{source.name} ({number})" for number in count(2))


def collect_records(held_out: HeldOut, numbers: dict[str, int], most_tokens: int) -> dict[str, Records]:
    """The records of each set. A source of which nothing is held out has no set."""
    data = held_out.data
    fraction = data.held_out
    sets = {}
    for name, number in numbers.items():
        source = as_tokenized(data.sources[number], data.tokenizer, data.vocab_size, data.packing.seed)
        files = held_out.entries[number].scored_files
        found = collect(source, files, data.encoder(source), fraction, most_tokens)
        if not found.records:
            logger.warning(
                "validation.fraction holds out no record of %s, so that source is not scored.", name
            )
            continue
        sets[name] = found.records
        amount = f"{len(found.records):,} records with {found.tokens:,} tokens"
        scored = f"which is {amount}" if found.is_whole else f"and scores {amount} of that"
        logger.info("Validation holds out %g%% of %s, %s.", 100 * fraction, name, scored)
    return sets


def as_set(source: Source, records: Records) -> Source:
    """A source of these records alone. All their targets are scored, whatever training would leave out."""
    shard = LoaderShard(source.name, records, records.copy)
    config = replace(source.config, overflow="split")
    return Source(config, [shard], stored=True, tokenizer_digest=source.tokenizer_digest)
