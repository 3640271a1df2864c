"""Finds out which saved source each source of this start is. Its data may have moved, grown or been repaired."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torchtitan_packing.data.documents.transforms import identify
from torchtitan_packing.data.order.dealing import epoch_cursor, rows_behind
from torchtitan_packing.data.order.feeds import reread
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.state import FeedState, LaneState, LoaderState, SourceState
from torchtitan_packing.data.sources.files import FileChecksum, FilesByContent
from torchtitan_packing.data.sources.hands import files_of, read_source
from torchtitan_packing.data.sources.listing import relative_names
from torchtitan_packing.data.sources.reading import Cursor, FileCursor
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import LoaderShard, Pins, Reopen, Source, SourceIdentity
from torchtitan_packing.data.store.bucket import cut_as_named, file_name
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import is_url, unless_gone


def pins_of(sources: Iterable[SourceState]) -> Pins:
    commits = {}
    checksums: dict[str, FileChecksum] = {}
    for source in sources:
        commits[source.config.location] = source.commit
        checksums |= dict(zip(source.paths, source.identity.files))
    return Pins(commits, checksums)


class SavedSources:
    """The sources of a state, with its parked ones, indexed so that a large mix resumes in linear time."""

    def __init__(self, saved: LoaderState) -> None:
        self.all = saved.stage.known_sources
        self._by_location: dict[Any, list[int]] = defaultdict(list)
        self._stores_by_names: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._cut_stores: list[int] = []
        self._by_first_file = FilesByContent[int]()
        self._by_any_file = FilesByContent[int]()
        for number, source in enumerate(self.all):
            identity = source.identity
            self._by_location[source.config.location].append(number)
            self._by_first_file.add(identity.files[0], number)
            if not identity.reading:
                self._stores_by_names[tuple(dict.fromkeys(map(file_name, identity.names)))].append(number)
            if file_name(identity.names[0]) != identity.names[0]:
                self._cut_stores.append(number)
            for file in filter(_is_telling, identity.files):
                self._by_any_file.add(file, number)

    def in_place(self, source: Source) -> list[int]:
        return self._by_location[source.config.location]

    def moved_to(self, source: Source) -> list[int]:
        """Those at another location whose first file the source has, or was tokenized from."""
        files = [shard.checksum for shard in source.shards]
        if source.origin:
            files += source.origin.files
        found = {number for file in files for number in self._by_first_file.matching(file)}
        if source.is_chunked:  # The checksums of these are those of runs of chunks.
            found.update(self._cut_stores)
        return sorted(found.difference(self.in_place(source)))

    def sharing_data_with(self, source: SourceState) -> SourceState | None:
        """The first that has the source's location or one of its files, or that is its token store."""
        found = [*self._by_location[source.config.location], *self._stores_by_names[source.identity.names]]
        for file in filter(_is_telling, source.identity.files):
            found += self._by_any_file.matching(file)
        return self.all[min(found)] if found else None


def _is_telling(file: FileChecksum) -> bool:
    return bool(file.size and file.head)


def match_sources(
    listed: OpenData, saved: LoaderState, is_new_stage: bool, reopen: Reopen
) -> tuple[dict[int, int], list[Source]]:
    """Returns the saved number of each source that stays, and the sources with only their saved files."""
    known = SavedSources(saved)
    sources = list(listed.sources)
    stays: dict[int, int] = {}
    taken: set[int] = set()

    def match(new: int, candidates: list[int], may_be_repaired: bool) -> None:
        for old in candidates:
            if old in taken:
                continue
            pinned = _with_saved_files(sources[new], known.all[old], reopen)
            identity = identify(pinned, listed.tokenizer, saved.stage.packing.seed)
            is_same = _is_same(pinned, identity, known.all[old])
            if is_same or (
                may_be_repaired and _is_repair(listed, pinned, identity, saved, old, is_new_stage)
            ):
                sources[new] = pinned.with_order(known.all[old].order)
                stays[new] = old
                taken.add(old)
                return

    # Two sources may have the same content, so those that did not move are matched first.
    for new, source in enumerate(listed.sources):
        match(new, known.in_place(source), may_be_repaired=True)
    for new, source in enumerate(listed.sources):
        if new not in stays:
            match(new, known.moved_to(source), may_be_repaired=False)
    return stays, sources


def as_it_was(data: OpenData, saved: SourceState, seed: int, reopen: Reopen) -> Source:
    """Opens a saved source that is not among this start's, and refuses it if its content has changed."""
    source = _with_saved_files(reopen(saved.config, pins_of([saved])), saved, reopen)
    if not _is_same(source, identify(source, data.tokenizer, seed), saved):
        raise UserError("Its content has changed.")
    return source


def _is_same(source: Source, identity: SourceIdentity, saved: SourceState) -> bool:
    """Whether the source has the saved data, at any location, or is the token store of that data."""
    # A remote file has no whole checksum. While it stays in place, its tag stands in for one.
    compare_tags = is_url(saved.folder) and saved.config.location == source.config.location
    is_its_store = source.origin is not None and source.origin.matches(saved.identity)
    return is_its_store or identity.matches(saved.identity, compare_tags)


def _with_saved_files(source: Source, saved: SourceState, reopen: Reopen) -> Source:
    if source.commit != saved.commit and source.config.location == saved.config.location:
        source = reopen(source.config, pins_of([saved]))
    if saved.config.special_tokens == "text" and not source.config.special_tokens:
        source = replace(source, config=replace(source.config, special_tokens="text"))
    if source.reads_weights != saved.reads_weights:
        source = replace(source, reads_weights=saved.reads_weights)
    shards = in_saved_order(source, saved.paths, saved.config, reopen) or source.shards
    joined = saved.joined if len(shards) == len(saved.paths) else ()
    deal = saved.deal if saved.order == "stream" else source.deal
    if list(shards) == list(source.shards) and (joined, deal) == (source.joined, source.deal):
        return source
    return replace(source, shards=shards, joined=joined, deal=deal)


def in_saved_order(source: Source, paths: Sequence[str], saved: SourceConfig, reopen: Reopen) -> list[Any]:
    """The source's shards at these paths, or none if one is gone. Their folder may have moved."""
    shards = _at_paths(source, paths)
    is_listed = not (source.commit or isinstance(source.shards[0], LoaderShard))
    if not shards and is_listed and source.config.location == saved.location:
        with unless_gone():  # The folder may no longer give all files of the run.
            return _at_paths(reopen(source.config, Pins(every_file=True)), paths)
    return shards


def _at_paths(source: Source, paths: Sequence[str]) -> list[Any]:
    by_path: dict[str, Any] = {file_name(shard.name): shard for shard in source.shards}
    names = relative_names(list(map(file_name, paths)))
    folders = [path.removesuffix(names[0]) for path in by_path if f"/{path}".endswith(f"/{names[0]}")]
    # Of several folders with such names, the one whose path ends most like the earlier one's comes first.
    folders.sort(key=lambda folder: -len(os.path.commonprefix([(folder + names[0])[::-1], paths[0][::-1]])))
    whole = (folder for folder in folders if all(folder + name in by_path for name in names))
    shards = next(([by_path[folder + name] for name in names] for folder in whole), [])
    return cut_as_named(shards, paths) if source.is_chunked else shards


def _is_repair(
    data: OpenData, source: Source, now: SourceIdentity, saved: LoaderState, old: int, is_new_stage: bool
) -> bool:
    """Whether only files have changed that no lane had read to its end.

    A file that has grown, as one does that was cut short, is accepted at once. Any other change could be an
    accident, and waits for a new stage.
    """
    if old >= len(saved.stage.sources) or saved.stage.sources[old].order == "global" or source.is_chunked:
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

    def is_still_to_come(lane: LaneState) -> bool:
        """Whether the lane will read what has changed in every epoch in which it holds one of those files."""
        feed = lane.feeds[old] or FeedState()
        has_ended = bool(lane.turns) and all(number != old for _, number in lane.due)
        if not (has_ended or _shows_its_place(saved, lane, old)):
            return False
        if has_ended and not is_new_stage:  # It would read on only in a new stage.
            feed = FeedState(next_epoch=saved.stage.epochs or 0)
        for epoch in range(feed.next_epoch):
            hand = files_of(source, epoch_cursor(saved.stage, source, epoch, lane.lane))
            if own := {entry.file for entry in hand}.intersection(changed):
                left = _files_left(data, source, feed, epoch)
                if not own <= {at.file for at in left if not at.position.record or at.file in starts_alike}:
                    return False
        return True

    return all(map(is_still_to_come, saved.lanes.values()))


def _shows_its_place(saved: LoaderState, lane: LaneState, source: int) -> bool:
    """A lane that is behind the run will pass over rows by their number, so those must be of its begun blocks."""
    feed = lane.feeds[source]
    if (behind := rows_behind(saved, lane)) <= 0:
        return True
    if not (feed and lane.turns) or saved.stage.packing.group_rows:
        return False
    return lane.turns[source] + behind <= feed.first_turn + sum(block.rows or 0 for block in feed.begun)


def _files_left(data: OpenData, source: Source, feed: FeedState, epoch: int) -> list[FileCursor]:
    """The files that a feed has yet to read in a begun epoch. There are none if its blocks have changed."""
    cursors = list(feed.queued)
    with unless_gone():
        for block in feed.begun:
            reader = reread(source, data.encoder(source), block)[1]
        cursors += [reader.cursor] if feed.begun else []
        cursors = [cursor for cursor in cursors if cursor.epoch == epoch]
        settled = (next(read_source(source, cursor), (Cursor(),))[0] for cursor in cursors)
        return [entry for cursor in settled for entry in files_of(source, cursor)]
    return []
