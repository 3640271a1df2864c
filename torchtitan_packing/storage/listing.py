"""Lists folders and matches globs. fsspec's own `glob` and `walk` take a failed listing for an empty folder."""

import re
from glob import has_magic
from typing import Any

from fsspec.utils import glob_translate

from torchtitan_packing.storage.locations import FileStat, PathLike, child, in_parallel, request, stat_in
from torchtitan_packing.storage.reading import stat

# These list all that is under a folder in one run of requests, and raise if one of them fails.
_FLAT = ("s3://", "s3a://", "gs://", "gcs://", "hf://")

_Entries = dict[str, FileStat | None]
"""By name. A folder has None."""


def _list(folder: PathLike, is_flat: bool = False) -> _Entries:
    def ask(filesystem: Any, path: str) -> _Entries:
        infos = filesystem.find(path, detail=True).values() if is_flat else filesystem.ls(path, detail=True)
        prefix = path.rstrip("/") + "/"
        return {
            info["name"].removeprefix(prefix): None
            if info["type"] == "directory"
            else stat_in(info, info["size"])
            for info in infos
            if info["name"].startswith(prefix)
        }

    try:
        return request(folder, "list", ask, first_contact=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _entries(folder: PathLike) -> _Entries:
    """Leaves out the empty object with which a console marks the folder itself."""
    return {name.rstrip("/"): found for name, found in _list(folder).items() if name.rstrip("/")}


def names_in(folder: PathLike) -> set[str]:
    """The names of a folder's files and subfolders. A folder that does not exist has none."""
    return set(_entries(folder))


def files_in(folder: PathLike) -> dict[str, FileStat]:
    """A folder's own files, by name."""
    return {name: found for name, found in _entries(folder).items() if found}


def keys_under(folder: PathLike) -> dict[str, FileStat]:
    """Like `files_under`, with the objects that mark folders."""
    if str(folder).startswith(_FLAT):
        return {name: found for name, found in _list(folder, is_flat=True).items() if found}
    keys = {}
    for name, found in _entries(folder).items():
        if found:
            keys[name] = found
        else:
            keys |= {f"{name}/{inner}": each for inner, each in keys_under(child(folder, name)).items()}
    return keys


def files_under(folder: PathLike) -> dict[str, FileStat]:
    """The files in a folder and in all its subfolders, by relative path."""
    return {name: found for name, found in keys_under(folder).items() if name.rpartition("/")[2]}


def glob(folder: PathLike, pattern: str) -> dict[str, FileStat]:
    """The files that match `pattern` in `folder`, by relative path. Only folders that can match are listed."""
    first, _, rest = pattern.partition("/")
    if "**" in first:
        return _matching(files_under(folder), pattern)
    if not rest:
        if has_magic(first):
            return _matching(files_in(folder), first)
        found = stat(child(folder, first))
        return {first: found} if found else {}
    names = [first]
    if has_magic(first):
        names = [name for name, found in _matching(_entries(folder), first).items() if not found]
    inside = in_parallel(lambda name: glob(child(folder, name), rest), names)
    return {f"{name}/{inner}": found for name, files in zip(names, inside) for inner, found in files.items()}


def _matching(entries: dict[str, Any], pattern: str) -> dict[str, Any]:
    matches = re.compile(glob_translate(pattern)).match
    return {name: found for name, found in entries.items() if matches(name)}
