"""Tokenizes a source for the global order: in memory if it is small, and otherwise into the cache.

An entry of the cache is named by the source's location and its identity, so a stale one is never opened. Every
process that needs an entry helps to build it.
"""

import fcntl
import logging
import os
import shutil
import socket
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from pydantic import TypeAdapter

from torchtitan_packing.data.documents.blocks import BATCHES_AHEAD, Block, BlockReader
from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.documents.transforms import begins_with_weights, code_of, identify
from torchtitan_packing.data.packing.rows import TokenShard
from torchtitan_packing.data.sources.columns import has_weight_column
from torchtitan_packing.data.sources.files import MANIFEST
from torchtitan_packing.data.sources.reading import Cursor, FileCursor
from torchtitan_packing.data.sources.records import SourceWarnings
from torchtitan_packing.data.sources.source import FileShard, Source, short_digest
from torchtitan_packing.data.store.corpus import Corpus, MappedShard
from torchtitan_packing.data.store.index import SUMMARY, IndexedCorpus, check_index
from torchtitan_packing.data.store.sharing import read_json, write_json
from torchtitan_packing.data.store.store import (
    VERSION,
    check_store,
    open_store,
    read_manifest,
    token_dtype,
    write_store,
)
from torchtitan_packing.errors import UserError, writing
from torchtitan_packing.storage import default_cache, is_url

logger = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4
_COMPRESSION_RATIO = 3
_USERS = ".users"
_WITHOUT_WEIGHTS = "without-weights"
_NOTES_JSON = TypeAdapter(SourceWarnings)


def whole_corpus(
    source: Source, tokenizer: HuggingFaceTokenizer, vocab_size: int | None, seed: int, block_tokens: int
) -> IndexedCorpus:
    """All of a source's tokens. A source of about `block_tokens` or fewer needs no cache."""
    key = _memo_key(source, tokenizer, vocab_size, seed)
    if key not in source.memo:
        size = source.size
        if size is None or size > block_tokens * (1 if source.stored else _BYTES_PER_TOKEN):
            source.memo[key] = _cached(source, tokenizer, vocab_size, seed)
        elif source.stored:
            corpus = Corpus(cast(list[TokenShard], source.shards))
            source.memo[key] = IndexedCorpus(source, corpus, source.file_groups, 0, None)
        else:
            source.memo[key] = _in_memory(source, Encoder(source, tokenizer, vocab_size, seed))
    return source.memo[key]


def as_tokenized(
    source: Source, tokenizer: HuggingFaceTokenizer, vocab_size: int | None, seed: int
) -> Source:
    """The source with its files' tokens from the cache, if `whole_corpus` has put them there."""
    whole = source.memo.get(_memo_key(source, tokenizer, vocab_size, seed))
    if whole and isinstance(whole.corpus.shards[0], MappedShard):
        return replace(source, shards=whole.corpus.shards, stored=True)
    return source


def _memo_key(source: Source, tokenizer: HuggingFaceTokenizer, vocab_size: int | None, seed: int) -> Hashable:
    return "corpus", tokenizer.identity, vocab_size, seed if source.transform else None


def check_checksums(
    source: Source, tokenizer: HuggingFaceTokenizer, vocab_size: int | None, seed: int
) -> int:
    """Reads all of a source's token stores and its entry in the cache. Returns the tokens checked."""
    entry = _entry(source, tokenizer, vocab_size, seed)
    for summary in entry.glob(f"rows-*/{SUMMARY}"):
        check_index(summary.parent)
    folders = {
        Path(shard.tokens.file.url).parent for shard in source.shards if isinstance(shard, MappedShard)
    }
    return sum(check_store(folder) for folder in {*folders, entry / "store"} if (folder / MANIFEST).exists())


def _in_memory(source: Source, encoder: Encoder) -> IndexedCorpus:
    blocks = []
    with ThreadPoolExecutor(BATCHES_AHEAD) as pool:
        for group in source.file_groups:
            reader = BlockReader(source, encoder.block, Cursor(files=tuple(map(FileCursor, group))), pool)
            blocks.append(reader.take(records=float("inf")) or Block.of(source, [], []))
    groups = [range(number, number + 1) for number in range(len(blocks))]
    return IndexedCorpus(source, Corpus(blocks), groups, sum(block.broken for block in blocks), None)


def _cached(
    source: Source, tokenizer: HuggingFaceTokenizer, vocab_size: int | None, seed: int
) -> IndexedCorpus:
    entry = _entry(source, tokenizer, vocab_size, seed)
    is_new = not entry.exists()
    with writing(entry):
        release = _hold(entry)
    try:
        shards = cast(list[TokenShard], source.shards)
        broken = 0
        if not source.stored:
            shards, broken = _tokenized(source, tokenizer, entry, _id_limit(tokenizer, vocab_size), seed)
        corpus = IndexedCorpus(source, Corpus(shards), source.file_groups, broken, entry)
    except BaseException:
        release()
        raise
    weakref.finalize(corpus.corpus, release)
    if is_new:
        _delete_replaced(entry)
    return corpus


def _entry(source: Source, tokenizer: HuggingFaceTokenizer, vocab_size: int | None, seed: int) -> Path:
    if is_url(root := source.config.cache_dir or default_cache()):
        raise UserError(
            f"data.cache_dir is {root}. Tokens are mapped into memory: give a local or mounted folder."
        )
    content = [VERSION, identify(source, tokenizer, seed).digest()]
    if not source.stored:
        dtype = token_dtype(_id_limit(tokenizer, vocab_size))
        used_seed = seed if source.transform else None
        content += [dtype, source.config.on_broken_record, code_of(source, tokenizer), used_seed]
    where = os.path.abspath(source.name) if not is_url(source.name) else source.name
    location = short_digest([where, source.config.config, source.config.split])[:12]
    earlier, own = (
        Path(root).expanduser() / f"{location}-{short_digest(key)}"
        for key in (content, [*content, "weights"])
    )
    # Earlier releases read no weights. Their entry serves the runs that they began, and data that has none.
    if source.stored or not source.reads_weights or (not own.exists() and _serves_new_runs(earlier, source)):
        return earlier
    return own


def _serves_new_runs(entry: Path, source: Source) -> bool:
    """Whether an entry that was made without reading weights is complete, and would be the same with them."""
    if (entry / _WITHOUT_WEIGHTS).exists():
        return True
    try:
        broken = read_manifest(entry / "store").counts.broken  # A weight may have been the reason.
        unused = [column for notes in _notes(entry) for column in notes.unused]
    except (UserError, ValueError, FileNotFoundError):
        return False
    # A table's other columns were never read, so the notes do not list them.
    has_tables = any(getattr(shard, "format", None) in ("parquet", "arrow") for shard in source.shards)
    if (
        broken
        or has_weight_column(unused)
        or (has_tables and begins_with_weights(source, len(source.shards) + 1))
    ):
        return False
    with suppress(OSError):  # A complete cache may be read-only.
        (entry / _WITHOUT_WEIGHTS).touch()
    return True


def _notes(entry: Path) -> list[SourceWarnings]:
    return [read_json(file.read_bytes(), _NOTES_JSON) for file in sorted(entry.glob("notes-*.json"))]


def _id_limit(tokenizer: HuggingFaceTokenizer, vocab_size: int | None) -> int:
    """Where the model's vocabulary is not known, a record may give any ids."""
    return max(vocab_size or 2**31, tokenizer.vocab_size)


def _tokenized(
    source: Source, tokenizer: HuggingFaceTokenizer, entry: Path, id_limit: int, seed: int
) -> tuple[list[TokenShard], int]:
    """The entry's shards and its number of broken records. Later runs repeat the warnings of tokenizing."""
    store = entry / "store"

    def keep_notes(part: int) -> None:
        notes = SourceWarnings(source.notes.warnings.copy(), source.notes.unused.copy())
        if notes != SourceWarnings():
            write_json(entry / f"notes-{part}.json", notes, _NOTES_JSON)

    if not (store / MANIFEST).exists():
        _check_room(source, store, id_limit)
        write_store(source, tokenizer, store, id_limit, keep_notes, seed)
    try:
        for notes in _notes(entry):
            source.notes.unused |= notes.unused
            for topic, message in notes.warnings.items():
                source.notes.warn(topic, message)
        manifest, shards = open_store(store)
    except (ValueError, FileNotFoundError) as error:
        raise UserError(f"The cache of {source.name} is damaged. Delete {entry}.") from error
    named: list[TokenShard] = [replace(stored, name=text.name) for stored, text in zip(shards, source.shards)]
    return named, manifest.counts.broken


def _check_room(source: Source, store: Path, id_limit: int) -> None:
    def unpacked(shard: object) -> int:
        is_packed = isinstance(shard, FileShard) and (shard.file.compression or shard.format == "parquet")
        return max(getattr(shard, "size", 0), 0) * (_COMPRESSION_RATIO if is_packed else 1)

    needed = sum(map(unpacked, source.shards)) // _BYTES_PER_TOKEN * int(token_dtype(id_limit)[-1])
    written = sum(file.stat().st_size for file in store.glob("*.bin"))
    free = shutil.disk_usage(store.parent.parent).free
    if needed - written > free:
        raise UserError(
            f"To shuffle all of {source.name}, its tokens need about {needed / 1e9:,.1f} GB in "
            f"{store.parent.parent}, which has {free / 1e9:,.1f} GB free. Set data.cache_dir to a larger disk, "
            'or packing.order to "stream".'
        )
    logger.info(
        "Tokenizing %s into %s, which takes about %s MB.", source.name, store.parent, f"{needed / 1e6:,.0f}"
    )


# A job holds a shared lock on each entry that it uses. The lock lies beside the entry, so it outlives a deletion.
# As that lock may hold only within a machine, the job also keeps a file with its machine's name in `_USERS`.


def _hold(entry: Path) -> Callable[[], None]:
    """Returns the function that ends the hold."""
    lock = entry.with_suffix(".lock")
    if not lock.exists():  # A complete cache may be read-only.
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock.touch()
    descriptor = os.open(lock, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    user = entry.parent / _USERS / f"{entry.name}@{socket.gethostname()}@{os.urandom(4).hex()}"
    process = os.getpid()
    with suppress(OSError):
        user.parent.mkdir(exist_ok=True)
        user.touch()

    def release() -> None:
        os.close(descriptor)
        if os.getpid() == process:  # A forked worker does not end its parent's hold.
            with suppress(OSError):
                user.unlink()

    return release


def _delete_replaced(entry: Path) -> None:
    """Deletes the other entries of the same location, unless a job holds them."""
    for other in entry.parent.glob(f"{entry.name.partition('-')[0]}-*/"):
        if other != entry and other.is_dir():
            with suppress(OSError), other.with_suffix(".lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                users = list((entry.parent / _USERS).glob(f"{other.name}@*"))
                if any(user.name.split("@")[1] != socket.gethostname() for user in users):
                    continue
                for user in users:  # The lock shows that these were killed.
                    user.unlink()
                # Renaming first means that a kill leaves no half of an entry under its name.
                shutil.rmtree(other.rename(other.with_name(f"{other.stem}.deleted")))
