"""The commands' output. Users' text is never read as markup or control codes."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchtitan_packing.quoting import printable


def console() -> Console:
    result = Console(markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = 1000  # so that redirected output is not wrapped
    return result


def text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]], numbers: bool = True) -> Table:
    result = Table(title=text(title, "bold"), title_justify="left", box=None, pad_edge=False)
    for i, name in enumerate(header):
        result.add_column(text(name), justify="right" if i and numbers else "left", overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return result
