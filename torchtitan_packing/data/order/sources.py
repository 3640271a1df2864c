"""Opens a run's sources, from their names or locations, and holds them with the settings that decide the rows."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.packing.layout import Layout
from torchtitan_packing.data.packing.rows import Row, Tensors, batch_tensors
from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.files import FileChecksum, pin_files
from torchtitan_packing.data.sources.listing import MANIFEST, is_store, list_files
from torchtitan_packing.data.sources.records import BrokenRecord, Shard, parse, place
from torchtitan_packing.data.sources.registry import DATASETS, Registered, find_transform, register_dataset
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.data.sources.source import FileShard, LoaderShard, Source, loader_shards
from torchtitan_packing.data.store.bucket import find_stores, open_bucket_store
from torchtitan_packing.data.store.megatron import is_megatron, open_megatron, refuse_flat_tokens
from torchtitan_packing.data.store.store import open_store
from torchtitan_packing.errors import UserError, shown
from torchtitan_packing.storage import is_url

_LISTING_THREADS = 4
_DIGEST_RECORDS = 1 << 14


@dataclass(frozen=True)
class DataPlan:
    """The opened sources of one data stage, and the settings that turn them into rows."""

    sources: Sequence[Source]
    tokenizer: HuggingFaceTokenizer
    seq_len: int
    packing: PackingConfig
    epochs: int | None
    """None repeats the data without end."""

    stage: int
    vocab_size: int | None
    repeat: int = 0
    """How often the user's own loop has gone through all the rows before, as `set_epoch` says."""

    is_preview: bool = False
    """Whether conversations that do not fit a row are only reported, as by `inspect`, and not refused."""

    def __post_init__(self) -> None:
        for key, value in (("seq_len", self.seq_len), ("epochs", self.epochs), ("data_stage", self.stage)):
            if value is not None and value < 1:
                raise UserError(f"training.{key} is {value}; it must be at least 1.")
        for source in self.sources:
            # Stores of versions 1 and 2 record only the tokenizer's fingerprint.
            made_with = source.tokenizer
            if made_with and made_with not in (self.tokenizer.identity, self.tokenizer.fingerprint):
                raise UserError(
                    f"The token store {source.name} was made with another tokenizer than {self.tokenizer.file}. "
                    "Set model.hf_assets_path to that one, or tokenize again."
                )

    def encoder(self, source: Source) -> Encoder:
        return Encoder(source, self.tokenizer, self.vocab_size, self.packing.seed)

    def layout(self, source: Source) -> Layout:
        overflow = source.config.overflow or self.packing.overflow
        return Layout(self.seq_len, self.packing.strategy, overflow, self.packing.max_documents)

    def batch_tensors(self, rows: Sequence[Row]) -> Tensors:
        return batch_tensors(rows, self.seq_len, self.packing, self.vocab_size)

    @property
    def shares(self) -> list[float]:
        total = sum(source.config.weight for source in self.sources)
        return [source.config.weight / total for source in self.sources]


@dataclass(frozen=True)
class Pins:
    """What an earlier start of the run found, so that this one need not ask or read again."""

    commits: Mapping[tuple[str | None, ...], str | None] = field(default_factory=dict)
    """The commit of each hub dataset, by its location."""

    checksums: Mapping[str, FileChecksum] = field(default_factory=dict)


RunOnce = Callable[[Callable[[], Any]], Any]
_run_once: ContextVar[RunOnce] = ContextVar("run_once", default=lambda action: action())


@contextmanager
def listing_once(run_once: RunOnce) -> Iterator[None]:
    """In this block, data is listed and pinned by `run_once`, which has one rank do it and tell the others.

    Every rank must then open the same sources in the same order.
    """
    token = _run_once.set(run_once)
    try:
        yield
    finally:
        _run_once.reset(token)


def open_sources(configs: Sequence[SourceConfig], pins: Pins) -> list[Source]:
    """A config's `dataset` may also be a path object, or a dataset of the `datasets` library."""
    named = [
        _with_registered_options(replace(config, dataset=_as_name(config.dataset))) for config in configs
    ]

    def find_all() -> list[Source | None]:
        if len(named) == 1:  # in this thread, where Ctrl-C reaches it
            return [_find(named[0], pins)]
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            return list(pool.map(partial(_find, pins=pins), named))

    sources = list(map(_with_code, named, _run_once.get()(find_all)))
    for number, (config, source) in enumerate(zip(configs, sources)):
        if not isinstance(config.dataset, str | os.PathLike):
            # The name of such a dataset stands for more of its content than a loader's checksum does.
            head = int(source.name.removeprefix("dataset-"), 16)
            shards = cast(list[LoaderShard], source.shards)
            shards = [replace(shard, checksum=shard.checksum._replace(head=head)) for shard in shards]
            sources[number] = replace(source, shards=shards)
    return sources


def open_source(config: SourceConfig) -> Source:
    """Opens a source in this process alone, even inside `listing_once`."""
    config = _with_registered_options(config)
    return _with_code(config, _find(config, Pins()))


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
    entry = _registered(config)
    if source is None:
        assert entry.loader
        load = partial(entry.loader, config.dataset_path or entry.path)
        source = Source(config, loader_shards(config.dataset, load))
    if source.stored:
        return source
    return replace(
        source, sample_processor=entry.sample_processor, transform=find_transform(config.transform)
    )


def _registered(config: SourceConfig) -> Registered:
    return DATASETS.get(config.dataset.lower(), Registered(config.dataset, None, None, {}))


def _with_registered_options(config: SourceConfig) -> SourceConfig:
    options = _registered(config).read_options.items()
    return replace(config, **{k: v for k, v in options if getattr(config, k) == getattr(ReadOptions, k)})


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
            return _open_stores(config, stores, pins)
        files, commit = list_files(location, config, pins.commits.get(config.location))
        stores = [os.path.dirname(f.url) for f in files if f.is_local and os.path.basename(f.url) == MANIFEST]
        if 0 < len(stores) < len(files):
            other = next(file.name for file in files if os.path.dirname(file.url) not in stores)
            raise UserError(
                f"{location} holds both token stores and other data, such as {stores[0]} and {other}. "
                "Name one kind with a glob, or give each as a source of its own under [[training.mix]]."
            )
        if stores:
            return _open_stores(config, stores, pins)
        if config.format == "auto":
            for file in files:
                refuse_flat_tokens(file)
        if any(map(is_megatron, files)):
            return Source(config, open_megatron(files, pins.checksums), stored=True)
        files = pin_files(files, pins.checksums)
        all_columns = bool(entry.sample_processor or config.transform)
        return Source(config, [FileShard(file, config, all_columns) for file in files], commit)
    except OSError as error:
        raise UserError(f"Cannot read the dataset {shown(location)}: {error}") from error


def _open_stores(config: SourceConfig, folders: Sequence[str], pins: Pins) -> Source:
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
    return Source(config, shards, stored=True, tokenizer=identity.tokenizer, origin=origin)


# Objects of `datasets` and transformers, which a program may give in place of a name or a tokenizer


def as_tokenizer(given: Any) -> HuggingFaceTokenizer:
    """Takes a transformers tokenizer as it now is, with its added tokens and its chat template."""
    if not hasattr(given, "save_pretrained"):
        return given
    if not hasattr(getattr(given, "tokenizer", given), "backend_tokenizer"):
        raise UserError(
            f"{type(given).__name__} is not backed by the tokenizers library, so it has no tokenizer.json. "
            "Load it with AutoTokenizer, or tokenize the data yourself and give input_ids."
        )
    folder = tempfile.mkdtemp(prefix="tokenizer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    given.save_pretrained(folder)
    return HuggingFaceTokenizer(folder)


def _as_name(given: Any) -> str:
    """Registers a `datasets` dataset under a name that its content decides, so that a resume finds it."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if isinstance(given, dict):
        raise UserError(f"The dataset has several splits ({', '.join(given)}); give one of them.")
    if not hasattr(given, "with_format"):
        raise UserError(
            f"The dataset is a {type(given).__name__}; give a name, a path or a dataset of the datasets library."
        )
    data, digest = given.with_format(None), hashlib.sha256()
    if isinstance(data, Sized):
        digest.update(str(len(data)).encode())
        sample = given.select(range(0, len(data), len(data) // _DIGEST_RECORDS + 1))
    else:
        sample = data.take(64)
    for table in sample.with_format("arrow").iter(256):  # as stored: a decoded image has no stable form
        digest.update(repr(table.to_pydict()).encode())
    name = f"dataset-{digest.hexdigest()[:16]}"
    register_dataset(name, loader=partial(_itself, data))
    return name


def _itself(data: Any, path: None) -> Any:
    return data
