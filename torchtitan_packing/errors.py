"""The one error that users get to see."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torchtitan_packing.quoting import shown


class UserError(ValueError):
    """A mistake in the config, the data or a checkpoint. Commands print it with no traceback."""

    def __init__(self, message: object) -> None:
        super().__init__(shown(str(message)))


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Reports a failed write with its path, which the system's error for a full disk leaves out."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {error.filename or path}: {error.strerror or error}. What is written so far is kept."
        ) from error
