"""The error for a user's mistake, and how users' text is quoted in messages."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A mistake in the config, the data or a checkpoint. Commands print it with no traceback."""


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {error.filename or path}: {error.strerror or error}. What is written so far is kept."
        ) from error


def printable(text: str) -> str:
    """`text` with control characters, bar line feeds, written as escapes: a terminal only shows them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
