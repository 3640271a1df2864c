"""From a file, folder, glob, URL or hub id to an ordered list of data files."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from posixpath import basename, dirname, join, relpath
from typing import Any

import fsspec
from fsspec.utils import glob_translate

from torchtitan_packing.data.sources import folders
from torchtitan_packing.data.sources.files import FORMATS, MANIFEST, STORE_SOURCE, DataFile, local_file
from torchtitan_packing.data.sources.folders import HUB_LIBRARIES, Folder, first_few
from torchtitan_packing.data.sources.settings import HUB_ID, ReadOptions
from torchtitan_packing.errors import UserError
from torchtitan_packing.quoting import shown
from torchtitan_packing.storage import FileStat, is_http, is_url, with_retries
from torchtitan_packing.storage.locations import stat_in
from torchtitan_packing.storage.reading import stat_of

_MOST_BYTES_OF_NOTES = 1 << 20


@dataclass(frozen=True)
class Listing:
    files: list[DataFile]
    """In reading order."""

    commit: str | None = None
    """That of a hub dataset."""

    chosen_by: frozenset[str] = frozenset()
    """Those of `config`, `split` and `revision` that the location has a use for."""

    other_formats: Sequence[DataFile] = ()
    """The files of a folder that are left out only because most files have another format."""


def list_files(location: str, options: ReadOptions, commit: str | None, every_file: bool = False) -> Listing:
    """A given `commit` is used as it is. With `every_file`, a folder also gives what `datasets` leaves out."""
    if is_http(location):
        return Listing([DataFile(location, *stat_of(location))])
    if is_url(location):
        listing = with_retries(
            lambda: _list_path(location, options, every_file), location, first_contact=True
        )
    elif _may_be_hub_id(location):
        with HUB_LIBRARIES:
            return _list_hub(location, options, commit or _hub_commit(location, options.revision))
    else:
        listing = _list_path(location, options, every_file)
    if not listing.files:
        raise UserError(
            f"There is no data file at {shown(location)}. Set training.dataset or training.dataset_path to a "
            f"file, folder or glob ({', '.join(FORMATS)}), a URL, a token store or a hub id."
        )
    return listing


def refuse_other_formats(listing: Listing, name: str) -> None:
    """A few notes beside the data are passed over. More than that may be data that the user means to train on."""
    left_out = sum(file.size for file in listing.other_formats)
    if left_out > min(sum(file.size for file in listing.files), _MOST_BYTES_OF_NOTES):
        others = first_few([file.name for file in listing.other_formats])
        raise UserError(
            f"{name} holds data in several formats, and datasets would read only the {listing.files[0].format} "
            f"files, without {others}. Name the files by a glob, or set data.split to all for every file."
        )


def stores_of_split(location: str, stores: list[str], options: ReadOptions) -> folders.Choice:
    """Those of the token stores at a bucket's URL that the split names. A glob gives all that it matches."""
    if glob.has_magic(location) or len(stores) == 1:
        return folders.Choice(stores)
    by_name = {f"{basename(store)}/{MANIFEST}": store for store in stores}
    choice = folders.by_names(shown(location), list(by_name), options)
    return replace(choice, names=[by_name[name] for name in choice.names])


def relative_names(names: Sequence[str]) -> list[str]:
    """The names without the folder that they share."""
    shared = os.path.commonprefix(names).rfind("/") + 1
    return [name[shared:] for name in names]


def is_store(location: str) -> bool:
    return any(
        os.path.isfile(os.path.join(location, name)) for name in (MANIFEST, STORE_SOURCE, "offsets.bin")
    )


def _with_manifests(paths: Iterable[str]) -> list[str]:
    """Local paths, with a store's manifest in place of its folder and of all its files."""
    paths = [path.rstrip("/") for path in paths]
    folders = {path: path if os.path.isdir(path) else os.path.dirname(path) for path in paths}
    stores = set(filter(is_store, set(folders.values())))
    files = [path for path, folder in folders.items() if path != folder and folder not in stores]
    return files + [os.path.join(store, MANIFEST) for store in stores]


def _may_be_hub_id(location: str) -> bool:
    local = os.path.exists(location.partition("/")[0]) or os.path.exists(location + ".idx")
    file = DataFile(location, 0)
    return bool(HUB_ID.fullmatch(location)) and not (local or file.format or file.compression)


def _list_path(location: str, options: ReadOptions, every_file: bool) -> Listing:
    filesystem, path = fsspec.url_to_fs(location)
    local = "file" in filesystem.protocol

    def files_at(paths: Iterable[str]) -> list[DataFile]:
        return _sized([path if local else filesystem.unstrip_protocol(path) for path in paths])

    if filesystem.isfile(path):
        return Listing(files_at([path]))
    if local and os.path.isfile(path + ".idx"):  # Megatron names a pair by its prefix
        return Listing(files_at([path + ".idx"]))
    if filesystem.isdir(path):
        folder = _local_folder(location, path) if local else _bucket_folder(location, filesystem, path)
        choice = (folders.every_data_file if every_file else folders.choose)(folder, options)
        chosen = files_at(join(path, name) for name in choice.names)
        others = files_at(join(path, name) for name in choice.other_formats)
        return Listing(chosen, chosen_by=choice.settings, other_formats=others)
    if local:
        paths = _local_glob(path)
    else:
        paths = [p for p, info in filesystem.glob(path, detail=True).items() if info["type"] != "directory"]
    paths = [match for match in paths if every_file or not folders.is_ignored(match, path)]
    return Listing(files_at(sorted(paths, key=natural_order)))


def _local_glob(pattern: str) -> list[str]:
    """Unlike fsspec's, this glob follows links to folders."""
    return _with_manifests(glob.glob(pattern, recursive=True))


def _local_folder(location: str, path: str) -> Folder:
    def matching(pattern: str) -> list[str]:
        return [relpath(match, path) for match in _local_glob(join(glob.escape(path), pattern))]

    def read(name: str) -> bytes:
        with open(join(path, name), "rb") as file:
            return file.read()

    return Folder(shown(location), sorted(matching("**"), key=natural_order), matching, read)


def _bucket_folder(location: str, filesystem: Any, path: str) -> Folder:
    names = sorted((relpath(file, path) for file in filesystem.find(path)), key=natural_order)

    def matching(pattern: str) -> list[str]:
        return list(filter(re.compile(glob_translate(pattern)).match, names))

    return Folder(shown(location), names, matching, lambda name: filesystem.cat_file(join(path, name)))


def natural_order(path: str) -> tuple[list[str | int], str]:
    """`part-2` comes before `part-10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))], path


def _sized(urls: list[str]) -> list[DataFile]:
    """Asks a remote store once a folder, not once a file."""
    folders: dict[str, dict[str, FileStat]] = {}
    files = []
    for url in urls:
        if not is_url(url):
            files.append(local_file(url))
        elif is_http(url):
            files.append(DataFile(url, *stat_of(url)))
        else:
            folder = dirname(url)
            if folder not in folders:
                filesystem, path = fsspec.url_to_fs(folder)
                entries = filesystem.ls(path, detail=True)
                folders[folder] = {basename(e["name"]): stat_in(e, e["size"]) for e in entries}
            files.append(DataFile(url, *folders[folder][basename(url)]))
    return files


def _hub_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    try:
        info = with_retries(lambda: HfApi().dataset_info(name, revision=revision), name, first_contact=True)
    except UserError as error:
        raise UserError(
            f"The dataset {name} is not a registered name or a local path, and the hub did not give it. {error}"
        ) from error
    return str(info.sha)


def _list_hub(name: str, options: ReadOptions, commit: str) -> Listing:
    """`datasets` only resolves the config and split: its own readers guess types, which changes text."""
    import datasets

    def resolve() -> list[DataFile]:
        config = datasets.load_dataset_builder(name, options.config, revision=commit).config
        folders.check_configuration(vars(config), options, name)
        return _sized([str(url) for url in folders.of_splits(config.data_files, options.split, name)])

    files = with_retries(resolve, name, first_contact=True)
    return Listing(files, commit, frozenset({"config", "split", "revision"}))
