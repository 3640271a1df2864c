"""Opens the validation sets, and keeps their files apart from those that the run trains on."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torchtitan_packing.config.sections import JobConfig, ValidationSet
from torchtitan_packing.data.open import SourceOpener
from torchtitan_packing.data.order.state import SourceState
from torchtitan_packing.data.sources.files import FileChecksum, FilesByContent
from torchtitan_packing.data.sources.listing import first_few
from torchtitan_packing.data.sources.registry import DATASETS
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import FileShard, Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.quoting import shown
from torchtitan_packing.storage import is_url

logger = logging.getLogger(__name__)

_HELD_OUT_SPLITS = ("validation", "test")


class File(NamedTuple):
    name: str
    checksum: FileChecksum


def files_of(source: Source) -> Iterator[File]:
    """A token store also counts as the files that it was made of."""
    yield from (File(shard.name, shard.checksum) for shard in source.shards)
    for origin in source.made_of:
        yield from map(File, origin.names, origin.files)


def saved_files(sources: Iterable[SourceState]) -> Iterator[File]:
    for source in sources:
        yield from map(File, source.paths, source.identity.files)


class FileSet:
    """Recognizes a file under any spelling of its path, and a copy of it by its checksums."""

    def __init__(self, files: Iterable[File]) -> None:
        self._places: set[tuple[str, int]] = set()
        self._contents = FilesByContent[str]()
        for file in files:
            if file.checksum.size:  # A loader's shard has none, and its name says nothing about its data.
                self._places.add(_place(file))
            if _has_known_content(file):
                self._contents.add(file.checksum, file.name)

    def __contains__(self, file: File) -> bool:
        is_copy = _has_known_content(file) and self._contents.matching(file.checksum)
        return bool(is_copy) or _place(file) in self._places


def _place(file: File) -> tuple[str, int]:
    """The size tells apart the files that a store's origin names without their folder."""
    return file.name if is_url(file.name) else os.path.realpath(file.name), file.checksum.size


def _has_known_content(file: File) -> bool:
    return bool(file.checksum.head)


def sets_key(config: JobConfig) -> str:
    return "validation.sets" if config.validation.sets else "validation.dataset"


def open_sets(config: JobConfig, opener: SourceOpener, trained: FileSet | None = None) -> dict[str, Source]:
    """The validation sets by name. A folder or a hub dataset gives its held-out split, if it has one.

    Earlier releases did that only for the training data's own folder. A run that one of them began passes the
    files that it is `trained` on, and keeps any set that has none of them. Its sets are read without weights.
    """
    validation = config.validation
    only = ValidationSet(dataset=validation.dataset, dataset_path=validation.dataset_path)
    sets: dict[str, Source] = {}
    if validation.fraction and not (validation.sets or validation.dataset or validation.dataset_path):
        return sets
    for entry in validation.sets or [only]:
        # A registered name's own options win over [data], whose `split` would make it the training data.
        registered = DATASETS.get(entry.dataset.lower())
        own: dict[str, Any] = (registered.read_options if registered else {}) | validation.overrides
        own |= entry.overrides
        # Every target is scored, whatever training leaves out.
        options: dict[str, Any] = vars(config.data) | {"overflow": "split"} | own
        source = SourceConfig(dataset=entry.dataset, dataset_path=entry.dataset_path, **options)
        try:
            sets[entry.name or shown(entry.dataset)] = _open_set(source, "split" in own, opener, trained)
        except UserError as error:
            raise type(error)(f"{sets_key(config)}: {error}") from None
    if trained is not None:
        return {name: replace(source, reads_weights=False) for name, source in sets.items()}
    return sets


def _open_set(config: SourceConfig, has_split: bool, opener: SourceOpener, trained: FileSet | None) -> Source:
    if trained is not None and not has_split:
        [as_before] = opener.open([config])
        if not any(file in trained for file in files_of(as_before)):
            return as_before
    for split in () if has_split else _HELD_OUT_SPLITS:
        if source := opener.open_split(replace(config, split=split)):
            return source
    return opener.open([config])[0]


def keep_apart(
    training: Iterable[Source], sets: Mapping[str, Source], trained_before: Iterable[File], key: str
) -> list[Source]:
    """Returns the training sources without the validation sets' files, and refuses any overlap that is left."""
    held_out = FileSet(file for source in sets.values() for file in files_of(source))
    sources = [_without_held_out(source, held_out) for source in training]
    trained = FileSet([*trained_before, *(file for source in sources for file in files_of(source))])
    for name, source in sets.items():
        if shared := [file.name for file in files_of(source) if file in trained]:
            raise UserError(
                f"{key} has {name!r}, and the run trains on the same data: {first_few(shared)}. Name other "
                "files, or a folder that has a validation split. Only a file of records inside a training folder "
                "is left out of training, and only if it is a validation set from the run's start."
            )
    return sources


def _without_held_out(source: Source, held_out: FileSet) -> Source:
    """Leaves validation files out of a training source, if it has other files."""
    if not isinstance(source.shards[0], FileShard):
        return source
    left_out = {shard.name for shard in source.shards if File(shard.name, shard.checksum) in held_out}
    kept = [shard for shard in source.shards if shard.name not in left_out]
    if not left_out or not any(shard.size for shard in kept):
        return source
    logger.info(
        "%s is trained on without its validation files: %s.", source.name, first_few(sorted(left_out))
    )
    return replace(source, shards=kept)
