"""Makes a user's text safe to quote in a message, a log or a record."""

import re

_USER = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@", re.IGNORECASE)
_QUERY = re.compile(r"(https?://[^?\n]*)\?\S*?(?=:?\s|$)", re.IGNORECASE)


def shown(text: str) -> str:
    """`text` without the `user:password@` and the HTTP query of any URL in it, as both can hold a credential."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def printable(text: str) -> str:
    """Escapes all control characters except line feeds, so that a terminal does not act on them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
