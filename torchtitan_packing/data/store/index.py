"""The row index: which pieces lie in each row of a corpus. `docs/formats.md` describes its files."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import not_
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter

from torchtitan_packing.data.packing.layout import Bounds, Layout, Spans, kept_spans, without
from torchtitan_packing.data.packing.permutation import Permutation
from torchtitan_packing.data.packing.rows import Span
from torchtitan_packing.data.packing.sharing import lay_out_sharing
from torchtitan_packing.data.sources.files import local_file
from torchtitan_packing.data.sources.records import Counts, place
from torchtitan_packing.data.sources.source import Source, short_digest
from torchtitan_packing.data.store.corpus import Corpus, MappedArray
from torchtitan_packing.data.store.sharing import T, read_json, share_out, write_json, write_whole
from torchtitan_packing.data.store.store import CHECKED_ON_OPENING_BYTES
from torchtitan_packing.errors import UserError
from torchtitan_packing.progress import progress_bar

VERSION = 1
VERSION_WITH_SHARING = 2
SUMMARY = "index.json"


@dataclass(frozen=True)
class Consumed:
    """The rows of a block that one data stage trained on: its first `rows` in shuffled order, and `others`."""

    layout: Layout
    rows: int
    others: tuple[int, ...] = ()
    file_groups: int = 1
    """How many of the source's groups of files the block had in that stage."""


@dataclass(frozen=True)
class IndexPart:
    """Describes the array that indexes one run of records."""

    first_record: int
    records: int
    rows: int
    pieces: int
    cuts: int
    """The pieces that are not a whole record."""

    check: int
    counts: Counts
    shared: Annotated[int, Field(exclude_if=not_)] = 0
    """As many as `pieces` if some piece shares tokens, and otherwise 0."""

    @property
    def sections(self) -> list[int]:
        """Where the rows' first pieces, their costs, the pieces, the cuts and the shares begin, and the end."""
        return [0, *accumulate([self.rows + 1, self.rows, self.pieces, 3 * self.cuts, self.shared])]


@dataclass(frozen=True)
class _Summary:
    parts: list[IndexPart]
    version: int = VERSION


@dataclass(frozen=True)
class _InMemory:
    array: np.ndarray


_PART_JSON = TypeAdapter(IndexPart)
_SUMMARY_JSON = TypeAdapter(_Summary)


class RowIndex:
    """Gives any row of a corpus in constant time."""

    def __init__(
        self, corpus: Corpus, parts: list[IndexPart], arrays: Sequence[MappedArray | _InMemory]
    ) -> None:
        self.corpus = corpus
        self.parts = parts
        self.arrays = arrays
        self._firsts = [0, *accumulate(part.rows for part in parts)]
        self._sections = [part.sections for part in parts]
        self.rows = self._firsts[-1]
        self.counts = sum((part.counts for part in parts), Counts())
        self.check = zlib.crc32(repr([(part.check, part.counts.tokens) for part in parts]).encode())

    def spans(self, row: int) -> tuple[list[Span], list[int]]:
        """The row's pieces, and the tokens that each shares. The second list is empty if the part shares none."""
        number = bisect_right(self._firsts, row) - 1
        part = self.parts[number]
        words = self.arrays[number].array
        row = row - self._firsts[number]
        _, _, pieces, cuts, shared, _ = self._sections[number]
        first, end = words[row : row + 2].tolist()
        spans = []
        for record in words[pieces + first : pieces + end].tolist():
            start = length = 0
            if record >= part.records:
                at = cuts + 3 * (record - part.records)
                record, start, length = words[at : at + 3].tolist()
            spans.append(self.corpus.span(part.first_record + record, start, length))
        return spans, words[shared + first : shared + end].tolist() if part.shared else []

    def cost(self, row: int) -> int:
        """The row's attention cost over `seq_len`."""
        number = bisect_right(self._firsts, row) - 1
        return self.arrays[number].array.item(self._sections[number][1] + row - self._firsts[number])

    def consumed_spans(self, number: int, bounds: Bounds, key: str | None, consumed: Consumed) -> Spans:
        """The pieces of one part that lie in consumed rows."""
        places = Permutation(self.rows, key).places(np.arange(self._firsts[number], self._firsts[number + 1]))
        is_consumed = (places < consumed.rows) | np.isin(places, consumed.others)
        words = self.arrays[number].array.astype(np.int64)
        firsts, _, pieces, cuts, _ = np.split(words, self._sections[number][1:-1])
        record, start, length = cuts.reshape(-1, 3).T
        every = Spans(
            np.append(bounds.records[:-1], bounds.records[record] + start),
            np.append(np.diff(bounds.records) - 1, length),
        )
        return every.only(pieces[np.repeat(is_consumed, np.diff(firsts))])


class IndexedCorpus:
    """A corpus and its row indexes. These are kept in `folder`, or in memory if there is none.

    `groups` are the shards of each group of files. Groups are indexed apart, so a later one moves no row.
    """

    def __init__(
        self, source: Source, corpus: Corpus, groups: list[range], broken: int, folder: Path | None
    ) -> None:
        self.corpus = corpus
        self.folder = folder
        self._source = source
        self._broken = broken
        self._parts_of_group = [corpus.parts(group) for group in groups]
        self._indexes: dict[str, RowIndex] = {}

    def index(
        self,
        layout: Layout,
        key: str | None = None,
        earlier: tuple[Consumed, ...] = (),
        groups: int | None = None,
    ) -> RowIndex:
        """The rows of everything that `earlier` stages have not consumed. `key` is that of their shuffle."""
        layout = self.effective(layout)
        earlier = tuple(replace(old, layout=self.effective(old.layout)) for old in earlier)
        runs = [part for group in self._parts_of_group[:groups] for part in group]
        name = f"rows-{short_digest([VERSION, layout, earlier and key, earlier, runs])}"
        if name not in self._indexes:
            before = [
                self.index(old.layout, key, earlier[:n], old.file_groups) for n, old in enumerate(earlier)
            ]

            def build(number: int) -> tuple[IndexPart, np.ndarray]:
                bounds = self.corpus.bounds(runs[number])
                # These are the conversations that this stage, or an earlier one, may have cut.
                shortest_row = min(old.seq_len for old in (layout, *(old.layout for old in earlier)))
                long = self.corpus.conversations(runs[number], shortest_row)
                chats = [start for start, _ in long] if layout.overflow == "auto" else []
                held_out = self.corpus.held_out(runs[number], layout.held_out)
                spans, counts = kept_spans(bounds, layout, chats, held_out)
                if layout.overflow == "error" and counts.split:
                    too_long = spans.only(spans.lengths > layout.seq_len)
                    raise self._too_long(runs[number], bounds, too_long, layout)
                pairs = [(index, old) for index, old in zip(before, earlier) if number < len(index.parts)]
                if gone := [index.consumed_spans(number, bounds, key, old) for index, old in pairs]:
                    spans = without(spans, Spans(*map(np.concatenate, zip(*gone))))
                    # The rest of a conversation is not trained without its start.
                    starts = bounds.documents[bounds.documents.searchsorted(spans.starts, "right") - 1]
                    spans = spans.only((starts == spans.starts) | ~np.isin(starts, chats))
                laid_out = lay_out_sharing(
                    spans, layout, partial(self.corpus.beginnings, runs[number], bounds)
                )
                return _index_part(runs[number], bounds, *laid_out, layout.seq_len, counts)

            if self.folder:
                index = self._on_disk(self.folder / name, len(runs), build)
            else:
                built = list(map(build, range(len(runs))))
                arrays = [_InMemory(words) for _, words in built]
                index = RowIndex(self.corpus, [part for part, _ in built], arrays)
            # The offsets show both as records of no length.
            index.counts = replace(index.counts, empty=index.counts.empty - self._broken, broken=self._broken)
            self._indexes[name] = index
        return self._indexes[name]

    def effective(self, layout: Layout) -> Layout:
        """Plain text has the same index whatever `share_prefixes` is."""
        return layout if self.corpus.has_labels else replace(layout, share_prefixes="off")

    def _on_disk(
        self, folder: Path, count: int, build: Callable[[int], tuple[IndexPart, np.ndarray]]
    ) -> RowIndex:
        def is_done(number: int) -> bool:
            return all((folder / f"{number}{ending}").exists() for ending in (".bin", ".json"))

        def write(number: int) -> None:
            part, words = build(number)
            write_whole(folder / f"{number}.bin", words.data)
            write_json(folder / f"{number}.json", part, _PART_JSON)

        names = {SUMMARY, *(f"{number}.bin" for number in range(count))}
        if not names <= {file.name for file in folder.glob("*")}:
            folder.mkdir(parents=True, exist_ok=True)
            with progress_bar(f"Indexing {self._source.name}", count, "part") as bar:
                for _ in share_out(folder, count, is_done, write):
                    bar.update()
            parts = [_read(folder / f"{number}.json", _PART_JSON) for number in range(count)]
            version = VERSION_WITH_SHARING if any(part.shared for part in parts) else VERSION
            write_json(folder / SUMMARY, _Summary(parts, version), _SUMMARY_JSON)
        parts = _read(folder / SUMMARY, _SUMMARY_JSON).parts
        files = [local_file(str(folder / f"{number}.bin")) for number in range(count)]
        arrays = [MappedArray(file, "<u4", part.sections[-1]) for file, part in zip(files, parts)]
        if any(mapped.file.size != mapped.end for mapped in arrays):
            raise _damaged(folder)
        if sum(file.size for file in files) <= CHECKED_ON_OPENING_BYTES:
            check_index(folder)
        return RowIndex(self.corpus, parts, arrays)

    def _too_long(self, run: range, bounds: Bounds, long: Spans, layout: Layout) -> UserError:
        shard, record, _, _ = self.corpus.span(run[int(bounds.record_at(long.starts[:1])[0])])
        key = "data.overflow" if self._source.config.overflow else "packing.overflow"
        return UserError(
            f"{place(*shard.origin(record))}: the document has {long.lengths[0]} tokens, and seq_len is "
            f"{layout.seq_len}. Raise training.seq_len, or set {key} to split."
        )


def check_index(folder: Path) -> None:
    """Compares every part of a complete index with its checksum."""
    for number, part in enumerate(_read(folder / SUMMARY, _SUMMARY_JSON).parts):
        if zlib.crc32((folder / f"{number}.bin").read_bytes()) != part.check:
            raise _damaged(folder)


def _read(file: Path, kind: TypeAdapter[T]) -> T:
    try:
        return read_json(file.read_bytes(), kind)
    except ValueError as error:
        raise _damaged(file.parent) from error


def _damaged(folder: Path) -> UserError:
    return UserError(
        f"The row index {folder} is damaged. Delete that folder, and the next start builds it again."
    )


def _index_part(
    records: range,
    bounds: Bounds,
    pieces: Spans,
    firsts: np.ndarray,
    shared: np.ndarray,
    seq_len: int,
    counts: Counts,
) -> tuple[IndexPart, np.ndarray]:
    record = bounds.record_at(pieces.starts)
    is_cut = pieces.lengths != np.diff(bounds.records)[record] - 1
    cuts = np.stack(
        [record[is_cut], pieces.starts[is_cut] - bounds.records[record[is_cut]], pieces.lengths[is_cut]], 1
    )
    record[is_cut] = len(records) + np.arange(len(cuts))
    filled, squares = (
        np.add.reduceat(pieces.lengths**power - shared**power, firsts[:-1]) for power in (1, 2)
    )
    costs = (squares + (seq_len - filled) ** 2) // seq_len
    saved = int(shared.sum())
    counts = replace(counts, tokens=counts.tokens - saved, shared_tokens=saved)
    shared = shared if saved else shared[:0]
    words = np.concatenate([firsts, costs, record, cuts.ravel(), shared], dtype="<u4", casting="unsafe")
    part = IndexPart(
        records.start,
        len(records),
        len(costs),
        len(record),
        len(cuts),
        zlib.crc32(words.data),
        counts,
        len(shared),
    )
    return part, words
