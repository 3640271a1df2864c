"""Lists folders and matches globs. fsspec's own `glob` and `walk` take a failed listing for an empty folder."""

import re
from glob import has_magic
from typing import Any

from fsspec.utils import glob_translate

from torchtitan_packing.storage.locations import (
    FileStat,
    PathLike,
    canonical,
    child,
    filesystem_of,
    in_parallel,
    is_s3,
    request,
    stat_in,
)
from torchtitan_packing.storage.reading import stat

# These list all that is under a folder in one run of requests, and raise if one of them fails.
_FLAT = ("s3://", "s3a://", "gs://", "gcs://", "hf://")

_Entries = dict[str, FileStat | None]
"""By name. A folder has None, and its name ends in a slash, since a file may have the same name."""


def _list(folder: PathLike, is_flat: bool = False) -> _Entries:
    if is_s3(folder):
        return _list_s3(folder, is_flat)

    def ask(filesystem: Any, path: str) -> _Entries:
        infos = filesystem.find(path, detail=True).values() if is_flat else filesystem.ls(path, detail=True)
        prefix = f"{path.rstrip('/')}/".lstrip("/")
        entries: _Entries = {}
        for info in infos:
            name = info["name"].lstrip("/")
            if not name.startswith(prefix):  # The listing of a file has that file.
                continue
            if info["type"] == "directory":
                entries[child(name.removeprefix(prefix), "")] = None
            else:
                entries[name.removeprefix(prefix)] = stat_in(info, info["size"])
        return entries

    try:
        return request(folder, "list", ask, first_contact=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _list_s3(folder: PathLike, is_flat: bool) -> _Entries:
    """Repeats only the page that fails, so that a long listing gets through a bucket that often does."""
    bucket, _, prefix = child(filesystem_of(folder)[1], "").partition("/")
    query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "" if is_flat else "/"}

    def next_page(filesystem: Any, path: str) -> dict[str, Any]:
        return filesystem.call_s3("list_objects_v2", **query)

    entries: _Entries = {}
    while True:
        page = request(folder, "list", next_page, first_contact=True)
        for subfolder in page.get("CommonPrefixes", ()):
            entries[subfolder["Prefix"].removeprefix(prefix)] = None
        for file in page.get("Contents", ()):
            entries[file["Key"].removeprefix(prefix)] = stat_in(file, file["Size"])
        if not page.get("IsTruncated"):
            return entries
        query["ContinuationToken"] = page["NextContinuationToken"]


def names_in(folder: PathLike) -> set[str]:
    """The names of a folder's files and subfolders. A folder that does not exist has none."""
    return {name.rstrip("/") for name in _list(folder)} - {""}


def files_in(folder: PathLike) -> dict[str, FileStat]:
    """A folder's own files, by name. The empty object with which a console marks the folder is none."""
    return {name: found for name, found in _list(folder).items() if found and name}


def _folders_in(folder: PathLike) -> list[str]:
    return [name[:-1] for name in _list(folder) if name.endswith("/") and name != "/"]


def keys_under(folder: PathLike) -> dict[str, FileStat]:
    """Like `files_under`, with the objects that mark folders."""
    if str(folder).startswith(_FLAT):
        return {name: found for name, found in _list(folder, is_flat=True).items() if found}
    keys = {}
    for name, found in _list(folder).items():
        if found:
            keys[name] = found
        elif name != "/":
            keys |= {name + inner: each for inner, each in keys_under(child(folder, name)).items()}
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
        names = list(_matching(dict.fromkeys(_folders_in(folder)), first))
    inside = in_parallel(lambda name: glob(child(folder, name), rest), names)
    return {f"{name}/{inner}": found for name, files in zip(names, inside) for inner, found in files.items()}


def glob_url(pattern: str) -> dict[str, FileStat]:
    """Like `glob`, for a URL that holds the pattern. The files are named by their URLs."""
    pattern = canonical(pattern)
    folder = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    matches = glob(folder, pattern.removeprefix(f"{folder}/"))
    return {child(folder, name): found for name, found in matches.items()}


def _matching(entries: dict[str, Any], pattern: str) -> dict[str, Any]:
    matches = re.compile(glob_translate(pattern)).match
    return {name: found for name, found in entries.items() if matches(name)}
