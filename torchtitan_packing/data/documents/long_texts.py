"""Where a long text can be cut, so that its parts give the tokens of the whole."""

import re
from collections.abc import Iterator
from itertools import islice

from tokenizers import Tokenizer

# The library needs over 100 bytes a character, so a longer text is encoded in parts.
_PART_CHARS = 1 << 18
_CONTEXT_CHARS = 256
_WORD_EDGE = re.compile(r"(?<=\w)[\s,.;，。]")


def is_short(text: str) -> bool:
    return len(text) <= _PART_CHARS


def parts_of(tokenizer: Tokenizer, text: str) -> Iterator[tuple[int, int, int]]:
    """Each part's start and end. It begins with a little left context, whose tokens the third number counts."""
    start, context = 0, 0
    for near in range(_PART_CHARS, len(text), _PART_CHARS):
        edges = islice(_WORD_EDGE.finditer(text, near, near + _PART_CHARS // 2), 8)
        cuts = [(edge.start() - _CONTEXT_CHARS, edge.start()) for edge in edges]
        # A text with no words, such as DNA, is cut between any two tokens.
        cuts += [(near - _CONTEXT_CHARS, cut) for cut in range(near, min(near + _CONTEXT_CHARS, len(text)))]
        for left, cut in cuts:
            before, across = (
                tokenizer.encode(text[left:end], add_special_tokens=False).ids
                for end in (cut, cut + _CONTEXT_CHARS)
            )
            if across[: len(before)] == before:  # no token reaches over the cut
                yield start, cut, context
                start, context = left, len(before)
                break
    yield start, len(text), context
