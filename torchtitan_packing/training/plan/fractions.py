"""Turns `validation.fraction` into a validation set for each training source, and refuses what would leak."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count, permutations
from typing import Any

from torchtitan_packing.data.dataset import sources_in
from torchtitan_packing.data.documents.held_out import collect
from torchtitan_packing.data.documents.transforms import identify
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.state import SourceState
from torchtitan_packing.data.sources.records import Tokens
from torchtitan_packing.data.sources.source import LoaderShard, Source
from torchtitan_packing.data.store.cache import as_tokenized
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.plan.held_out import File, FileSet
from torchtitan_packing.training.plan.kept import FRACTION

logger = logging.getLogger(__name__)

_MOST_TOKENS_OF_A_SET = 1 << 20
_TOKENS_OF_ALL_SETS = 1 << 22
_LEAST_TOKENS_OF_A_SET = 1 << 16

Records = list[tuple[Tokens, ...]]


def tokens_of_a_set(sources: int) -> int:
    """The bound on each set. A large mix gets smaller sets, because every start collects them all."""
    return min(max(_TOKENS_OF_ALL_SETS // sources, _LEAST_TOKENS_OF_A_SET), _MOST_TOKENS_OF_A_SET)


def check_not_raised(fraction: float, state: RunState, resumes_data: bool = False) -> None:
    """Even a source that is new to the run may repeat records that the run has trained on."""
    if saved := sources_in(state.data):
        before = min(source.layout.held_out for source in saved)
    elif state.step or resumes_data:
        before = (state.derived or {}).get(FRACTION, 0)
    else:
        return
    if fraction > before:
        raise UserError(
            f"validation.fraction is {fraction:g}, but this run has held out only {before:g}, so it may have "
            f"trained on the records that would be scored. Set it to {before:g}, name other data in "
            "validation.dataset, or begin a new run in another job.dump_folder."
        )


def check_read_alike(data: OpenData, saved: Sequence[SourceState]) -> None:
    """A record's tokens decide its side, so a file that is read in two ways would have records on both."""
    texts = [source.identity for source in saved]
    for source in data.sources:
        texts += source.made_of or [identify(source, data.tokenizer, data.packing.seed)]
    readings: dict[str, dict[str, Any]] = {}
    files: dict[str, list[File]] = defaultdict(list)
    for text in texts:
        # A store itself has no reading, and one of version 1 or 2 has only a digest of its text's.
        if text.reading and "digest" not in text.reading:
            reading = {key: value for key, value in text.effective_reading.items() if key != "format"}
            key = repr(sorted(reading.items()))
            readings[key] = reading
            files[key] += map(File, text.names, text.files)
    known = {key: FileSet(own) for key, own in files.items()}
    for one, other in permutations(files, 2):
        if shared := next((file for file in files[one] if file in known[other]), None):
            keys = {*readings[one], *readings[other]}
            changed = sorted(key for key in keys if readings[one].get(key) != readings[other].get(key))
            raise UserError(
                f"The run reads {shared.name} in two ways, which differ in data.{' and data.'.join(changed)}. "
                "validation.fraction decides by a record's tokens, so a record could be both trained on and "
                "scored. Read the file in one way, or set validation.fraction to 0 and name validation.dataset."
            )


def name_sources(data: OpenData, taken: Collection[str]) -> dict[str, Source]:
    """The sources by the names of their sets. Those that give the same records, as a text and its store do,
    count once."""
    named: dict[str, Source] = {}
    seen = set()
    for source in data.sources:
        text = source.origin or identify(source, data.tokenizer, data.packing.seed)
        if text.digest() not in seen:
            seen.add(text.digest())
            named[next(name for name in _names(source) if name not in named and name not in taken)] = source
    return named


def _names(source: Source) -> Iterator[str]:
    yield source.name
    if selection := source.config.selection:
        yield f"{source.name} ({', '.join(selection.values())})"
    yield from (f"{source.name} ({number})" for number in count(2))


def collect_records(data: OpenData, sources: dict[str, Source], most_tokens: int) -> dict[str, Records]:
    """The records of each set. A source of which nothing is held out has no set."""
    fraction = data.held_out
    sets = {}
    for name, source in sources.items():
        readable = as_tokenized(source, data.tokenizer, data.vocab_size, data.packing.seed)
        found = collect(readable, data.encoder(readable), fraction, most_tokens)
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
