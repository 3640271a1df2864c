"""Local copies of models and tokenizers that are in a bucket or on the hub."""

import os
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock
from fsspec.utils import tokenize

from torchtitan_packing.errors import UserError
from torchtitan_packing.progress import DownloadBar
from torchtitan_packing.storage.folders import UNFINISHED
from torchtitan_packing.storage.locations import filesystem_of
from torchtitan_packing.storage.paths import as_path
from torchtitan_packing.storage.retries import with_retries


def default_cache() -> str:
    return os.environ.get("TORCHTITAN_PACKING_CACHE") or "~/.cache/torchtitan_packing"


def downloaded(url: str, *patterns: str) -> Path:
    """A local copy of a file, or of a folder's files that match `patterns`. A machine's ranks share it."""
    filesystem, path = filesystem_of(remote := as_path(url))
    listing = with_retries(lambda: filesystem.find(path, maxdepth=2, detail=True), url, first_contact=True)
    if not listing:
        raise UserError(f"There is nothing at {url}.")
    # The listing has each file's size and tag, so changed files get a new folder.
    version = tokenize(url, sorted(listing.items()))
    folder = Path(default_cache(), "downloads", version).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        for source in listing:
            name = source.removeprefix(path).lstrip("/") or remote.name
            is_wanted = source == path or any(fnmatch(name, pattern) for pattern in patterns)
            if is_wanted and ".." not in name.split("/") and not (folder / name).exists():
                filesystem.get_file(source, str(draft := folder.with_suffix(UNFINISHED)))
                (folder / name).parent.mkdir(exist_ok=True)
                draft.rename(folder / name)
    return folder / remote.name if path in listing else folder


def from_hub(hub_id: str, patterns: list[str], suffices: Callable[[Path], bool]) -> Path:
    """The files of a hub repository that match `patterns`.

    Offline, the cache may hold only those that `from_pretrained` needed. It is used if that `suffices`.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError

    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns, tqdm_class=DownloadBar))
    except IncompleteSnapshotError as error:
        if not suffices(Path(error.snapshot_path)):
            raise
        return Path(error.snapshot_path)
