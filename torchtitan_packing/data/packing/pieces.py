"""Pieces of documents, and the pointers that a state keeps in their place."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from torchtitan_packing.data.documents.encoder import Document, Encoder
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.sources.records import BrokenRecord, Mark, Part
from torchtitan_packing.errors import UserError


class Pointer(NamedTuple):
    """Where a piece's tokens can be read again."""

    source: int
    epoch: int
    file: int
    record: int
    offset: int
    line: int
    start: int
    length: int
    age: int


class Piece(NamedTuple):
    """`length` input tokens of a document from `start` on, which has been carried past `age` windows."""

    document: Document
    start: int
    length: int
    age: int = 0

    def pointer(self) -> Pointer:
        return Pointer(*self.document[2:], self.start, self.length, self.age)

    def cut(self, limit: int) -> tuple["Piece", "Piece | None"]:
        document, start, length, age = self
        if length <= limit:
            return self, None
        return Piece(document, start, limit, age), Piece(document, start + limit, length - limit, age)


Row = list[Piece]


def data_changed(name: str) -> UserError:
    return UserError(
        f"{name} no longer gives the documents that it gave when the loader state was saved: the data, or the "
        "code that reads it, has changed. Restore it, or keep the weights and start the data afresh with "
        "--checkpoint.exclude_from_loading dataloader."
    )


def fetch(pointers: Sequence[Pointer], recipe: Recipe) -> list[Piece]:
    """Reads the pieces again, in one pass over the stretch of each file that holds them."""
    tokens = {}
    marks = sorted({(p.source, p.file, Mark(p.record, p.offset, p.line)) for p in pointers})
    for (number, file), group in groupby(marks, key=lambda mark: mark[:2]):
        source, wanted = recipe.sources[number], {mark.record: mark for _, _, mark in group}
        batch = []
        for record in source.shards[file].records(min(wanted.values()), Part()):
            if wanted.pop(record[0], None):
                batch.append((file, record))
            if not wanted:
                break
        for (_, record), result in zip(
            batch, Encoder(source, recipe.tokenizer, recipe.vocab_size).encode(batch)
        ):
            if not isinstance(result, BrokenRecord):
                tokens[number, file, record[0]] = result
    pieces = []
    for p in pointers:
        found = tokens.get((p.source, p.file, p.record))
        if found is None or len(found[0]) <= p.start + p.length:
            raise data_changed(recipe.sources[p.source].shards[p.file].name)
        document = Document(*found, p.source, p.epoch, p.file, p.record, p.offset, p.line)
        pieces.append(Piece(document, p.start, p.length, p.age))
    return pieces
