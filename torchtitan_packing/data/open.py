"""Opens sources from their names or locations. The public dataset and the trainer both start here.

Opening a source lists its files and takes their checksums. It tokenizes nothing.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.packing.settings import LossReduction, PackingConfig
from torchtitan_packing.data.sources.amounts import amounts
from torchtitan_packing.data.sources.applying import refuse_idle_settings, refuse_slice
from torchtitan_packing.data.sources.files import MANIFEST, SMALL_SOURCE_BYTES, pin_files, refuse_lfs_pointer
from torchtitan_packing.data.sources.folders import Choice, NoSuchSplit
from torchtitan_packing.data.sources.listing import (
    Listing,
    is_store,
    list_files,
    refuse_other_formats,
    stores_of_split,
)
from torchtitan_packing.data.sources.records import BrokenRecord, Shard, parse, place
from torchtitan_packing.data.sources.registry import DATASETS, Registered, find_transform
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.data.sources.source import NO_PINS, FileShard, Pins, Source, loader_shards
from torchtitan_packing.data.sources.wrapping import refuse_wrapped_text
from torchtitan_packing.data.store.bucket import find_stores, open_bucket_store
from torchtitan_packing.data.store.megatron import is_megatron, open_megatron, refuse_flat_tokens
from torchtitan_packing.data.store.store import open_store
from torchtitan_packing.errors import UserError
from torchtitan_packing.quoting import shown
from torchtitan_packing.storage import is_url

_LISTING_THREADS = 4

RunOnce = Callable[[Callable[[], Any]], Any]
"""Has one rank run an action, and gives every rank its result."""


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """What decides the rows of one data stage, or of one validation set, apart from the tokenizer."""

    mix: tuple[SourceConfig, ...]
    seq_len: int
    packing: PackingConfig
    epochs: int | None = 1
    """None repeats the data without end."""

    stage: int = 1
    loss_reduction: LossReduction = "token"
    held_out: float = 0.0

    def with_sources(
        self, sources: Sequence[Source], tokenizer: HuggingFaceTokenizer, vocab_size: int | None
    ) -> OpenData:
        """`sources` are those of `mix`, opened. They get its weights."""
        weighted = [source.with_weight(config.weight) for source, config in zip(sources, self.mix)]
        return OpenData(
            weighted,
            tokenizer,
            self.seq_len,
            self.packing,
            self.epochs,
            self.stage,
            vocab_size,
            loss_reduction=self.loss_reduction,
            held_out=self.held_out,
        )


def _run_here(action: Callable[[], Any]) -> Any:
    return action()


class SourceOpener:
    """Opens each source once, so that the stages of a run share its listing and its tokens.

    With `run_once`, one rank lists the files for all. Every call is then a collective, so all ranks must open
    the same sources in the same order.

    `known` are sources that may have to be opened again from a saved state, which holds no credentials.
    """

    def __init__(self, run_once: RunOnce = _run_here, known: Iterable[SourceConfig] = ()) -> None:
        self._run_once = run_once
        self._open: dict[SourceConfig, Source] = {}
        locations = (location for config in known for location in (config.dataset, config.dataset_path))
        self._with_credentials = {shown(location): location for location in locations if location}

    def open(self, configs: Sequence[SourceConfig], pins: Pins = NO_PINS) -> list[Source]:
        """The sources of `configs`, each with a weight of 1."""
        for config in configs:
            refuse_slice(config)
        return self._opened(configs, pins)

    def _opened(self, configs: Sequence[SourceConfig], pins: Pins) -> list[Source]:
        keys = [_with_registered_options(config).unweighted for config in configs]
        missing = [key for key in dict.fromkeys(keys) if not self._is_open(key, pins)]
        if missing:
            found = self._run_once(partial(_find_all, missing, pins))
            self._open.update(zip(missing, map(_with_code, missing, found)))
        return [self._open[key] for key in keys]

    def open_split(self, config: SourceConfig) -> Source | None:
        """The source, or None if its folder or hub dataset lacks `config.split`."""
        config = _with_registered_options(config)

        def find() -> list[Source | None]:
            try:
                return [_find(config, NO_PINS)]
            except NoSuchSplit:
                return []

        for found in self._run_once(find):
            source = _with_code(config, found)
            return replace(source, implied_settings=source.implied_settings | {"split"})
        return None

    def reopen(self, config: SourceConfig, pins: Pins) -> Source:
        """Opens a source that a saved state names."""
        dataset = self._with_credentials.get(config.dataset, config.dataset)
        path = self._with_credentials.get(config.dataset_path or "", config.dataset_path)
        opener = SourceOpener(self._run_once) if pins.every_file else self  # No stage may get that listing.
        [source] = opener._opened([replace(config, dataset=dataset, dataset_path=path)], pins)
        return source.with_weight(config.weight)

    def _is_open(self, config: SourceConfig, pins: Pins) -> bool:
        return config in self._open and pins.commits.get(config.location) in (None, self._open[config].commit)


def open_source(config: SourceConfig) -> Source:
    """Opens one source, in this process alone."""
    sources = SourceOpener().open([config])
    refuse_idle_settings(sources)
    return sources[0]


def read_records(path: str | os.PathLike[str], **read_options: Any) -> Iterator[dict[str, Any]]:
    """The records of a source of text, in order, with every value as it was typed."""
    source = open_source(SourceConfig(dataset=os.fspath(path), **read_options))
    for shard in source.shards:
        for record, _, line, payload in shard.records():
            try:
                yield parse(payload)
            except BrokenRecord as error:
                source.report_broken(place(shard.name, record, line), error)


def _with_code(config: SourceConfig, source: Source | None) -> Source:
    """Adds the user's loader, sample processor and transform, which every rank has of its own."""
    entry = _registered(config)
    if source is None:
        assert entry.loader
        load = partial(entry.loader, config.dataset_path or entry.path)
        source = Source(config, loader_shards(config.dataset, load, entry.checksum))
    implied = (key for key, value in entry.read_options.items() if getattr(config, key) == value)
    source = replace(source, implied_settings=frozenset(implied))
    if source.stored:
        return source
    transform = find_transform(config.transform)
    return replace(source, sample_processor=entry.sample_processor, transform=transform)


def _registered(config: SourceConfig) -> Registered:
    return DATASETS.get(config.dataset.lower(), Registered(config.dataset, None, None, {}))


def _with_registered_options(config: SourceConfig) -> SourceConfig:
    """A registered name's options apply where the config has the default."""
    options = _registered(config).read_options
    unset = {
        key: value for key, value in options.items() if getattr(config, key) == getattr(ReadOptions, key)
    }
    return replace(config, **unset)


def _find_all(configs: Sequence[SourceConfig], pins: Pins) -> list[Source | None]:
    if len(configs) == 1:  # in this thread, where Ctrl-C reaches it
        return [_find(configs[0], pins)]
    with ThreadPoolExecutor(_LISTING_THREADS) as pool:
        return list(pool.map(partial(_find, pins=pins), configs))


def _find(config: SourceConfig, pins: Pins) -> Source | None:
    """The source without the user's code, which need not pickle. None where a loader gives the records."""
    entry = _registered(config)
    if entry.loader:
        return None
    local = os.path.abspath(config.dataset)
    is_elsewhere = entry.path and not Path(os.path.abspath(entry.path)).is_relative_to(local)
    is_settled = config.dataset_path or config.location in pins.commits
    if is_elsewhere and os.path.exists(local) and not is_settled:
        raise UserError(
            f"The dataset {config.dataset} is both a registered name and the local {local}. Write "
            f"./{config.dataset} for the local one, or set training.dataset_path to {shown(str(entry.path))}."
        )
    location = os.path.expanduser(config.dataset_path or entry.path or "")
    if not location:
        raise UserError(f"The dataset {config.dataset!r} has no path. Set training.dataset_path.")
    try:
        if is_store(location):
            return _open_stores(config, [location], pins)
        if stores := find_stores(location):
            choice = Choice(stores) if pins.every_file else stores_of_split(location, stores, config)
            return _open_stores(config, choice.names, pins, choice.settings)
        listing = list_files(location, config, pins.commits.get(config.location), pins.every_file)
        files = listing.files
        stores = [os.path.dirname(f.url) for f in files if f.is_local and os.path.basename(f.url) == MANIFEST]
        if 0 < len(stores) < len(files):
            other = next(file.name for file in files if os.path.dirname(file.url) not in stores)
            raise UserError(
                f"{location} holds both token stores and other data, such as {stores[0]} and {other}. "
                "Name one kind with a glob, or give each as a source of its own under [[training.mix]]."
            )
        if stores:
            return _open_stores(config, stores, pins, listing.chosen_by)
        if config.format == "auto":
            for file in files:
                refuse_flat_tokens(file)
        if any(map(is_megatron, files)):
            return Source(
                config, open_megatron(files, pins.checksums), stored=True, chosen_by=listing.chosen_by
            )
        files = pin_files(files, pins.checksums)
        all_columns = bool(entry.sample_processor or config.transform)
        shards = [FileShard(file, config, all_columns) for file in files]
        if not (pins.every_file or config.location in pins.commits):  # A run goes on as it began.
            _refuse_unclear_files(config, listing, shards)
        if sum(file.size for file in files) > SMALL_SOURCE_BYTES and not files[0].is_local:
            amounts(shards)  # The shards keep their samples, so that not every rank asks for them.
        return Source(config, shards, listing.commit, chosen_by=listing.chosen_by)
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read the dataset {shown(location)}: {error}") from error


def _refuse_unclear_files(config: SourceConfig, listing: Listing, shards: Sequence[FileShard]) -> None:
    refuse_other_formats(listing, config.name)
    for shard in shards:
        refuse_lfs_pointer(shard.file)
    if not config.text_unit:
        refuse_wrapped_text([shard.file for shard in shards if shard.format == "text" and shard.size])


def _open_stores(
    config: SourceConfig, folders: Sequence[str], pins: Pins, chosen_by: frozenset[str] = frozenset()
) -> Source:
    """One source, with the shards of one store after another."""
    in_bucket = is_url(folders[0])
    stores = [open_bucket_store(f) if in_bucket else open_store(Path(f), pins.checksums) for f in folders]
    made_with = {manifest.identity.tokenizer: folder for (manifest, _), folder in zip(stores, folders)}
    if len(made_with) > 1:
        raise UserError(
            f"The token stores {' and '.join(made_with.values())} were made with different tokenizers."
        )
    identity = stores[0][0].identity
    shards: list[Shard] = [shard for _, own in stores for shard in own]
    origin = None if len(stores) > 1 or in_bucket else identity
    made_of = tuple(manifest.identity for manifest, _ in stores)
    for manifest, _ in stores:  # The config that made a store may also train on it.
        selection = config.selection if manifest.selection is None else manifest.selection
        chosen_by |= {key for key, value in selection.items() if value == getattr(config, key)}
    return Source(
        config,
        shards,
        stored=True,
        tokenizer_digest=identity.tokenizer,
        origin=origin,
        made_of=made_of,
        chosen_by=chosen_by,
    )
