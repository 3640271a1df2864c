"""Refuses the reading options that would have no effect.

`[data]` gives its values to every source, and a source cannot tell them from its own. So a value is refused only
if none of the sources that have it can follow it.
"""

from collections.abc import Collection, Iterable
from dataclasses import fields
from typing import Any

from torchtitan_packing.data.sources.settings import OPTIONS_OF_FORMATS, ReadOptions, SourceConfig
from torchtitan_packing.data.sources.source import FileShard, Source
from torchtitan_packing.errors import UserError

_LACKS = {
    "config": "has no dataset card with configurations",
    "split": "has no splits",
    "revision": "is not the id of a hub dataset",
    "format": "is not read from files",
    "text_unit": "has no plain text file",
    "csv_quotes": "has no CSV or TSV file",
}
# These values describe any source. The first two are what `datasets` calls the whole of a plain file.
_ALWAYS_TRUE = {("config", "default"), ("split", "train"), ("split", "all"), ("text_unit", "line")}
_COLUMNS = [field.name for field in fields(ReadOptions) if field.name.endswith("_column")]
_BEFORE_TOKENS = ("format", *OPTIONS_OF_FORMATS, *_COLUMNS, "transform")
_KEYS = dict.fromkeys([*_LACKS, *_BEFORE_TOKENS])


def refuse_slice(config: SourceConfig) -> None:
    if config.split and "[" in config.split:
        raise UserError(
            f"data.split is {config.split!r}, but a slice of a split cannot be read from {config.name}. "
            "Name whole splits. For a part of one, name some of its files by a glob, or save the slice with "
            "save_to_disk. To train on less data, set training.steps. To validate on a part, set "
            "validation.fraction."
        )


def refuse_idle_settings(sources: Iterable[Source]) -> None:
    """`sources` are all that share one `[data]` section."""
    holders: dict[tuple[str, Any], list[Source]] = {}
    for source in sources:
        for key in _KEYS:
            value = getattr(source.config, key)
            is_set = value != getattr(ReadOptions, key) and key not in source.implied_settings
            if is_set and (key, value) not in _ALWAYS_TRUE:
                holders.setdefault((key, value), []).append(source)
    for (key, value), own in holders.items():
        reasons = [_why_idle(key, source) for source in own]
        if all(reasons):
            raise UserError(
                f"data.{key} is {value!r}, which cannot apply to {own[0].name}: it {reasons[0]}. "
                "Remove the setting."
            )
    _refuse_records_as_text(holders.get(("format", "text"), ()))


def _why_idle(key: str, source: Source) -> str | None:
    if key in source.chosen_by:
        return None
    if source.stored:
        was_made_with = key in _BEFORE_TOKENS and _was_made_with(key, source)
        return None if was_made_with else "holds tokens that were made without that setting"
    formats = {shard.format for shard in source.shards if isinstance(shard, FileShard)}
    needed = formats if key == "format" else OPTIONS_OF_FORMATS.get(key, ())
    return _LACKS.get(key) if formats.isdisjoint(needed) else None


def _was_made_with(key: str, source: Source) -> bool:
    """Whether a token store was made with the source's value. Stores of versions 1 and 2 do not tell."""
    value = getattr(source.config, key)
    readings = [origin.reading for origin in source.made_of]
    if key == "transform":  # A store records what the function did, and not its name.
        return any(key in reading or "digest" in reading for reading in readings)
    return any(reading.get(key) == value or "digest" in reading for reading in readings)


def _refuse_records_as_text(sources: Collection[Source]) -> None:
    """A format that was meant for another source would turn each line of JSON or CSV into a text."""
    named_formats = [
        {shard.file.format for shard in s.shards if isinstance(shard, FileShard)} for s in sources
    ]
    if not any(None in formats for formats in named_formats):
        return
    for source, formats in zip(sources, named_formats):
        if formats and formats.isdisjoint({None, "text"}):
            raise UserError(
                f"data.format is 'text', but the files of {source.name} are {min(map(str, formats))}. "
                'Give that source format = "auto".'
            )
