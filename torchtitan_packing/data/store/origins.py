"""Finds the places in the user's own files of records that were read from the cache or from a bucket."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from torchtitan_packing.data.sources.source import FileShard, Source
from torchtitan_packing.data.store.bucket import BucketShard
from torchtitan_packing.errors import UserError

_SEARCHED_BYTES = 1 << 31


class Origin(NamedTuple):
    source: int
    file: str
    record: int
    line: int
    """0 if it is not known."""


def traced(origins: Sequence[Origin], sources: Sequence[Source]) -> list[Origin]:
    """The cache keeps no lines, so local files are searched for them, up to a limit and the first ones first."""
    lacking: dict[tuple[int, str], set[Origin]] = defaultdict(set)
    for origin in origins:
        if not origin.line:
            lacking[origin.source, origin.file].add(origin)
    numbers = {number for number, _ in lacking}
    shards = {(number, shard.name): shard for number in numbers for shard in sources[number].shards}
    found: dict[Origin, Origin] = {}
    room = _SEARCHED_BYTES
    for key, own in lacking.items():
        shard = shards.get(key)
        if isinstance(shard, BucketShard) and not shard.run:
            found |= {origin: _in_text(origin, shard) for origin in own}
        elif isinstance(shard, FileShard) and shard.file.is_local and shard.size <= room:
            room -= shard.size
            lines = _lines(shard, {origin.record for origin in own})
            found |= {origin: origin._replace(line=lines.get(origin.record, 0)) for origin in own}
    return [found.get(origin, origin) for origin in origins]


def _lines(shard: FileShard, records: set[int]) -> dict[int, int]:
    with suppress(UserError, OSError):  # The run itself no longer needs the file.
        numbered = takewhile(lambda record: record[2], shard.records())  # A table has no lines.
        return {
            record: line for record, _, line, _ in islice(numbered, max(records) + 1) if record in records
        }
    return {}


def _in_text(origin: Origin, shard: BucketShard) -> Origin:
    """A part of a store numbers the records through all of its files."""
    firsts = [0, *accumulate(shard.part.records)]
    file = bisect_right(firsts, origin.record) - 1
    return origin._replace(file=shard.text_files[file], record=origin.record - firsts[file])
