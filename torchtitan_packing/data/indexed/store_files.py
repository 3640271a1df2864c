"""Writes a token store's files: record by record, or by joining stores that were written side by side.

The manifest is replaced only once the bytes that it counts are on disk.
"""

import fcntl
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np

from torchtitan_packing.data.indexed.sharing import locked, share_out, write_whole
from torchtitan_packing.data.sources.mapped import MappedArray
from torchtitan_packing.data.sources.records import Tokens
from torchtitan_packing.data.sources.store import (
    MANIFEST,
    MANIFEST_JSON,
    VERSION,
    Manifest,
    byte_size,
    read_manifest,
)
from torchtitan_packing.errors import UserError

LOCK = f"{MANIFEST}.lock"
PARTS = ".parts"
_COPIED_AT_ONCE = 1 << 22


def replace_manifest(manifest: Manifest, folder: Path) -> None:
    write_whole(folder / MANIFEST, MANIFEST_JSON.dump_json(manifest, indent=1))


class Appender:
    """Adds records to a store, after cutting off what its manifest does not count."""

    def __init__(self, manifest: Manifest, folder: Path, stack: ExitStack) -> None:
        self._manifest, self._folder, self._stack = manifest, folder, stack
        self._files: dict[str, BinaryIO] = {}
        for name, array in manifest.arrays(folder).items():
            file = self._files[name] = stack.enter_context((folder / f"{name}.bin").open("ab"))
            if file.tell() < byte_size(array) and (manifest.records or manifest.next.record):
                raise UserError(f"{array.path} is cut short. Tokenize again into a new folder.")
            file.truncate(byte_size(array))  # in a new store, this writes the first offset, 0

    def append(self, records: list[Sequence[Tokens]]) -> None:
        manifest, documents = self._manifest, [document for record in records for document in record]
        if not manifest.has_labels and any(document.has_labels for document in documents):
            self.begin_labels()
        bounds = np.cumsum([manifest.tokens, *(len(document.ids) for document in documents)], dtype="<i8")
        firsts = np.cumsum([0, *map(len, records)])  # each record's first document, and the end
        self._files["offsets"].write(bounds[firsts[1:]].data)
        if len(starts := np.delete(bounds, firsts)):
            if not manifest.starts:
                self._files["starts"] = self._stack.enter_context((self._folder / "starts.bin").open("wb"))
            self._files["starts"].write(starts.data)
            manifest.starts, manifest.version = manifest.starts + len(starts), VERSION
        if documents:
            ids, labels, _ = zip(*documents)
            self._files["tokens"].write(np.concatenate(ids).astype(manifest.dtype).data)
            if manifest.has_labels:
                self._files["labels"].write(np.concatenate(labels).astype("<i4").data)
        manifest.tokens = int(bounds[-1])

    def commit(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        replace_manifest(self._manifest, self._folder)

    def begin_labels(self) -> None:
        """Plain text needs no labels. At the first document that does, the earlier ones get theirs."""
        self._files["tokens"].flush()
        (self._folder / "labels.bin").unlink(missing_ok=True)
        _copy(self._manifest.arrays(self._folder)["tokens"], self._folder / "labels.bin", "<i4", 0)
        self._files["labels"] = self._stack.enter_context((self._folder / "labels.bin").open("ab"))
        self._manifest.has_labels = True


def join_parts(folder: Path) -> Manifest:
    """Adds the finished stores under `PARTS` to the end of the store. Each process copies some of them."""
    with locked(folder / LOCK), ExitStack() as stack:
        head = read_manifest(folder)
        folders = [] if head.complete else sorted((folder / PARTS).iterdir())
        parts = [read_manifest(part) for part in folders]
        if not head.has_labels and any(part.has_labels for part in parts):
            appender = Appender(head, folder, stack)
            appender.begin_labels()
            appender.commit()
    joined = list(accumulate(parts, _followed_by, initial=head))

    def is_moved(number: int) -> bool:
        return not (folders[number] / "tokens.bin").exists()

    def move(number: int) -> None:
        _copy_store(parts[number].arrays(folders[number]), joined[number], folder)
        for name in ("tokens", "labels"):
            (folders[number] / f"{name}.bin").unlink(missing_ok=True)

    list(share_out(folder / LOCK, len(parts), is_moved, move))
    with locked(folder / LOCK):
        if not read_manifest(folder).complete:
            replace_manifest(joined[-1], folder)
        shutil.rmtree(folder / PARTS, ignore_errors=True)
    return joined[-1]


def _followed_by(head: Manifest, part: Manifest) -> Manifest:
    return replace(
        head,
        version=VERSION,
        records=head.records + part.records,
        tokens=head.tokens + part.tokens,
        starts=head.starts + part.starts,
        counts=head.counts + part.counts,
    )


def _copy_store(arrays: dict[str, MappedArray], before: Manifest, folder: Path) -> None:
    """Writes a part's arrays where the store `before` it ends. The part's first offset is that store's last."""
    _copy(arrays["tokens"], folder / "tokens.bin", before.dtype, before.tokens)
    _copy(arrays["offsets"], folder / "offsets.bin", "<i8", sum(before.records), before.tokens)
    if before.has_labels:
        _copy(arrays.get("labels", arrays["tokens"]), folder / "labels.bin", "<i4", before.tokens)
    if "starts" in arrays:
        _copy(arrays["starts"], folder / "starts.bin", "<i8", before.starts, before.tokens)


def _copy(source: MappedArray, target: Path, dtype: str, at: int, added: int = 0) -> None:
    width = np.dtype(dtype).itemsize
    target.touch()
    with target.open("r+b") as file:
        # Under a lock, NFS writes only these bytes, and not its old copy of the rest of a page.
        fcntl.lockf(file, fcntl.LOCK_EX, max(source.count * width, 1), file.seek(at * width))
        for start in range(0, source.count, _COPIED_AT_ONCE):
            file.write((source.array[start : start + _COPIED_AT_ONCE].astype(dtype) + added).data)
            source.release()
        file.flush()
        os.fsync(file.fileno())
