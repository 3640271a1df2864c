"""Writes a source as a token store, and goes on where an earlier write was killed."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from torchtitan_packing.data.documents.encoder import EMPTY, Encoder, Tokens
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.prefetch import map_ahead
from torchtitan_packing.data.sources.records import Batch, BrokenRecord, Mark, place
from torchtitan_packing.data.sources.source import Source, report_broken
from torchtitan_packing.data.sources.store import MANIFEST, MANIFEST_JSON, Manifest, byte_size, read_manifest
from torchtitan_packing.data.stream.fingerprint import describe_source, tokens_digest
from torchtitan_packing.data.stream.reading_order import Cursor, read_epoch
from torchtitan_packing.errors import UserError

COMMIT_SECONDS = 1.0


def write_store(
    source: Source,
    tokenizer: HuggingFaceTokenizer,
    folder: Path,
    vocab_size: int,
    progress: Callable[[Manifest], None] = lambda manifest: None,
) -> Manifest:
    """The manifest is replaced only once the bytes that it counts are on disk, and a restart cuts the rest."""
    if source.stored:
        raise UserError(f"{source.name} holds tokens already, and training reads it as it is.")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        lock = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another tokenize command is writing to {folder}.") from None
        manifest = _begin(source, tokenizer, folder, vocab_size)
        writer = _Writer(manifest, folder, stack)
        encoder = Encoder(source, tokenizer, min(vocab_size, np.iinfo(manifest.dtype).max + 1))
        threads = min(8, os.cpu_count() or 1) + 1  # each of them feeds the tokenizer's own pool of all cores
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        committed = time.monotonic()
        progress(manifest)
        for after, batch, results in map_ahead(
            lambda item: (*item, encoder.encode(item[1])), _batches(source, manifest), pool, threads
        ):
            writer.append(_kept(source, batch, results, manifest))
            _advance(manifest, batch, after)
            progress(manifest)
            if time.monotonic() - committed > COMMIT_SECONDS:
                writer.commit()
                committed = time.monotonic()
        _advance(manifest, [], (len(manifest.files), Mark()))
        writer.commit()
    return manifest


def _begin(source: Source, tokenizer: HuggingFaceTokenizer, folder: Path, vocab_size: int) -> Manifest:
    digest = tokens_digest(describe_source(source, tokenizer))
    if (folder / MANIFEST).exists():
        manifest = read_manifest(folder)
        for what, same in (
            ("tokenizer", manifest.tokenizer == tokenizer.fingerprint),
            ("data", manifest.source == digest),
        ):
            if not same:
                raise UserError(f"{folder} holds a token store of other {what}. Choose another --output.")
        return manifest
    if any(not file.name.startswith(MANIFEST) for file in folder.iterdir()):
        raise UserError(f"{folder} is not empty and is no token store. Choose another --output.")
    manifest = Manifest(
        tokenizer.fingerprint, digest, "<u2" if vocab_size <= 1 << 16 else "<i4", source.file_names
    )
    _replace_manifest(manifest, folder)
    return manifest


def _batches(source: Source, manifest: Manifest) -> Iterator[tuple[tuple[int, Mark], Batch]]:
    """Each batch with the file and mark that follow it."""
    file = len(manifest.records)
    if manifest.complete:
        return
    held = None
    cursor = Cursor(files_begun=file + 1, open_files=((file, manifest.next),))
    for start, batch in read_epoch(source.shards, PackingConfig(shuffle=False), 0, cursor):
        if held:
            yield start.open_files[0], held
        held = batch
    if held:
        yield (len(manifest.files), Mark()), held


def _advance(manifest: Manifest, batch: Batch, after: tuple[int, Mark]) -> None:
    counts = {len(manifest.records): manifest.next.record} | {file: record[0] + 1 for file, record in batch}
    manifest.records += [counts.get(file, 0) for file in range(len(manifest.records), after[0])]
    manifest.next = after[1]


def _kept(
    source: Source, batch: Batch, results: list[Tokens | BrokenRecord], manifest: Manifest
) -> list[Tokens]:
    documents, counts = [], manifest.counts
    for (file, record), result in zip(batch, results):
        if isinstance(result, BrokenRecord):
            report_broken(place(source.shards[file].name, record[0], record[2]), result, source.config)
            counts.broken += 1
            result = EMPTY
        elif result is EMPTY:
            counts.empty += 1
        else:
            counts.documents += 1
            counts.tokens += len(result[0]) - 1
        documents.append(result)
    return documents


def _replace_manifest(manifest: Manifest, folder: Path) -> None:
    draft = folder / f"{MANIFEST}.partial"
    with draft.open("wb") as file:
        file.write(MANIFEST_JSON.dump_json(manifest, indent=1))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / MANIFEST)


class _Writer:
    def __init__(self, manifest: Manifest, folder: Path, stack: ExitStack) -> None:
        self._manifest, self._folder, self._stack = manifest, folder, stack
        self._files: dict[str, BinaryIO] = {}
        for name, array in manifest.arrays(folder).items():
            file = self._files[name] = stack.enter_context((folder / f"{name}.bin").open("ab"))
            if file.tell() < byte_size(array) and (manifest.records or manifest.next.record):
                raise UserError(f"{array.path} is cut short. Tokenize again into a new folder.")
            file.truncate(byte_size(array))  # in a new store, this writes the first offset, 0

    def append(self, documents: list[Tokens]) -> None:
        manifest = self._manifest
        if not manifest.has_labels and any(ids is not labels for ids, labels in documents):
            self._begin_labels()
        ends = manifest.tokens + np.cumsum([len(ids) for ids, _ in documents])
        self._files["tokens"].write(np.concatenate([ids for ids, _ in documents]).astype(manifest.dtype).data)
        self._files["offsets"].write(ends.astype("<i8").data)
        if manifest.has_labels:
            self._files["labels"].write(
                np.concatenate([labels for _, labels in documents]).astype("<i4").data
            )
        manifest.tokens = int(ends[-1])

    def commit(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        _replace_manifest(self._manifest, self._folder)

    def _begin_labels(self) -> None:
        """Plain text needs no labels. At the first document that does, the earlier ones get theirs."""
        self._files["tokens"].flush()
        file = self._files["labels"] = self._stack.enter_context((self._folder / "labels.bin").open("wb"))
        tokens = self._manifest.arrays(self._folder)["tokens"].array
        for at in range(0, len(tokens), 1 << 24):
            file.write(tokens[at : at + (1 << 24)].astype("<i4").data)
        self._manifest.has_labels = True
