"""Local paths and URLs of object storage behind one interface.

A bucket cannot rename, append or lock. So files are written once, files that grow are kept in a local folder and
uploaded whole, and a job claims a folder by writing its name there.
"""

import logging
import os
import shutil
import socket
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import IO, Any, cast

import fsspec
from filelock import FileLock, Timeout
from upath import UPath

from torchtitan_packing.errors import UserError
from torchtitan_packing.progress import DownloadBar
from torchtitan_packing.quoting import shown

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

UNFINISHED = ".unfinished"
"""While `X` is written or deleted, an empty file `X.unfinished` lies beside it."""

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_UPLOAD_SECONDS = 60
_claims: dict[Path, str] = {}


def is_url(location: object) -> bool:
    return "://" in str(location)


def default_cache() -> str:
    return os.environ.get("TORCHTITAN_PACKING_CACHE") or "~/.cache/torchtitan_packing"


def filesystem_of(location: PathLike) -> tuple[Any, str]:
    """The fsspec file system of a URL or a local path, and the path in it. Listings are never cached."""
    if not is_url(location):
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(location))
    try:
        return fsspec.url_to_fs(str(location), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(str(location).partition("://")[0])
        advice = f"Run: pip install 'torchtitan-packing[{extra}]'" if extra else error
        raise UserError(f"Cannot open {location}. {advice}") from None


def as_path(location: PathLike) -> Path:
    """A `Path`, or for a URL an object with the same methods. Its `is_file` takes a failed request for a no."""
    text = str(location).removeprefix("file://")
    if not is_url(text):
        return Path(os.path.expanduser(text))
    if shown(text) != text:  # Checkpoints and exports record these locations.
        raise UserError(f"{text} is given with a password or a query. Put credentials in the environment.")
    filesystem_of(text)
    return cast(Path, UPath(text.rstrip("/") + "/" * (text.count("/") == 2), use_listings_cache=False))


@contextmanager
def _reaching(location: Path) -> Iterator[None]:
    """The clouds' libraries have error classes of their own, such as for missing credentials."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot use {location}: {type(error).__name__}: {error}") from None


def names_in(folder: Path) -> set[str]:
    filesystem, path = filesystem_of(folder)
    try:
        return {name.rstrip("/").rpartition("/")[2] for name in filesystem.ls(path, detail=False)}
    except FileNotFoundError:
        return set()


@contextmanager
def create(file: Path) -> Iterator[IO[bytes]]:
    """Writes a file durably. It never replaces one, so a late upload cannot harm the work of another job."""
    if is_url(file):
        with file.open("xb") as upload:
            yield upload
    else:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        descriptor = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def mark(folder: Path) -> Path:
    """Marks `folder` as unfinished, and returns the file that does so."""
    with suppress(FileExistsError), create(marker := folder.with_name(folder.name + UNFINISHED)):
        pass
    return marker


def remove(folder: Path) -> None:
    """Deletes a folder if it exists, and the parts of interrupted uploads to it, which S3 keeps unlisted."""
    filesystem, path = filesystem_of(folder)
    with suppress(FileNotFoundError):
        filesystem.rm(path, recursive=True)
    if "s3" in filesystem.protocol:
        bucket, _, prefix = path.partition("/")
        with suppress(PermissionError):
            for upload in filesystem.list_multipart_uploads(bucket):
                if upload["Key"].startswith(prefix + "/"):
                    filesystem.abort_mpu(bucket, upload["Key"], upload["UploadId"])


def move(folder: Path, target: Path) -> None:
    if is_url(folder):
        filesystem, path = filesystem_of(folder)
        files = filesystem.find(path)
        filesystem.copy(files, [f"{target}{file.removeprefix(path)}" for file in files])
        remove(folder)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)


@contextmanager
def locked(lock: Path, folder: Path, advice: str) -> Iterator[None]:
    """Keeps other jobs out of a local `folder`. The lock ends with this process, however it dies."""
    with ExitStack() as stack:
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            # A soft lock would outlive a killed job, and refuse its restart.
            stack.enter_context(FileLock(lock, blocking=False, fallback_to_soft=False))
        except Timeout:
            raise UserError(
                f"Another job ({lock.read_text()}) is using {folder}. Wait for it to end, or {advice}."
            ) from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s): make sure that no other job uses it.", folder, error)
        lock.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield


def claim(folder: Path) -> None:
    """Takes over a folder in a bucket. The newest job wins, as a machine that vanishes cannot release it."""
    _claims[folder] = f"process {os.getpid()} on {socket.gethostname()}, {uuid.uuid4().hex[:8]}"
    with _reaching(folder):
        (folder / ".lock").write_text(_claims[folder])


def check_claim(folder: Path) -> None:
    if folder in _claims and (owner := (folder / ".lock").read_text()) != _claims[folder]:
        raise UserError(f"Another job ({owner}) has taken over {folder}")


def downloaded(url: str, *patterns: str) -> Path:
    """A local copy of a file, or of a folder's files that match `patterns`. A machine's ranks share it."""
    filesystem, path = filesystem_of(remote := as_path(url))
    with _reaching(remote):
        listing = filesystem.find(path, maxdepth=2, detail=True)
        if not listing:
            raise UserError(f"There is nothing at {url}.")
        # The listing has each file's size and tag, so changed files get a new folder.
        version = fsspec.utils.tokenize(url, sorted(listing.items()))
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


@contextmanager
def new_folder(location: PathLike, last: tuple[str, ...]) -> Iterator[Path]:
    """Gives a local folder to fill, which then becomes `location`. The files in `last` appear last."""
    output = as_path(location).resolve()
    with _reaching(output):
        is_leftover = is_url(output) and output.with_name(output.name + UNFINISHED).exists()
        # An empty ext4 volume has a lost+found.
        if not is_leftover and names_in(output) - {UNFINISHED, "lost+found"}:
            raise UserError(
                f"{output} already exists and is not an empty folder. Remove it, or choose another."
            )
    if is_url(output):
        copy = Mirror(output)
        yield copy.local
        with _reaching(output):
            marker = mark(output)
            remove(output)
            copy.upload(last)
            marker.unlink()
    else:
        with _filling(output, last) as folder:
            yield folder


@contextmanager
def _filling(output: Path, last: tuple[str, ...]) -> Iterator[Path]:
    """Works inside `output`, since a mount point cannot be replaced. What a killed process left is deleted."""
    scratch = output / UNFINISHED
    draft = scratch / "files"
    with ExitStack() as clean_up:
        if not output.exists():
            clean_up.callback(_remove_if_empty, output)
        with locked(scratch / "lock", output, "choose another folder"):
            clean_up.callback(shutil.rmtree, scratch, ignore_errors=True)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            yield draft
            for file in sorted(draft.iterdir(), key=lambda file: file.name in last):
                file.rename(output / file.name)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class Mirror:
    """A temporary folder that stands in for a folder in a bucket. A local folder stands for itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._scratch = tempfile.TemporaryDirectory() if is_url(folder) else None
        self.local = Path(self._scratch.name) if self._scratch else folder
        self._uploaded: dict[Path, int] = {}
        self._lock = threading.Lock()

    def download(self, *names: str) -> None:
        for name in names_in(self.folder).intersection(names) if self._scratch else ():
            (self.local / name).write_bytes((self.folder / name).read_bytes())

    def upload(self, last: tuple[str, ...] = ()) -> None:
        """Uploads the files that have changed. wandb sends its own."""
        if not self._scratch:
            return
        filesystem, path = filesystem_of(self.folder)
        with self._lock, _reaching(self.folder):
            check_claim(self.folder)
            for file in sorted(self.local.rglob("*"), key=lambda file: file.name in last):
                name = file.relative_to(self.local)
                if file.is_file() and name.parts[0] != "wandb":
                    version = hash((file.stat().st_size, file.stat().st_mtime_ns))
                    if self._uploaded.get(file) != version:
                        filesystem.put_file(str(file), f"{path.rstrip('/')}/{name}")
                        self._uploaded[file] = version

    def try_upload(self) -> None:
        with suppress(UserError):  # The next save reports a failure that lasts.
            self.upload()

    @contextmanager
    def uploading(self) -> Iterator[Path]:
        """Gives the local folder, and uploads it every minute and at the end of the block."""
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(_UPLOAD_SECONDS):
                self.try_upload()

        if self._scratch:
            threading.Thread(target=repeat, daemon=True).start()
        try:
            yield self.local
        finally:
            done.set()
        self.upload()


@cache
def mirror_of(location: str) -> Mirror:
    return Mirror(as_path(location))
