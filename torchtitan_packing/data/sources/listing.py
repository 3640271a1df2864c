"""From a file, folder, glob, URL or hub id to an ordered list of data files."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from posixpath import basename, dirname, join, relpath

from fsspec.utils import glob_translate

from torchtitan_packing import storage
from torchtitan_packing.data.sources import folders
from torchtitan_packing.data.sources.files import FORMATS, MANIFEST, STORE_SOURCE, DataFile, local_file
from torchtitan_packing.data.sources.folders import HUB_LIBRARIES, Folder, first_few
from torchtitan_packing.data.sources.settings import HUB_ID, ReadOptions
from torchtitan_packing.errors import UserError
from torchtitan_packing.quoting import shown
from torchtitan_packing.storage import FileStat, is_http, is_url, with_retries
from torchtitan_packing.storage.agreement import once_for_all_ranks
from torchtitan_packing.storage.downloads import dataset_commit
from torchtitan_packing.storage.locations import canonical, child, local_path
from torchtitan_packing.storage.reading import cannot_be_read_in_parts, stat_of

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
    if not is_url(location) and _may_be_hub_id(location):
        key = repr((location, commit, options.revision, options.config, options.split, options.text_unit))
        return once_for_all_ranks(key, lambda: _list_hub(location, options, commit))
    if path := local_path(location):
        listing = _list_local(location, path, options, every_file)
    else:
        listing = _list_bucket(location, options, every_file)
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


def _list_local(location: str, path: str, options: ReadOptions, every_file: bool) -> Listing:
    if os.path.isfile(path):
        return Listing([local_file(path)])
    if os.path.isfile(path + ".idx"):  # Megatron names a pair by its prefix
        return Listing([local_file(path + ".idx")])
    if os.path.isdir(path):
        folder = _local_folder(location, path)
        return _of_folder(folder, lambda name: local_file(join(path, name)), options, every_file)
    return _of_glob(path, _local_glob(path), local_file, every_file)


def _list_bucket(location: str, options: ReadOptions, every_file: bool) -> Listing:
    """A URL is a glob only if no file or folder has that very name."""
    url = canonical(location)
    # Whoever may read one file need not be allowed to list, and whoever may list a folder, not beside it.
    looks_like_file = DataFile(url, 0).format
    if looks_like_file and (found := storage.stat(url)):
        return Listing([_bucket_file(url, found)])
    if files := storage.files_under(url):
        folder = _bucket_folder(location, url, sorted(files, key=natural_order))
        return _of_folder(
            folder, lambda name: _bucket_file(child(url, name), files[name]), options, every_file
        )
    if not looks_like_file and (found := storage.stat(url)):
        return Listing([_bucket_file(url, found)])
    matches = storage.glob_url(url) if glob.has_magic(url) else {}
    return _of_glob(url, matches, lambda match: _bucket_file(match, matches[match]), every_file)


def _bucket_file(url: str, found: FileStat) -> DataFile:
    if found.size < 0:
        raise cannot_be_read_in_parts(url)
    return DataFile(url, *found)


def _of_folder(
    folder: Folder, file_of: Callable[[str], DataFile], options: ReadOptions, every_file: bool
) -> Listing:
    choice = (folders.every_data_file if every_file else folders.choose)(folder, options)
    others = list(map(file_of, choice.other_formats))
    return Listing(list(map(file_of, choice.names)), chosen_by=choice.settings, other_formats=others)


def _of_glob(
    pattern: str, matches: Iterable[str], file_of: Callable[[str], DataFile], every_file: bool
) -> Listing:
    kept = [match for match in matches if every_file or not folders.is_ignored(match, pattern)]
    return Listing(list(map(file_of, sorted(kept, key=natural_order))))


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


def _bucket_folder(location: str, url: str, names: list[str]) -> Folder:
    def matching(pattern: str) -> list[str]:
        return list(filter(re.compile(glob_translate(pattern)).match, names))

    return Folder(shown(location), names, matching, lambda name: storage.read(child(url, name)))


def natural_order(path: str) -> tuple[list[str | int], str]:
    """`part-2` comes before `part-10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))], path


def _sized(urls: list[str]) -> list[DataFile]:
    """Asks the hub once a folder, not once a file."""
    files_in = cache(storage.files_in)

    def sized(url: str) -> DataFile:
        if not is_url(url):
            return local_file(url)
        found = None if is_http(url) else files_in(dirname(url)).get(basename(url))
        return DataFile(url, *(found or stat_of(url)))

    return list(map(sized, urls))


def _hub_commit(name: str, revision: str | None) -> str:
    try:
        return dataset_commit(name, revision)
    except UserError as error:
        raise UserError(
            f"The dataset {name} is not a registered name or a local path, and the hub did not give it. {error}"
        ) from error


def _list_hub(name: str, options: ReadOptions, commit: str | None) -> Listing:
    """`datasets` only resolves the config and split: its own readers guess types, which changes text."""

    def resolve() -> list[DataFile]:
        import datasets

        config = datasets.load_dataset_builder(name, options.config, revision=commit).config
        folders.check_configuration(vars(config), options, name)
        return _sized([str(url) for url in folders.of_splits(config.data_files, options.split, name)])

    with HUB_LIBRARIES:
        commit = commit or _hub_commit(name, options.revision)
        files = with_retries(resolve, name, first_contact=True)
    return Listing(files, commit, frozenset({"config", "split", "revision"}))
