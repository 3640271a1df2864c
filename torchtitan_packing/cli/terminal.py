"""Argument parsing and output for the commands. Users' text is never read as markup or control codes."""

import argparse
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchtitan_packing.errors import printable


def command_parser(name: str, description: str) -> argparse.ArgumentParser:
    """Returns a parser for the command's own flags. `parse_known_args` leaves the rest for `parse_config`."""
    return argparse.ArgumentParser(
        prog=f"torchtitan-packing {name}",
        description=description,
        epilog="It also takes the trainer's --job.config_file and flags.",
        allow_abbrev=False,
    )


def spellings(flag: str) -> list[str]:
    """Returns the flag with hyphens and with underscores, as the trainer accepts both."""
    return sorted({flag, "--" + flag[2:].replace("-", "_")})


def positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)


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
