"""Opens a source: from its name or location to shards, with a digest of the data."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torchtitan_packing.data.sources.files import DataFile, digest_files
from torchtitan_packing.data.sources.listing import list_files, relative_names
from torchtitan_packing.data.sources.megatron import is_megatron, open_megatron
from torchtitan_packing.data.sources.notes import Notes
from torchtitan_packing.data.sources.records import BrokenRecord, Mark, Part, Shard, parse, place
from torchtitan_packing.data.sources.registry import DATASETS, Registered, Transform, find_transform
from torchtitan_packing.data.sources.remote import shown
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.data.sources.shards import FileShard, loader_shards
from torchtitan_packing.data.sources.store import is_store, open_store
from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    config: SourceConfig
    """With the defaults of a registered name filled in."""

    shards: Sequence[Shard]
    digest: str
    commit: str | None = None
    sample_processor: Callable[[Any], Any] | None = None

    stored: bool = False
    """Whether the shards give tokens, not records."""

    tokenizer: str | None = None
    """The fingerprint of the tokenizer that made a store."""

    transform: Transform | None = None
    behaviours: dict[int, str] = field(default_factory=dict, compare=False)
    """For each seed, a digest of what the sample processor and the transform do."""

    notes: Notes = field(default_factory=Notes, compare=False)

    @property
    def name(self) -> str:
        return shown(self.config.dataset_path or self.config.dataset)

    @property
    def file_names(self) -> list[str]:
        return relative_names([shard.name for shard in self.shards])


def open_source(config: SourceConfig, commit: str | None = None, names: Sequence[str] = ()) -> Source:
    """`commit` and `names` are those of an earlier start: they keep newer commits and files out."""
    entry = DATASETS.get(config.dataset.lower(), Registered(config.dataset, None, None, {}))
    unset = {k: v for k, v in entry.read_options.items() if getattr(config, k) == getattr(ReadOptions(), k)}
    config = replace(config, **unset)
    location = config.dataset_path or entry.path
    transform = find_transform(config.transform)
    if entry.loader:
        shards, digest = loader_shards(config.dataset, partial(entry.loader, location))
        return Source(config, shards, digest, sample_processor=entry.sample_processor, transform=transform)
    if not location:
        raise UserError(f"The dataset {config.dataset!r} has no path. Set training.dataset_path.")
    location = os.path.expanduser(location)
    try:
        if is_store(location):
            store_shards, digest, tokenizer = open_store(location)
            return Source(config, store_shards, digest, stored=True, tokenizer=tokenizer)
        files, commit = list_files(location, config, commit)
        files = _pinned(files, names, location)
        if any(map(is_megatron, files)):
            return Source(config, *open_megatron(files), stored=True)
        file_shards = [FileShard(file, config, bool(entry.sample_processor or transform)) for file in files]
        return Source(
            config, file_shards, digest_files(files), commit, entry.sample_processor, transform=transform
        )
    except OSError as error:
        raise UserError(f"Cannot read the dataset {shown(location)}: {error}") from error


def _pinned(files: list[DataFile], names: Sequence[str], location: str) -> list[DataFile]:
    """The files of an earlier start, if all are still there. New files may have moved the shared folder up."""
    if not names or len(files) <= len(names):
        return files
    by_name = {file.name: file for file in files}
    for root in [name.removesuffix(names[0]) for name in by_name if f"/{name}".endswith(f"/{names[0]}")]:
        if all(root + name in by_name for name in names):
            logger.warning(
                "%s has %d files that are newer than this run, and they are not read. To train on them, add "
                "them as a source of their own under [[training.mix]] and raise training.data_stage.",
                *(shown(location), len(files) - len(names)),
            )
            return [by_name[root + name] for name in names]
    return files


def read_records(path: str | os.PathLike[str], **read_options: Any) -> Iterator[dict[str, Any]]:
    """The records of a source of text, in order, with every value as it was typed."""
    source = open_source(SourceConfig(dataset=os.fspath(path), **read_options))
    for shard in source.shards:
        for record, _, line, payload in shard.records(Mark(), Part()):
            try:
                yield parse(payload)
            except BrokenRecord as error:
                report_broken(place(shard.name, record, line), error, source.config)


def report_broken(where: str, error: BrokenRecord, options: ReadOptions, quiet: bool = False) -> None:
    if options.on_broken_record == "error":
        raise UserError(f'{where}: {error}. To pass over such records, set data.on_broken_record = "skip".')
    if not quiet:
        logger.warning("Skipping %s: %s.", where, error)
