"""Goes on from a saved state: in the same data stage, or at the start of the next one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from torchtitan_packing.data.order.dealing import dealt_by_size, is_merged, with_newest_files
from torchtitan_packing.data.order.differences import check_fixed_settings, differences, other_tokens
from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.data.order.matching import SavedSources, as_it_was, match_sources
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.start import choose_order, describe, start_state
from torchtitan_packing.data.order.state import START_AFRESH, LoaderState, SourceState
from torchtitan_packing.data.sources.amounts import deal_of
from torchtitan_packing.data.sources.folders import first_few
from torchtitan_packing.data.sources.source import Reopen, Source
from torchtitan_packing.data.store.bucket import file_name
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import is_outage

logger = logging.getLogger(__name__)


def resume(
    listed: OpenData, saved: LoaderState, reopen: Reopen, log: logging.Logger = logger
) -> tuple[OpenData, LoaderState]:
    """Returns the data with the files that the run began with, and the state from which it goes on."""
    before = saved.stage
    if listed.stage < before.number:
        raise UserError(f"training.data_stage is {listed.stage}, and the run is at stage {before.number}.")
    is_new_stage = listed.stage > before.number
    if listed.packing.overflow == "auto" and not is_new_stage:  # The stage keeps the rows that it began with.
        listed = replace(listed, packing=replace(listed.packing, overflow=before.packing.overflow))
    if listed.packing.lanes is None and before.lanes and not is_new_stage:
        listed = replace(listed, packing=replace(listed.packing, lanes=before.lanes))
    sharing = before.packing.share_prefixes
    if listed.packing.share_prefixes is None and (sharing == "off" or not is_new_stage):
        listed = replace(listed, packing=replace(listed.packing, share_prefixes=sharing))
    known = before.known_sources
    stays, sources = match_sources(listed, saved, is_new_stage, reopen)
    data = replace(listed, sources=sources, repeat=before.repeat)
    now = []
    for new, (source, share) in enumerate(zip(sources, data.shares)):
        order = known[stays[new]].order if new in stays else choose_order(source, data.packing)
        now.append(describe(data, source, share, order))
    check_fixed_settings(data, before, [known[old] for old in stays.values()])
    for new, old in stays.items():
        changed = known[old].identity.changed_files(now[new].identity)
        if changed and not sources[new].stored:
            names = first_few([sources[new].shards[file].name for file in changed])
            log.warning("%s changed before it was read to its end. The run goes on with it.", names)
    newer = _newer_files(listed, sources)
    if is_new_stage:
        return _next_stage(data, saved, stays, now, newer, reopen, log)

    if found := differences(data, before, now, stays):
        stays, _ = match_sources(listed, saved, True, reopen)
        raise UserError(
            f"The loader state does not fit this run: {'; '.join(found)}. For a new run, give another "
            f"job.dump_folder. To go on with this data and keep the weights, set training.data_stage = "
            f"{before.number + 1}: sources that stay go on where they were."
            + "".join(f" But {repeat}" for repeat in _repeats(now, stays, saved))
        )
    for source, shards in zip(sources, newer):
        if shards:
            log.info(
                "%s has %d files that are newer than this run. They join at the next training.data_stage.",
                source.name,
                len(shards),
            )
    places = [
        replace(old, config=new.config, identity=new.identity, folder=new.folder)
        for old, new in zip(known, now)
    ]
    for number, place in enumerate(places):
        if place.order == "stream" and is_merged(saved):
            sources[number] = dealt_by_size(
                sources[number], [lane.feeds[number] for lane in saved.lanes.values()]
            )
            places[number] = replace(place, deal=deal_of(sources[number]))
    data = replace(data, sources=sources)
    return data, replace(saved, stage=replace(before, packing=data.packing, sources=tuple(places)))


def _newer_files(listed: OpenData, sources: list[Source]) -> list[list[Any]]:
    """For each source, the files that are listed now, and that the run does not read."""
    read = {file_name(shard.name) for source in sources for shard in source.shards}
    return [
        [shard for shard in whole.shards if shard.name not in read] if whole.commit == source.commit else []
        for whole, source in zip(listed.sources, sources)
    ]


def _repeats(now: list[SourceState], stays: dict[int, int], saved: LoaderState) -> Iterator[str]:
    """For each source that starts at its beginning, says which data that the run has seen comes again."""
    known = SavedSources(saved)
    for new, source in enumerate(now):
        if new not in stays and (other := known.sharing_data_with(source)):
            yield (
                f"{source.config.name} is a new source, because {'; '.join(other_tokens(other, source))}. So "
                f"its data comes again: about {saved.consumed_tokens(other):,} tokens of it have been trained on."
            )


def _next_stage(
    data: OpenData,
    saved: LoaderState,
    stays: dict[int, int],
    now: list[SourceState],
    newer: list[list[Any]],
    reopen: Reopen,
    log: logging.Logger,
) -> tuple[OpenData, LoaderState]:
    """Sources that stay go on where they were, with their newer files. The others are parked."""
    known = [*_paused_sources(data, saved, stays, reopen), *saved.stage.parked]
    for repeat in _repeats(now, stays, saved):
        log.warning("Data stage %d: %s", data.stage, repeat)
    sources = list(data.sources)
    for new, number in sorted(stays.items()):
        source = sources[new]
        old = known[number]
        assert old
        feeds = old.feeds
        if newer[new]:
            joined = (*source.joined, len(source.shards))
            source = replace(source, shards=[*source.shards, *newer[new]], joined=joined)
            sources[new] = source
            now[new] = describe(data, source, now[new].share, old.order)
            if old.order == "stream":
                stage = replace(saved.stage, packing=replace(data.packing, lanes=len(feeds)))
                feeds = with_newest_files(feeds, stage, source)
            names = first_few([shard.name for shard in newer[new]])
            log.info("Data stage %d: %s gains %s.", data.stage, source.name, names)
        now[new] = replace(now[new], feeds=feeds, tokens=old.tokens)
        if old.order == "stream":
            sources[new] = dealt_by_size(source, feeds)
            now[new] = replace(now[new], deal=deal_of(sources[new]))
        log.info("Data stage %d: %s goes on where it was.", data.stage, source.name)
    staying = set(stays.values())
    parked = [old for number, old in enumerate(known) if old and number not in staying]
    data = replace(data, sources=sources)
    state = start_state(data, now, parked)
    return replace(data, packing=state.stage.packing), state


def _paused_sources(
    data: OpenData, saved: LoaderState, stays: dict[int, int], reopen: Reopen
) -> Sequence[SourceState | None]:
    """The saved stage's sources, each at the position where the run stopped.

    If an old source is gone and the new stage keeps none of them, no position is needed, and every
    entry is None.
    """
    before = saved.stage
    successors = {old: data.sources[new] for new, old in stays.items()}
    sources = []
    for old, source in enumerate(before.sources):
        try:
            sources.append(successors.get(old) or as_it_was(data, source, before.packing.seed, reopen))
        except UserError as error:
            if is_outage(error):
                raise
            if successors.keys().isdisjoint(range(len(before.sources))):
                return [None] * len(before.sources)
            raise UserError(
                f"The change of stage must read {source.config.name} once more, to find where the other sources "
                f"stand. {error} Restore it, or {START_AFRESH}."
            ) from error
    with closing(RowEngine(replace(data, sources=sources), saved)) as engine:
        places = engine.paused()
    return [
        replace(source, feeds=feeds, tokens=saved.consumed_tokens(source), share=0.0)
        for source, feeds in zip(before.sources, places)
    ]
