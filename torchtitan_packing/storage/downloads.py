"""Local copies of models and tokenizers that are in a bucket or on the hub."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from fsspec.utils import tokenize

from torchtitan_packing.errors import UserError
from torchtitan_packing.progress import DownloadBar
from torchtitan_packing.storage.agreement import once_for_all_ranks
from torchtitan_packing.storage.folders import UNFINISHED
from torchtitan_packing.storage.listing import files_in, glob
from torchtitan_packing.storage.locations import FileStat, child, in_parallel
from torchtitan_packing.storage.locks import SharedLock
from torchtitan_packing.storage.paths import as_path
from torchtitan_packing.storage.reading import download, stat
from torchtitan_packing.storage.retries import StorageError, with_retries


def default_cache() -> str:
    return os.environ.get("TORCHTITAN_PACKING_CACHE") or "~/.cache/torchtitan_packing"


def downloaded(url: str, *patterns: str) -> Path:
    """A local copy of a file, or of a folder's files that match `patterns`. A machine's ranks share it."""
    remote = as_path(url)
    listing = once_for_all_ranks(f"files of {url}", lambda: _files_at(url))
    # The listing has each file's size and tag, so changed files get a new folder.
    folder = Path(default_cache(), "downloads", tokenize(url, sorted(listing.items()))).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in listing if not name or _is_wanted(name, patterns)]
    targets = {name: folder / (name or remote.name) for name in names}
    if not all(target.exists() for target in targets.values()):
        with SharedLock(folder.with_suffix(".lock")).held():
            for name, target in targets.items():
                if not target.exists():
                    draft = folder.with_suffix(UNFINISHED)
                    download(child(url, name) if name else url, draft, listing[name])
                    target.parent.mkdir(exist_ok=True)
                    draft.rename(target)
    return targets.get("", folder)


def _files_at(url: str) -> dict[str, FileStat]:
    """Those of a folder and of its direct subfolders. A URL that is a file has one, whose name is empty."""
    if files := files_in(url):
        return files | glob(url, "*/*")
    if found := stat(url):
        return {"": found}
    raise UserError(f"There is nothing at {url}.")


def _is_wanted(name: str, patterns: Sequence[str]) -> bool:
    """A pattern may also be a plain name with brackets."""
    matches = name in patterns or any(fnmatch(name, pattern) for pattern in patterns)
    return matches and ".." not in name.split("/")


def dataset_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    return str(
        with_retries(lambda: HfApi().dataset_info(name, revision=revision), name, first_contact=True).sha
    )


def from_hub(hub_id: str, patterns: list[str], suffices: Callable[[Path], bool]) -> Path:
    """The files of a hub repository that match `patterns`. A job gets one commit, by one call to the API.

    Without the hub, the cache may hold only the files that `from_pretrained` needed. It is used if that
    `suffices`.
    """
    from huggingface_hub import constants

    found = None if constants.HF_HUB_OFFLINE else _model_commit(hub_id)
    if found is None:
        return _cached_snapshot(hub_id, patterns, suffices)
    commit, files = found
    repository = _repository(hub_id)
    snapshot = repository / "snapshots" / commit

    def fetch(name: str) -> None:
        with_retries(lambda: _download_from_hub(hub_id, name, commit), f"{hub_id}/{name}")

    missing = [name for name in files if _is_wanted(name, patterns) and not (snapshot / name).exists()]
    if missing:
        # The ranks that wait here find the files in the cache, and make no request at all.
        with SharedLock(repository.parent / ".locks" / repository.name / commit).held():
            in_parallel(fetch, missing)
    _note_as_main(repository, commit)
    return snapshot


def _download_from_hub(hub_id: str, name: str, commit: str) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        hf_hub_download(hub_id, name, revision=commit, tqdm_class=DownloadBar)
    except LocalEntryNotFoundError as error:  # It says this of a failed connection too.
        raise (error.__cause__ or error) from None


def _repository(hub_id: str) -> Path:
    """A model's folder in the hub's cache."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *hub_id.split("/")])).expanduser()


@cache
def _model_commit(hub_id: str) -> tuple[str, list[str]] | None:
    """The newest commit and its files. None if the hub does not tell, and the cache has a commit."""
    from huggingface_hub import HfApi

    def ask() -> tuple[str, list[str]] | None:
        try:
            info = with_retries(lambda: HfApi().model_info(hub_id), hub_id, first_contact=True)
        except StorageError:
            if (_repository(hub_id) / "refs" / "main").exists():
                return None
            raise
        return str(info.sha), [file.rfilename for file in info.siblings or ()]

    return once_for_all_ranks(f"commit of {hub_id}", ask)


def _cached_snapshot(hub_id: str, patterns: list[str], suffices: Callable[[Path], bool]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError

    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns, local_files_only=True))
    except IncompleteSnapshotError as error:
        if not suffices(Path(error.snapshot_path)):
            raise
        return Path(error.snapshot_path)


def _note_as_main(repository: Path, commit: str) -> None:
    """A later start without the hub finds the commit by this file. The cache may be read-only."""
    main = repository / "refs" / "main"
    with suppress(OSError):
        if not main.exists() or main.read_text() != commit:
            main.parent.mkdir(exist_ok=True)
            draft = repository / f".main-{os.urandom(4).hex()}"
            draft.write_text(commit)
            draft.replace(main)
