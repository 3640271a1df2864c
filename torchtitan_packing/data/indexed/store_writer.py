"""Writes a source as a token store, and goes on where an earlier write was killed."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from torchtitan_packing.data.documents.encoder import Encoded, Encoder
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.prefetch import map_ahead
from torchtitan_packing.data.sources.records import Batch, BrokenRecord, Mark, Tokens, place
from torchtitan_packing.data.sources.source import Source, report_broken
from torchtitan_packing.data.sources.store import (
    MANIFEST,
    MANIFEST_JSON,
    VERSION,
    Manifest,
    byte_size,
    read_manifest,
)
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
    seed: int = 0,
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
        manifest = _begin(source, tokenizer, folder, vocab_size, seed)
        writer = _Writer(manifest, folder, stack)
        encoder = Encoder(source, tokenizer, min(vocab_size, np.iinfo(manifest.dtype).max + 1), seed)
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


def _begin(
    source: Source, tokenizer: HuggingFaceTokenizer, folder: Path, vocab_size: int, seed: int
) -> Manifest:
    digest = tokens_digest(describe_source(source, tokenizer, seed))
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


def _kept(source: Source, batch: Batch, results: list[Encoded], manifest: Manifest) -> list[Sequence[Tokens]]:
    """Each record's documents."""
    records, counts = [], manifest.counts
    for (file, (record, _, line, _)), result in zip(batch, results):
        if isinstance(result, BrokenRecord):
            report_broken(place(source.shards[file].name, record, line), result, source.config)
            counts.broken += 1
            result = ()
        else:
            counts.empty += not result
            counts.documents += len(result)
            counts.tokens += sum(len(document.ids) - 1 for document in result)
        records.append(result)
    return records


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

    def append(self, records: list[Sequence[Tokens]]) -> None:
        manifest, documents = self._manifest, [document for record in records for document in record]
        if not manifest.has_labels and any(document.has_labels for document in documents):
            self._begin_labels()
        bounds = np.cumsum([manifest.tokens, *(len(ids) for ids, _ in documents)], dtype="<i8")
        firsts = np.cumsum([0, *map(len, records)])  # each record's first document, and the end
        self._files["offsets"].write(bounds[firsts[1:]].data)
        if len(starts := np.delete(bounds, firsts)):
            if not manifest.starts:
                self._files["starts"] = self._stack.enter_context((self._folder / "starts.bin").open("wb"))
            self._files["starts"].write(starts.data)
            manifest.starts, manifest.version = manifest.starts + len(starts), VERSION
        if documents:
            ids, labels = zip(*documents)
            self._files["tokens"].write(np.concatenate(ids).astype(manifest.dtype).data)
            if manifest.has_labels:
                self._files["labels"].write(np.concatenate(labels).astype("<i4").data)
        manifest.tokens = int(bounds[-1])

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
