"""The error for a user's mistake, and how users' text is quoted in messages."""


class UserError(ValueError):
    """A mistake in the config, the data or a checkpoint. Commands print it with no traceback."""


def printable(text: str) -> str:
    """`text` with control characters, bar line feeds, written as escapes: a terminal only shows them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
