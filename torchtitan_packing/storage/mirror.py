"""A local folder for files that grow, such as logs, which is uploaded to a bucket now and then."""

import logging
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from torchtitan_packing.errors import UserError
from torchtitan_packing.storage.claims import check_claim
from torchtitan_packing.storage.listing import names_in
from torchtitan_packing.storage.locations import in_parallel, is_url
from torchtitan_packing.storage.paths import as_path
from torchtitan_packing.storage.retries import StorageError, briefly
from torchtitan_packing.storage.writing import upload

logger = logging.getLogger(__name__)

_UPLOAD_SECONDS = 60
_PATIENCE_SECONDS = 10


class Mirror:
    """A temporary folder that stands in for a folder in a bucket. A local folder stands for itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._scratch = tempfile.TemporaryDirectory() if is_url(folder) else None
        self.local = Path(self._scratch.name) if self._scratch else folder
        self._uploaded: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def download(self, *names: str) -> None:
        for name in names_in(self.folder).intersection(names) if self._scratch else ():
            (self.local / name).write_bytes((self.folder / name).read_bytes())

    def try_upload(self) -> bool:
        """Says whether the files have arrived. It never raises, and never holds its caller up for long."""
        has_arrived = threading.Event()

        def attempt() -> None:
            with briefly():
                if self._upload():
                    has_arrived.set()

        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(_PATIENCE_SECONDS)
        return has_arrived.is_set()

    def _upload(self) -> bool:
        """Uploads the files that have changed, and says whether all have arrived. wandb sends its own."""
        if not self._scratch:
            return True
        try:
            with self._lock:
                check_claim(self.folder)
                files = (file.relative_to(self.local) for file in self.local.rglob("*") if file.is_file())
                names = [str(name) for name in files if name.parts[0] != "wandb"]
                return all(in_parallel(self._upload_file, names))
        except (UserError, OSError) as error:
            logger.warning("The logs were not uploaded: %s", error)
            return False

    def _upload_file(self, name: str) -> bool:
        file = self.local / name
        version = file.stat().st_size, file.stat().st_mtime_ns
        if self._uploaded.get(name) != version:
            try:
                upload(file, self.folder / name)
            except StorageError as error:
                logger.warning("%s was not uploaded: %s", name, error)
                return False
            self._uploaded[name] = version
        return True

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
        self._upload()


@cache
def mirror_of(location: str) -> Mirror:
    return Mirror(as_path(location))
