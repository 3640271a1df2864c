"""How much text a piece's targets stand for, so that losses compare across tokenizers."""

import numpy as np

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.packing.pieces import Piece
from torchtitan_packing.segments import IGNORE_INDEX

# A token decodes differently after others: it may end a character that they began, or gain a space.
_CONTEXT_TOKENS = 8


def target_bytes(piece: Piece, tokenizer: HuggingFaceTokenizer) -> int:
    """The UTF-8 bytes that the targets add to the document's text. Special tokens add none.

    The pieces of a document add up to the same, wherever it is cut. A tokenizer may lose some of a text, such
    as its spaces, so the last piece makes up the text's own size where that is known.
    """
    document, first = piece.document, piece.start + 1
    is_target = document.labels[first : first + piece.length] != IGNORE_INDEX
    runs = first + np.flatnonzero(np.diff(is_target, prepend=False, append=False)).reshape(-1, 2)

    def size(start: int, end: int) -> int:
        return len(tokenizer.decode(document.ids[max(start - _CONTEXT_TOKENS, 0) : end].tolist()).encode())

    if document.text_bytes and first + piece.length == len(document.ids):
        return document.text_bytes - (size(1, first) - size(1, 1))
    return sum(size(start, end) - size(start, start) for start, end in runs)
