"""What a run remembers of the sources that `validation.fraction` has split.

Every checkpoint has this record, also one without a loader state. It keeps each set the same when files are
added, and shows when a file comes to be read in another way, which would move its records to the other side.
"""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from torchtitan_packing.data.documents.held_out import spread_out
from torchtitan_packing.data.documents.transforms import identify
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.sources.files import FilesByContent
from torchtitan_packing.data.sources.source import Source, SourceIdentity
from torchtitan_packing.errors import UserError

_KEYS_OF_CODE = {"transform", "sample_processor"}


@dataclass(frozen=True)
class SplitSource:
    location: tuple[str | None, ...]
    identity: SourceIdentity
    """For a local token store, that of its text."""

    scored_files: tuple[int, ...] = ()
    """The files that the set comes from, in the order in which they are searched."""

    fixed_code: str | None = None
    """The name of the user's code for the records, unless that draws random numbers or is not known."""


SPLIT_SOURCES = TypeAdapter(tuple[SplitSource, ...])


def remember(
    data: OpenData, stored: Sequence[dict[str, Any]]
) -> tuple[list[SplitSource], tuple[SplitSource, ...]]:
    """Returns the entry of each source of `data`, and the run's entries with the new ones among them."""
    known = list(SPLIT_SOURCES.validate_python(stored))
    entries = []
    for source in data.sources:
        identity = source.origin or identify(source, data.tokenizer, data.packing.seed)
        entry = next((old for old in known if old.scored_files and old.identity.matches(identity)), None)
        if entry is None:
            location = source.config.location
            earlier = next(
                (old for old in known[::-1] if old.scored_files and old.location == location), None
            )
            entry = SplitSource(
                location, identity, _scored_files(identity, earlier), _fixed_code(source, data)
            )
            known.append(entry)
            if not source.origin:
                known += [SplitSource(location, text) for text in source.made_of]
        entries.append(entry)
    check_read_alike(known)
    return entries, tuple(known)


def _scored_files(identity: SourceIdentity, earlier: SplitSource | None) -> tuple[int, ...]:
    """Those that the earlier listing of the source gave its set, or else all."""
    kept: list[int] = []
    if earlier:
        numbers = FilesByContent[int]()
        for number, file in enumerate(identity.files):
            numbers.add(file, number)
        for number in earlier.scored_files:
            kept += numbers.matching(earlier.identity.files[number])
    return tuple(dict.fromkeys(kept)) or spread_out(len(identity.files))


def _fixed_code(source: Source, data: OpenData) -> str | None:
    if not (source.transform or source.sample_processor):
        return None
    seed = data.packing.seed
    if identify(source, data.tokenizer, seed) != identify(source, data.tokenizer, seed + 1):
        return None
    return f"{source.config.dataset if source.sample_processor else ''}/{source.config.transform}"


def check_read_alike(entries: Sequence[SplitSource]) -> None:
    # A store itself has no reading, and one of version 1 or 2 has only a digest of its text's.
    texts = [own for own in entries if own.identity.reading and "digest" not in own.identity.reading]
    for (one, number), (other, other_number) in _shared_files(texts):
        if keys := _differing_keys(one, other, is_same_number=number == other_number):
            raise UserError(
                f"The run reads {one.identity.names[number]} in two ways, whose data.{' and data.'.join(keys)} "
                "may give other tokens. validation.fraction decides by a record's tokens, so a record could be "
                "both trained on and scored. Read the file in one way and in one source, or set "
                "validation.fraction to 0 and name validation.dataset."
            )


_Use = tuple[SplitSource, int]


def _shared_files(entries: Sequence[SplitSource]) -> Iterator[tuple[_Use, _Use]]:
    """Each file that two entries have, with its number in both."""
    uses = FilesByContent[_Use]()
    for entry in entries:
        files = [(number, file) for number, file in enumerate(entry.identity.files) if file.head or file.size]
        for number, file in files:
            for earlier in uses.matching(file):
                if _is_more_than_the_same_size((entry, number), earlier):
                    yield (entry, number), earlier
        for number, file in files:
            uses.add(file, (entry, number))


def _is_more_than_the_same_size(*uses: _Use) -> bool:
    """Most remote files have no checksum, and then their names must agree too."""
    names = {posixpath.basename(entry.identity.names[number]) for entry, number in uses}
    return len(names) == 1 or all(entry.identity.files[number].head for entry, number in uses)


def _differing_keys(one: SplitSource, other: SplitSource, is_same_number: bool) -> list[str]:
    a = one.identity.effective_reading
    b = other.identity.effective_reading
    keys = {key for key in {*a, *b} - {"format"} if a.get(key) != b.get(key)}
    if one.fixed_code and one.fixed_code == other.fixed_code:
        # The digest of the code is taken on a source's first file, and tells nothing if that is another.
        if not one.identity.files[0].matches(other.identity.files[0], compare_tags=False):
            keys -= _KEYS_OF_CODE
    elif "transform" in a and not is_same_number:  # The file's number seeds the transform's random numbers.
        keys.add("transform")
    return sorted(keys)
