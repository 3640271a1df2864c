"""A local folder for files that grow, such as logs, which is uploaded to a bucket now and then."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from torchtitan_packing.errors import UserError
from torchtitan_packing.storage.claims import check_claim
from torchtitan_packing.storage.listing import names_in
from torchtitan_packing.storage.locations import is_url
from torchtitan_packing.storage.paths import as_path
from torchtitan_packing.storage.writing import upload

_UPLOAD_SECONDS = 60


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
        with self._lock:
            check_claim(self.folder)
            for file in sorted(self.local.rglob("*"), key=lambda file: file.name in last):
                name = file.relative_to(self.local)
                if file.is_file() and name.parts[0] != "wandb":
                    version = hash((file.stat().st_size, file.stat().st_mtime_ns))
                    if self._uploaded.get(file) != version:
                        upload(file, self.folder / name)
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
