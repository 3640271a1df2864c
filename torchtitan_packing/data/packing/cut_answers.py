"""Answers that are trained without the start of their conversation, because it lies in another row."""

from collections import Counter
from collections.abc import Iterable

from torchtitan_packing.data.packing.pieces import Piece, Row
from torchtitan_packing.data.packing.recipe import Recipe


def _is_cut(piece: Piece) -> bool:
    """Plain text has no question to lose, so only documents with labels of their own count."""
    return piece.start > 0 and piece.document.has_labels


def cut_targets(piece: Piece) -> int:
    return piece.targets if _is_cut(piece) else 0


def warn_of_cut_answers(rows: Iterable[Row], recipe: Recipe) -> None:
    """Once for each source, with its share in these rows. It reads no label where nothing is cut."""
    pieces = [piece for row in rows for piece in row]
    cut: Counter[int] = Counter()
    for piece in pieces:
        if _is_cut(piece) and "cut" not in recipe.sources[piece.document.source].notes.warnings:
            cut[piece.document.source] += piece.targets
    for number, count in (+cut).items():
        source = recipe.sources[number]
        share = count / sum(piece.targets for piece in pieces if piece.document.source == number)
        remedy = (
            "Set packing.strategy to bfd, which cuts only what is longer than a row"
            if recipe.packing.strategy == "wrapped"
            else "Raise training.seq_len, or set this source's overflow (data.overflow) to truncate or drop"
        )
        source.notes.warn(
            "cut",
            f"{source.name}: {share:.1%} of the targets in the rows at hand are trained without the start of "
            f"their conversation, which is cut at rows of {recipe.seq_len} tokens. {remedy}.",
        )
