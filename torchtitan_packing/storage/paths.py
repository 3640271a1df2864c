"""A URL as a `Path`, so that the code for a local folder also serves a bucket."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import IO, Literal, cast

from torchtitan_packing.errors import UserError
from torchtitan_packing.quoting import shown
from torchtitan_packing.storage.listing import glob, names_in
from torchtitan_packing.storage.locations import PathLike, filesystem_of, is_url
from torchtitan_packing.storage.reading import open_version, read, stat, stat_of
from torchtitan_packing.storage.writing import delete, write


def as_path(location: PathLike) -> Path:
    """A `Path`, or for a URL an object with those of its methods that we use."""
    text = str(location).removeprefix("file://")
    if not is_url(text):
        return Path(os.path.expanduser(text))
    if shown(text) != text:  # Checkpoints and exports record these locations.
        raise UserError(f"{text} is given with a password or a query. Put credentials in the environment.")
    filesystem_of(text)
    protocol, _, rest = text.partition("://")
    host, _, key = rest.partition("/")
    return cast(Path, RemotePath(f"{protocol}://{host}", PurePosixPath("/", key)))


@dataclass(frozen=True, order=True)
class RemotePath:
    """It has no `__fspath__`, so that no library can take it for a local path."""

    root: str
    """Such as `s3://bucket`."""

    key: PurePosixPath

    def __str__(self) -> str:
        return f"{self.root}{self.key}"

    def __truediv__(self, name: PathLike) -> "RemotePath":
        return RemotePath(self.root, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.root, self.key.parent)

    @property
    def parents(self) -> list["RemotePath"]:
        return [RemotePath(self.root, key) for key in self.key.parents]

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def resolve(self) -> "RemotePath":
        return RemotePath(self.root, PurePosixPath(posixpath.normpath(self.key)))

    def is_absolute(self) -> bool:
        return True

    def is_file(self) -> bool:
        return stat(str(self)) is not None

    def is_dir(self) -> bool:
        return bool(names_in(str(self)))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=stat_of(str(self)).size)

    def iterdir(self) -> Iterator["RemotePath"]:
        return (self / name for name in sorted(names_in(str(self))))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        """Gives only files."""
        return (self / name for name in sorted(glob(str(self), pattern)))

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        if mode != "rb":
            raise ValueError(f"{self} can be opened only with 'rb'. Use `create` to write it.")
        return open_version(str(self))

    def read_bytes(self) -> bytes:
        return read(str(self))

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def write_bytes(self, content: bytes) -> None:
        write(str(self), content)

    def write_text(self, text: str, encoding: str = "utf-8") -> None:
        self.write_bytes(text.encode(encoding))

    def unlink(self, missing_ok: bool = True) -> None:
        """A missing file is no error, because a request that is repeated after a lost reply finds none."""
        delete(str(self))
