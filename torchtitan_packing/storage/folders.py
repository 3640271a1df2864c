"""Making, moving and deleting whole folders, so that a half-done one is never taken for complete."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from torchtitan_packing.errors import UserError
from torchtitan_packing.storage.listing import files_under, keys_under, names_in
from torchtitan_packing.storage.locations import PathLike, child, in_parallel, is_url
from torchtitan_packing.storage.locks import BucketLease, locked
from torchtitan_packing.storage.paths import as_path
from torchtitan_packing.storage.writing import abort_uploads, copy, create, delete, upload

UNFINISHED = ".unfinished"
"""While `X` is written or deleted, an empty file `X.unfinished` lies beside it."""


def mark(folder: Path) -> Path:
    """Marks `folder` as unfinished, and returns the file that does so."""
    with suppress(FileExistsError), create(marker := folder.with_name(folder.name + UNFINISHED)):
        pass
    return marker


def remove(folder: Path) -> None:
    """Deletes a folder if it exists, and the parts of interrupted uploads to it, which S3 keeps unlisted."""
    if is_url(folder):
        in_parallel(delete, [child(folder, name) for name in keys_under(folder)])
        abort_uploads(folder)
    elif folder.is_symlink() or folder.is_file():
        folder.unlink()
    else:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


def move(folder: Path, target: Path) -> None:
    if is_url(folder):
        in_parallel(lambda name: copy(folder / name, target / name), list(files_under(folder)))
        remove(folder)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)


@contextmanager
def new_folder(location: PathLike, last: tuple[str, ...]) -> Iterator[Path]:
    """Gives a local folder to fill, which then becomes `location`. The files in `last` appear last."""
    output = as_path(location).resolve()
    with (_uploading if is_url(output) else _filling)(output, last) as folder:
        yield folder


def _refuse_if_used(output: Path, names: set[str]) -> None:
    if names - {UNFINISHED, "lost+found"}:  # An empty ext4 volume has a lost+found.
        raise UserError(f"{output} already exists and is not an empty folder. Remove it, or choose another.")


@contextmanager
def _uploading(output: Path, last: tuple[str, ...]) -> Iterator[Path]:
    """A lease keeps other jobs out. Its note tells the next one that the folder's files are only leftovers."""
    marker = output.with_name(output.name + UNFINISHED)
    lease = BucketLease(marker, output, "choose another folder")
    if not marker.is_file():
        _refuse_if_used(output, names_in(output))
    with lease.held(), TemporaryDirectory() as scratch:
        _leftovers(output, last, lease)
        yield Path(scratch)
        lease.renew()
        leftovers = _leftovers(output, last, lease)  # again, as this job may have been taken for dead
        lease.note = "unfinished"
        lease.renew()
        in_parallel(delete, leftovers)
        abort_uploads(output)
        files = sorted(file for file in Path(scratch).rglob("*") if file.is_file())
        for file in sorted(files, key=lambda file: file.name in last):
            lease.renew()
            upload(file, output / file.relative_to(scratch))
        lease.note = ""


def _leftovers(output: Path, last: tuple[str, ...], lease: BucketLease) -> list[str]:
    """The URLs of what an interrupted upload has left in `output`. Any other content is refused."""
    names = set(keys_under(output)) - {UNFINISHED}
    if names.intersection(last):  # The job was cut off only after it had finished.
        lease.note = ""
    if not lease.note:
        _refuse_if_used(output, names - {""})
    return [child(output, name) for name in names]


@contextmanager
def _filling(output: Path, last: tuple[str, ...]) -> Iterator[Path]:
    """Works inside `output`, since a mount point cannot be replaced. What a killed process left is deleted."""
    _refuse_if_used(output, names_in(output))
    scratch = output / UNFINISHED
    draft = scratch / "files"
    with ExitStack() as clean_up:
        if not output.exists():
            clean_up.callback(_remove_if_empty, output)
        with locked(scratch / "lock", output, "choose another folder"):
            clean_up.callback(shutil.rmtree, scratch, ignore_errors=True)
            _refuse_if_used(output, names_in(output))  # The job that had the lock may just have finished.
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            yield draft
            for file in sorted(draft.iterdir(), key=lambda file: file.name in last):
                file.rename(output / file.name)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
