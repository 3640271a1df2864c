"""Recognizes plain text whose lines are wrapped, so that a line is no document."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from torchtitan_packing.data.sources.files import UNPACKING_ERRORS, DataFile
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import StorageError

_SAMPLED_FILES = 16
_SAMPLED_BYTES = 1 << 15
_WIDTHS = range(36, 161)
_FULL_LINE = 0.75  # of the width
_WRAPPED_SHARE = 0.15  # of the lines, many of which are headings, lists, code or the ends of paragraphs
_FEWEST_WRAPPED = 8
_SENTENCE_END = re.compile(r"[.!?:;。！？…][\"'”’»)\]」]*$")
_INNER_SENTENCE_END = re.compile(r"[^\W\d]{2}[.!?][\"'”’»)]* +[^\W\d]|[。！？].")


def refuse_wrapped_text(files: Sequence[DataFile]) -> None:
    """Looks at the start of a few files from all over the source."""
    sampled = files[:: len(files) // _SAMPLED_FILES + 1]
    samples = [(file, _first_lines(file)) for file in sampled]
    wrapped = [(file, line) for file, lines in samples for line in _wrapped_lines(lines)]
    count = sum(bool(line) for _, lines in samples for line in lines)
    if len(wrapped) >= max(_FEWEST_WRAPPED, _WRAPPED_SHARE * count):
        file, line = wrapped[0]
        raise UserError(
            f"The lines of {file.name} are wrapped, as {line!r} is, so a line is not a whole document. Set "
            'data.text_unit to "file", to "paragraph" for the text between empty lines, or to "line".'
        )


def _first_lines(file: DataFile) -> list[str]:
    try:
        with file.open() as stream:
            head = stream.read(_SAMPLED_BYTES)
    except StorageError:
        raise
    except (OSError, EOFError, *UNPACKING_ERRORS):  # The reader reports damage.
        return []
    return [line.decode(errors="replace").rstrip() for line in head.splitlines()]


def _width(line: str) -> int:
    """In columns, of which a Chinese or Japanese character takes two."""
    if line.isascii():
        return len(line)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in line)


def _wrapped_lines(lines: list[str]) -> list[str]:
    """The lines that reach the file's right margin in the middle of a sentence."""
    widths = sorted(_width(line) for line in lines if line)
    margin = widths[len(widths) * 19 // 20] if widths else 0
    text = "\n".join(lines).strip()
    has_capitals = text != text.lower()
    has_sentences = sum(bool(_INNER_SENTENCE_END.search(line)) for line in lines) > len(widths) / 10
    # Records of one length also reach a margin, but they have neither paragraphs nor several sentences.
    is_prose = "\n\n" in text or (has_capitals and has_sentences)
    if margin not in _WIDTHS or not is_prose:
        return []

    def goes_on(line: str, following: str) -> bool:
        first = following.lstrip()[:1]
        is_full = _width(line) >= _FULL_LINE * margin
        return is_full and not _SENTENCE_END.search(line) and first.isalpha() and not first.isupper()

    wrapped = [line for line, following in pairwise(lines) if goes_on(line, following)]
    # Without capitals, a new sentence looks like the rest of one, so only the margin tells.
    return wrapped if has_capitals or len(wrapped) > len(widths) / 2 else []
