"""A program or config written against a release keeps working. The pinned files never change."""

import json
from pathlib import Path

import pytest

from tests.released import interface

RELEASES = [json.loads(file.read_text()) for file in Path(__file__).parent.glob("*/interface.json")]


def accepts_every_call(now, released):
    """New parameters must be optional, and must not move a positional one."""
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
    for place, (name, kind, default) in enumerate(released):
        if name not in by_name:
            return False
        new_place, new_kind, new_default = by_name.pop(name)
        moved = kind.startswith("POSITIONAL") and (new_place, new_kind) != (place, kind)
        if moved or default not in (None, new_default):
            return False
    return all(default is not None or kind.startswith("VAR") for _, kind, default in by_name.values())


@pytest.mark.parametrize(
    "now, accepted",
    [
        (lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a, b=2: 0, False),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda a: 0, False),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(now, accepted):
    assert accepts_every_call(interface.parameters(now), interface.parameters(lambda a, b=1: 0)) == accepted


@pytest.mark.parametrize("release", RELEASES)
def test_released_names_take_the_same_calls(release):
    now = interface.names()
    assert release["names"].keys() - now.keys() == set()
    calls = {name: parameters for name, parameters in release["names"].items() if parameters is not None}
    assert [name for name in calls if not accepts_every_call(now[name], calls[name])] == []


@pytest.mark.parametrize("release", RELEASES)
def test_released_keys_keep_their_defaults_and_choices(release):
    now = interface.keys()
    for key, released in release["keys"].items():
        assert now[key]["default"] == released["default"], key
        assert now[key]["choices"] is None or set(released["choices"]) <= set(now[key]["choices"]), key


@pytest.mark.parametrize("release", RELEASES)
def test_released_commands_keep_their_flags(release):
    for command, flags in release["commands"].items():
        assert set(flags) <= set(interface.flags(command)), command
