"""The names, arguments, keys and commands in a release's user docs keep working.

The pinned files never change. A deliberate break passes only if `ACCEPTED` lists it.
"""

import json
from pathlib import Path

import pytest

from tests.released import interface

HERE = Path(__file__).parent
# For each release, the breaks since then. Each comes with the words by which CHANGELOG.md gives its upgrade step.
ACCEPTED = {
    "3e1c648": {
        "packing.lanes": "An unset `packing.lanes`",
        "torchtitan_packing.PackingConfig(lanes)": "An unset `packing.lanes`",
        "packing.version": "`packing.version` is gone",
        "torchtitan_packing.PackingConfig(version)": "`packing.version` is gone",
        "packing.order": "`packing.order` is now",
        "torchtitan_packing.PackingConfig(order)": "`packing.order` is now",
        "packing.overflow": "`packing.overflow` is",
        "torchtitan_packing.PackingConfig(overflow)": "`packing.overflow` is",
        "data.special_tokens": "Set `data.special_tokens` to",
        "torchtitan_packing.SourceConfig(special_tokens)": "Set `data.special_tokens` to",
        "torchtitan_packing.hf.pack_dataset(overlap)": "Pass `overlap=False`",
        "checkpoint.last_save_in_hf": "`checkpoint.last_save_in_hf` is supported",
        "data.text_unit": "Set `data.text_unit` to",
        "torchtitan_packing.SourceConfig(text_unit)": "Set `data.text_unit` to",
    },
    "2f16523": {
        "packing.lanes": "An unset `packing.lanes`",
        "torchtitan_packing.PackingConfig(lanes)": "An unset `packing.lanes`",
        "data.text_unit": "Set `data.text_unit` to",
        "torchtitan_packing.SourceConfig(text_unit)": "Set `data.text_unit` to",
    },
}


def broken_parameters(now, released):
    """New parameters must be optional, and must not move a positional one."""
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
    broken = []
    for place, (name, kind, default) in enumerate(released):
        if name not in by_name:
            broken.append(name)
            continue
        new_place, new_kind, new_default = by_name.pop(name)
        moved = kind.startswith("POSITIONAL") and (new_place, new_kind) != (place, kind)
        if moved or default not in (None, new_default):
            broken.append(name)
    return broken + [
        name for name, (_, kind, default) in by_name.items() if not default and "VAR" not in kind
    ]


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
    broken = broken_parameters(interface.parameters(now), interface.parameters(lambda a, b=1: 0))
    assert (not broken) == accepted


def broken_names(released, now):
    for name, parameters in released.items():
        if name not in now:
            yield name
        elif parameters is not None:
            yield from (f"{name}({parameter})" for parameter in broken_parameters(now[name], parameters))


def broken_keys(released, now):
    for key, then in released.items():
        if key not in now:
            yield key
            continue
        choices = now[key]["choices"]
        keeps_choices = choices is None or set(then["choices"]) <= set(choices)
        if not keeps_choices or now[key]["default"] != then["default"]:
            yield key


def breaks_since(released):
    found = set(broken_names(released["names"], interface.names()))
    found |= set(broken_keys(released["keys"], interface.keys()))
    for command, flags in released["commands"].items():
        found |= {f"{command} {flag}" for flag in set(flags) - set(interface.flags(command))}
    return found


@pytest.mark.parametrize("release", ACCEPTED)
def test_the_breaks_since_a_release_are_exactly_the_accepted_ones(release):
    released = json.loads((HERE / release / "interface.json").read_text())
    assert breaks_since(released) == ACCEPTED[release].keys()
    changelog = (HERE.parents[1] / "CHANGELOG.md").read_text()
    assert [words for words in ACCEPTED[release].values() if words not in changelog] == []


def test_a_name_that_the_changelog_merely_mentions_is_not_excused():
    released = {
        "names": {"torchtitan_packing.hf.gone": None, "torchtitan_packing.hf.isolate": []},
        "keys": {"training.steps": {"default": "5", "choices": None}},
        "commands": {"export": ["--output", "--packing"]},
    }
    assert breaks_since(released) == {
        "torchtitan_packing.hf.gone",
        "torchtitan_packing.hf.isolate(model)",
        "training.steps",
        "export --packing",
    }
