"""Where a run's data starts: at its beginning, at a saved state, or at the start of the next data stage."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import fields, replace
from itertools import product
from typing import Any

from torchtitan_packing.data.documents.transforms import identify
from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.data.order.feeds import epoch_cursor, reread
from torchtitan_packing.data.order.sources import DataPlan, Pins, open_source, open_sources
from torchtitan_packing.data.order.state import (
    START_AFRESH,
    FeedState,
    LaneState,
    LoaderState,
    SourceState,
    Stage,
)
from torchtitan_packing.data.packing.settings import Order, PackingConfig
from torchtitan_packing.data.sources.files import SMALL_SOURCE_BYTES, FileChecksum
from torchtitan_packing.data.sources.listing import first_few, relative_names
from torchtitan_packing.data.sources.reading import Cursor, FileCursor, read_batches
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.data.sources.source import LoaderShard, Source, SourceIdentity
from torchtitan_packing.data.store.corpus import MappedShard
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import is_url

logger = logging.getLogger(__name__)

# Every other key of `[packing]` decides the rows. The order is compared for each source.
_KEYS_WITHOUT_EFFECT_ON_ROWS = {"order", "mask_documents", "reset_positions", "balance"}
_STREAM_KEYS = {"lanes", "window_rows", "shuffle_files"}


def choose_order(source: Source, packing: PackingConfig) -> Order:
    if source.stored and not isinstance(source.shards[0], MappedShard):
        if packing.order == "global":
            raise UserError(
                f"{source.name} is a token store in a bucket, where the global order would need a request for "
                'each document. Set packing.order to "auto", or copy the store to a local folder.'
            )
        return "stream"
    if packing.order != "auto":
        return packing.order
    # An iterable may have no end, and cannot tell if it changed.
    if isinstance(source.shards[0], LoaderShard):
        return "global" if source.size else "stream"
    has_few_files = len(source.shards) <= packing.shuffle_files
    is_small = source.size is not None and source.size <= SMALL_SOURCE_BYTES
    return "global" if source.stored or is_small or has_few_files else "stream"


def describe(plan: DataPlan, source: Source, share: float, order: Order) -> SourceState:
    """The source at its beginning."""
    identity = identify(source, plan.tokenizer, plan.packing.seed)
    folder = source.shards[0].name.removesuffix(identity.names[0])
    feeds = (FeedState(),) * (1 if order == "global" else plan.packing.lanes)
    return SourceState(
        source.config,
        identity,
        folder,
        source.commit,
        source.joined,
        order,
        share,
        plan.layout(source),
        feeds,
    )


def start_state(
    plan: DataPlan, sources: Sequence[SourceState] = (), parked: Sequence[SourceState] = ()
) -> LoaderState:
    """The start of a stage, at the `feeds` of `sources`. By default every source is at its beginning."""
    sources = sources or [
        describe(plan, s, share, choose_order(s, plan.packing)) for s, share in zip(plan.sources, plan.shares)
    ]
    kept = tuple(source if source.order == "global" else replace(source, feeds=()) for source in sources)
    stage = Stage(plan.stage, plan.seq_len, plan.epochs, plan.repeat, plan.packing, kept, tuple(parked))
    lanes = {
        lane: LaneState(
            lane, tuple(None if source.order == "global" else source.feeds[lane] for source in sources)
        )
        for lane in range(stage.lanes)
    }
    return LoaderState(stage, 0, lanes)


def pins_of(sources: Iterable[SourceState]) -> Pins:
    commits, checksums = {}, dict[str, FileChecksum]()
    for source in sources:
        commits[source.config.location] = source.commit
        checksums |= dict(zip(source.paths, source.identity.files))
    return Pins(commits, checksums)


def resume(listed: DataPlan, saved: LoaderState) -> tuple[DataPlan, LoaderState]:
    """Returns the plan with the files that the run began with, and the state from which it goes on."""
    before = saved.stage
    if listed.stage < before.number:
        raise UserError(f"training.data_stage is {listed.stage}, and the run is at stage {before.number}.")
    known, is_new_stage = [*before.sources, *before.parked], listed.stage > before.number
    if listed.packing.overflow == "auto" and not is_new_stage:  # The stage keeps the rows that it began with.
        listed = replace(listed, packing=replace(listed.packing, overflow=before.packing.overflow))
    stays, sources = _match(listed, saved, is_new_stage)
    plan = replace(listed, sources=sources, repeat=before.repeat)
    now = []
    for new, (source, share) in enumerate(zip(sources, plan.shares)):
        order = known[stays[new]].order if new in stays else choose_order(source, plan.packing)
        now.append(describe(plan, source, share, order))
    _check_fixed_settings(plan, before, [known[old] for old in stays.values()])
    read = {shard.name for source in sources for shard in source.shards}
    newer = [
        [shard for shard in whole.shards if shard.name not in read] if whole.commit == source.commit else []
        for whole, source in zip(listed.sources, sources)
    ]
    for new, old in stays.items():
        changed = [] if sources[new].stored else known[old].identity.changed_files(now[new].identity)
        if names := [sources[new].shards[file].name for file in changed]:
            logger.warning(
                "%s changed before it was read to its end. The run goes on with it.", first_few(names)
            )
    if is_new_stage:
        return _next_stage(plan, saved, stays, now, newer)

    if differences := _differences(plan, before, now, stays):
        stays, _ = _match(listed, saved, is_new_stage=True)
        repeats = (_repeats(source, saved) for new, source in enumerate(now) if new not in stays)
        raise UserError(
            f"The loader state does not fit this run: {'; '.join(differences)}. For a new run, give another "
            "job.dump_folder. To go on with this data and keep "
            f"the weights, set training.data_stage = {before.number + 1}: sources that stay go on where they "
            "were." + "".join(f" But {repeat}" for repeat in repeats if repeat)
        )
    for source, shards in zip(sources, newer):
        if shards:
            logger.info(
                "%s has %d files that are newer than this run. They join at the next training.data_stage.",
                source.name,
                len(shards),
            )
    places = [
        replace(old, config=new.config, identity=new.identity, folder=new.folder)
        for old, new in zip(known, now)
    ]
    return plan, replace(saved, stage=replace(before, packing=plan.packing, sources=tuple(places)))


# Which saved source each source now is


def _match(plan: DataPlan, saved: LoaderState, is_new_stage: bool) -> tuple[dict[int, int], list[Source]]:
    """Returns the saved number of each source that stays, and the sources with only their saved files."""
    known = [*saved.stage.sources, *saved.stage.parked]
    stays: dict[int, int] = {}
    sources = list(plan.sources)
    # Two sources may have the same content, so those that did not move are matched first.
    pairs = list(product(enumerate(plan.sources), enumerate(known)))
    for in_place, ((new, source), (old, candidate)) in product((True, False), pairs):
        has_moved = candidate.config.location != source.config.location
        if has_moved == in_place or new in stays or old in stays.values():
            continue
        pinned = _with_saved_files(source, candidate)
        identity = identify(pinned, plan.tokenizer, saved.stage.packing.seed)
        is_same = _is_same(pinned, identity, candidate)
        if is_same or (in_place and _is_repair(plan, pinned, identity, saved, old, is_new_stage)):
            stays[new], sources[new] = old, pinned
    return stays, sources


def _is_same(source: Source, identity: SourceIdentity, saved: SourceState) -> bool:
    """Whether the source has the saved data, at any location, or is the token store of that data."""
    # A remote file has no whole checksum. While it stays in place, its tag stands in for one.
    compare_tags = is_url(saved.folder) and saved.config.location == source.config.location
    return identity.matches(saved.identity, compare_tags) or bool(
        source.origin and source.origin.matches(saved.identity)
    )


def _with_saved_files(source: Source, saved: SourceState) -> Source:
    if source.commit != saved.commit and source.config.location == saved.config.location:
        [source] = open_sources([source.config], pins_of([saved]))
    if saved.config.special_tokens == "text" and not source.config.special_tokens:
        source = replace(source, config=replace(source.config, special_tokens="text"))
    shards = in_saved_order(source, saved.paths, saved.config) or source.shards
    joined = saved.joined if len(shards) == len(saved.paths) else ()
    if (list(shards), joined) == (list(source.shards), source.joined):
        return source
    return replace(source, shards=shards, joined=joined)


def in_saved_order(source: Source, paths: Sequence[str], saved: SourceConfig) -> list[Any]:
    """The source's shards at these paths, or none if one is gone. Their folder may have moved."""
    shards = _at_paths(source, paths)
    is_listed = not (source.commit or isinstance(source.shards[0], LoaderShard))
    if not shards and is_listed and source.config.location == saved.location:
        with suppress(UserError):  # The folder's split may no longer include all files of the run.
            return _at_paths(open_source(replace(source.config, split="all")), paths)
    return shards


def _at_paths(source: Source, paths: Sequence[str]) -> list[Any]:
    by_path, names = {shard.name: shard for shard in source.shards}, relative_names(paths)
    folders = [path.removesuffix(names[0]) for path in by_path if f"/{path}".endswith(f"/{names[0]}")]
    # Of several folders with such names, the one whose path ends most like the earlier one's comes first.
    folders.sort(key=lambda folder: -len(os.path.commonprefix([(folder + names[0])[::-1], paths[0][::-1]])))
    whole = (folder for folder in folders if all(folder + name in by_path for name in names))
    return next(([by_path[folder + name] for name in names] for folder in whole), [])


def _is_repair(
    plan: DataPlan, source: Source, now: SourceIdentity, saved: LoaderState, old: int, is_new_stage: bool
) -> bool:
    """Whether only files have changed that no lane had read to its end.

    A file that has grown, as one does that was cut short, is accepted at once. Any other change could be an
    accident, and waits for a new stage.
    """
    if old >= len(saved.stage.sources) or saved.stage.sources[old].order == "global":
        return False
    then = saved.stage.sources[old].identity
    if replace(then, files=()) != replace(now, files=()):
        return False
    changed = then.changed_files(now, compare_tags=is_url(saved.stage.sources[old].folder))
    starts_alike = {file for file in changed if then.files[file].starts_like(now.files[file])}
    if len(changed) == len(now.files) and not starts_alike:
        return False
    if not (is_new_stage or all(now.files[file].size > then.files[file].size for file in changed)):
        return False
    for lane in saved.lanes.values():
        own = {entry.file for entry in epoch_cursor(saved.stage, source, 0, lane.lane).files} & set(changed)
        if own and (feed := lane.feeds[old]) and feed.next_epoch:
            left = _files_left(plan, source, feed) if feed.next_epoch == 1 else []
            may_change = {at.file for at in left if not at.position.record or at.file in starts_alike}
            if not own <= may_change:
                return False
    return True


def _files_left(plan: DataPlan, source: Source, feed: FeedState) -> list[FileCursor]:
    """The files that a feed has yet to read in its epoch. There are none if its blocks have changed."""
    cursors = list(feed.queued)
    with suppress(UserError):
        for block in feed.begun:
            reader = reread(source, plan.encoder(source), block)[1]
        cursors += [reader.cursor] if feed.begun else []
        settled = (next(read_batches(source.shards, cursor), (Cursor(),))[0] for cursor in cursors)
        return [entry for cursor in settled for entry in cursor.files]
    return []


# Refusals


def _check_fixed_settings(plan: DataPlan, before: Stage, staying: list[SourceState]) -> None:
    """Refuses the changes that not even a new stage can make."""
    found = []
    if before.sources[0].identity.tokenizer != plan.tokenizer.identity:
        found.append(
            f"the tokenizer was {before.sources[0].identity.tokenizer} and is {plan.tokenizer.identity}"
        )
    orders = {source.order for source in staying}
    if plan.packing.order != "auto" and (others := orders - {plan.packing.order}):
        found.append(f"packing.order was {others.pop()!r} and is {plan.packing.order!r}")
    if "stream" in orders:
        found += _changed("packing.", vars(before.packing), vars(plan.packing), ["lanes"])
    if found:
        raise UserError(
            f"The loader state does not fit this run: {'; '.join(found)}. Restore that, or {START_AFRESH}."
        )


def _changed(prefix: str, then: dict[str, Any], now: dict[str, Any], keys: Iterable[str]) -> list[str]:
    return [f"{prefix}{key} was {then[key]!r} and is {now[key]!r}" for key in keys if then[key] != now[key]]


def _differences(plan: DataPlan, before: Stage, now: list[SourceState], stays: dict[int, int]) -> list[str]:
    ignored = _KEYS_WITHOUT_EFFECT_ON_ROWS | (set() if before.lanes else _STREAM_KEYS)
    keys = [field.name for field in fields(PackingConfig) if field.name not in ignored]
    found = _changed("training.", vars(before), vars(plan), ["seq_len", "epochs"])
    found += _changed("packing.", vars(before.packing), vars(plan.packing), keys)
    if len(before.sources) != len(now) or any(new != old for new, old in stays.items()):
        then, names = ([source.config.name for source in side] for side in (before.sources, now))
        return [*found, f"the data sources were {then} and are {names}"]
    for number, (a, b) in enumerate(zip(before.sources, now)):
        prefix = f"for {b.config.name}, "
        found += [] if number in stays else _other_tokens(a, b)
        found += _changed(prefix + "data.", vars(a.config), vars(b.config), ["overflow"])
        if abs(a.share - b.share) > 1e-12:
            found.append(f"{prefix}the weight as a share was {a.share:.12g} and is {b.share:.12g}")
    return found


def _other_tokens(a: SourceState, b: SourceState) -> list[str]:
    then, now = a.identity, b.identity
    changed = then.changed_files(now, compare_tags=is_url(a.folder))
    if len(then.files) == len(now.files) and not changed:
        keys = sorted(then.reading.keys() | now.reading.keys())
        defaults = {key: getattr(ReadOptions, key, None) for key in keys}
        return _changed(f"for {b.config.name}, data.", defaults | then.reading, defaults | now.reading, keys)
    sizes = [
        f"{len(side.files)} files, size {sum(file.size for file in side.files):,}" for side in (then, now)
    ]
    text = (
        f"the data was {a.config.name} ({sizes[0]}) and is {b.config.name} ({sizes[1]}), with other content"
    )
    if a.config.name == b.config.name and (gone := sorted(set(then.names) - set(now.names))):
        return [
            f"{text}: {first_few(gone)} are gone (an empty file can stand in for one that was not yet read)"
        ]
    return [
        f"{text} in {first_few([now.names[file] for file in changed])}" if then.names == now.names else text
    ]


def _repeats(source: SourceState, saved: LoaderState) -> str | None:
    """For a source that starts at its beginning, says which data that the run has seen comes again, if any."""
    files = {file[:3] for file in source.identity.files if file.size and file.head}
    for other in (*saved.stage.sources, *saved.stage.parked):
        shares_files = not files.isdisjoint(file[:3] for file in other.identity.files)
        is_its_text = not other.identity.reading and other.identity.names == source.identity.names
        if other.config.location == source.config.location or shares_files or is_its_text:
            return (
                f"{source.config.name} is a new source, because {'; '.join(_other_tokens(other, source))}. So "
                f"its data comes again: about {saved.consumed_tokens(other):,} tokens of it have been trained on."
            )
    return None


# The next stage


def _next_stage(
    plan: DataPlan, saved: LoaderState, stays: dict[int, int], now: list[SourceState], newer: list[list[Any]]
) -> tuple[DataPlan, LoaderState]:
    """Sources that stay go on where they were, with their newer files. The others are parked."""
    known = [*_paused_sources(plan, saved, stays), *saved.stage.parked]
    sources = list(plan.sources)
    for new, source in enumerate(plan.sources):
        if new not in stays:
            if repeats := _repeats(now[new], saved):
                logger.warning("Data stage %d: %s", plan.stage, repeats)
            continue
        old = known[stays[new]]
        assert old
        feeds = old.feeds
        if newer[new]:
            source = sources[new] = replace(
                source, shards=[*source.shards, *newer[new]], joined=(*source.joined, len(source.shards))
            )
            now[new] = describe(plan, source, now[new].share, old.order)
            if old.order == "stream":
                stage = replace(saved.stage, packing=plan.packing)
                feeds = tuple(
                    _with_newest_files(feed, stage, source, lane) for lane, feed in enumerate(feeds)
                )
            names = first_few([shard.name for shard in newer[new]])
            logger.info("Data stage %d: %s gains %s.", plan.stage, source.name, names)
        now[new] = replace(now[new], feeds=feeds, tokens=old.tokens)
        logger.info("Data stage %d: %s goes on where it was.", plan.stage, source.name)
    parked = [old for number, old in enumerate(known) if old and number not in stays.values()]
    # A streamed source's place means nothing in other lanes.
    parked = [old for old in parked if old.order == "global" or len(old.feeds) == plan.packing.lanes]
    plan = replace(plan, sources=sources)
    return plan, start_state(plan, now, parked)


def _with_newest_files(feed: FeedState, stage: Stage, source: Source, lane: int) -> FeedState:
    """The newest files are read at the end of the lane's current epoch. Later epochs have them anyway."""
    if not feed.next_epoch:
        return feed
    newest = epoch_cursor(stage, source, feed.next_epoch - 1, lane, groups=slice(-1, None))
    return replace(feed, queued=(*feed.queued, newest))


def _paused_sources(
    plan: DataPlan, saved: LoaderState, stays: dict[int, int]
) -> Sequence[SourceState | None]:
    """The saved stage's sources, each where the run stopped. They are None if they are gone and none stays."""
    before, successors = saved.stage, {old: plan.sources[new] for new, old in stays.items()}
    sources = []
    for old, source in enumerate(before.sources):
        try:
            sources.append(successors.get(old) or _reopened(plan, source, before.packing.seed))
        except UserError as error:
            if min(successors, default=len(before.sources)) >= len(before.sources):
                return [None] * len(before.sources)
            raise UserError(
                f"The change of stage must read {source.config.name} once more, to find where the other sources "
                f"stand. {error} Restore it, or {START_AFRESH}."
            ) from error
    with closing(RowEngine(replace(plan, sources=sources), saved)) as engine:
        places = engine.paused()
    return [
        replace(s, feeds=feeds, tokens=saved.consumed_tokens(s), share=0.0)
        for s, feeds in zip(before.sources, places)
    ]


def _reopened(plan: DataPlan, saved: SourceState, seed: int) -> Source:
    [source] = open_sources([saved.config], pins_of([saved]))
    source = _with_saved_files(source, saved)
    if not _is_same(source, identify(source, plan.tokenizer, seed), saved):
        raise UserError("Its content has changed.")
    return source
