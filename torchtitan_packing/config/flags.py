"""Flags in torchtitan's spelling: `--section.key value`, `--section.key` and `--section.no_key`."""

import argparse
from dataclasses import MISSING
from itertools import groupby
from typing import Any, get_origin

from torchtitan_packing.config.schema import alternatives, settings
from torchtitan_packing.config.values import from_words, unknown_key
from torchtitan_packing.errors import UserError


def read_flags(argv: list[str], kinds: dict[str, Any]) -> dict[str, Any]:
    """The values that `argv` sets, by key. The last use of a flag wins."""
    if "--help" in argv or "-h" in argv:
        _help().parse_args(["--help"])
    flags: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags.append((name.replace("-", "_"), [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            raise UserError(f"{word!r} follows no flag. A config file is given as --job.config_file FILE.")
    return dict(_read_flag(key, words, kinds) for key, words in flags)


def _read_flag(key: str, words: list[str], kinds: dict[str, Any]) -> tuple[str, Any]:
    negated = key.replace(".no_", ".")
    if key not in kinds and negated in kinds and bool in alternatives(kinds[negated]):
        if words:
            raise UserError(f"--{key} takes no value, but is followed by {words[0]!r}.")
        return negated, False
    if key not in kinds:
        raise unknown_key(key, "on the command line", kinds)
    kind = alternatives(kinds[key])[0]
    if kind is bool and not words:
        return key, True
    if not words or len(words) > 1 and get_origin(kind) not in (tuple, list):
        raise UserError(f"--{key} takes one value, but is followed by {' '.join(words) or 'none'}.")
    return key, from_words(kinds[key], words)


def _help() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="python -m torchtitan_packing.train [--job.config_file FILE] [--SECTION.KEY VALUE ...]",
        description="Flags override the TOML file. --SECTION.no_KEY turns a switch off; lists take commas.",
    )
    for section, members in groupby(settings().values(), lambda setting: setting.key.partition(".")[0]):
        group = parser.add_argument_group(section)
        for setting in members:
            default = "" if setting.default is MISSING else f" (default: {setting.default})"
            shape: Any = {"action": "store_true"} if setting.kind is bool else {"metavar": "VALUE"}
            group.add_argument(f"--{setting.key}", help=(setting.doc + default).replace("%", "%%"), **shape)
    return parser
