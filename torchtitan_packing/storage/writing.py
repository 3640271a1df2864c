"""Writes, copies and deletes single files."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import IO, Any, cast

from torchtitan_packing.storage.locations import PathLike, call_s3, filesystem_of, is_s3, is_url, request
from torchtitan_packing.storage.reading import open_version
from torchtitan_packing.storage.retries import (
    AlreadyExists,
    FileChanged,
    NoSuchFile,
    StorageError,
    as_storage_error,
    briefly,
)

PART_BYTES = 1 << 26
"""Of each part of an upload but the last, as Cloudflare R2 needs equal ones. S3's 10,000 parts hold 670 GB."""

_PARTS_AT_ONCE = 2


def write(file: PathLike, content: bytes) -> None:
    """Writes a file in a bucket, and replaces any that is there."""
    request(file, "write", lambda filesystem, path: filesystem.pipe_file(path, content))


def upload(local: Path, file: PathLike) -> None:
    """Copies a local file to a bucket, and replaces any that is there."""
    request(file, "write", lambda filesystem, path: filesystem.put_file(str(local), path))


def copy(file: PathLike, target: PathLike) -> None:
    """Copies a file within its store, without downloading it."""
    request(file, "copy", lambda filesystem, path: filesystem.cp_file(path, filesystem_of(target)[1]))


def delete(file: PathLike) -> None:
    """Deletes one file, if it exists."""
    # The path of a file system has lost the slash that ends a folder's marker.
    slash = "/" * str(file).endswith("/")
    with suppress(FileNotFoundError):
        request(file, "delete", lambda filesystem, path: filesystem.rm_file(path + slash))


@contextmanager
def create(file: Path) -> Iterator[IO[bytes]]:
    """Writes a file durably. It never replaces one, so a late upload cannot harm the work of another job.

    In a bucket, a file that already holds the very same bytes counts as created: a request that is repeated
    after a lost reply meets its own object. So content that claims something must be unique.
    """
    if is_url(file):
        with _Upload(file) as stream:
            try:
                yield cast(IO[bytes], stream)
                stream.finish()
            except BaseException:
                stream.abort()
                raise
    else:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as local:
            yield local
            local.flush()
            os.fsync(local.fileno())
        descriptor = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _Upload(io.RawIOBase):
    """A new file in a bucket. A small one takes one request, and a large one goes in parts as it is written."""

    def __init__(self, file: PathLike) -> None:
        self._file = file
        self._held = bytearray()
        self._size = 0
        self._digest = hashlib.sha256()
        self._parts: _S3Parts | _LibraryParts | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        view = memoryview(content).cast("B")
        count = len(view)
        self._size += count
        self._digest.update(view)
        while len(self._held) + len(view) > PART_BYTES:
            room = PART_BYTES - len(self._held)
            self._parts = self._parts or (_S3Parts if is_s3(self._file) else _LibraryParts)(self._file)
            self._parts.add(b"".join([self._held, view[:room]]))
            self._held.clear()
            view = view[room:]
        self._held += view
        return count

    def finish(self) -> None:
        rest = bytes(self._held)
        try:
            if self._parts:
                self._parts.add(rest)
                self._parts.finish()
            else:
                request(self._file, "write", lambda files, path: files.pipe_file(path, rest, mode="create"))
        except (AlreadyExists, NoSuchFile):  # S3 no longer knows an upload in parts that it has completed.
            if not self._has_arrived():
                raise

    def abort(self) -> None:
        if self._parts:
            with suppress(StorageError), briefly():
                self._parts.abort()

    def _has_arrived(self) -> bool:
        with suppress(NoSuchFile, FileChanged), open_version(self._file) as stored:
            if stored.seek(0, io.SEEK_END) == self._size:
                stored.seek(0)
                return hashlib.file_digest(stored, "sha256").digest() == self._digest.digest()
        return False


class _S3Parts:
    """Repeats a part that fails, where s3fs would give the whole file up."""

    def __init__(self, file: PathLike) -> None:
        self._file = file
        self._id = _call_s3(file, "create_multipart_upload")["UploadId"]
        self._pool = ThreadPoolExecutor(_PARTS_AT_ONCE)
        self._sent: list[Future[dict[str, Any]]] = []

    def add(self, part: bytes) -> None:
        if len(self._sent) >= _PARTS_AT_ONCE:
            self._sent[-_PARTS_AT_ONCE].result()
        self._sent.append(self._pool.submit(copy_context().run, self._send, len(self._sent) + 1, part))

    def _send(self, number: int, part: bytes) -> dict[str, Any]:
        reply = _call_s3(self._file, "upload_part", UploadId=self._id, PartNumber=number, Body=part)
        return {"PartNumber": number} | {
            key: reply[key] for key in ("ETag", "ChecksumSHA256") if key in reply
        }

    def finish(self) -> None:
        self._pool.shutdown()
        parts = {"Parts": [sent.result() for sent in self._sent]}
        _call_s3(
            self._file, "complete_multipart_upload", UploadId=self._id, MultipartUpload=parts, IfNoneMatch="*"
        )

    def abort(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        _call_s3(self._file, "abort_multipart_upload", UploadId=self._id)


def _call_s3(file: PathLike, method: str, **arguments: Any) -> dict[str, Any]:
    return request(file, "write", lambda filesystem, path: call_s3(filesystem, path, method, **arguments))


class _LibraryParts:
    """For the other clouds. Their libraries repeat a part themselves, and an open file cannot be asked to."""

    def __init__(self, file: PathLike) -> None:
        self._file = file
        self._stream = request(file, "write", lambda filesystem, path: filesystem.open(path, "xb"))

    def add(self, part: bytes) -> None:
        self._once(self._stream.write, part)

    def finish(self) -> None:
        self._once(self._stream.close)

    def abort(self) -> None:
        self._once(self._stream.discard)

    def _once(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except Exception as error:
            raise as_storage_error(error, self._file, "write") from None


def abort_uploads(folder: PathLike) -> None:
    """Drops the parts of interrupted uploads to a folder, if the credentials allow that."""

    def abort(filesystem: Any, path: str) -> None:
        bucket, _, prefix = path.partition("/")
        with suppress(PermissionError, FileNotFoundError):
            listed = filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix + "/")
            for each in listed.get("Uploads", []):
                filesystem.abort_mpu(bucket, each["Key"], each["UploadId"])

    if is_s3(folder):
        request(folder, "delete", abort)
