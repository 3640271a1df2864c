"""Imports go one way, between files and between folders, and private torch names stay in `compat.py`."""

import ast
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "torchtitan_packing"
FILES = [file for file in sorted(PACKAGE.rglob("*.py")) if file != PACKAGE / "__init__.py"]


def imported_files(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGE.name):
            module = ROOT.joinpath(*node.module.split("."))
            for name in node.names:
                places = [module / f"{name.name}.py", module / name.name / "__init__.py"]
                yield next(filter(Path.exists, [*places, module.with_suffix(".py"), module / "__init__.py"]))


def circle(place_of):
    graph = defaultdict(set)
    for file in FILES:
        graph[place_of(file)] |= {place_of(other) for other in imported_files(file)} - {place_of(file)}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return [str(place) for place in error.args[1]]
    return None


@pytest.mark.parametrize(
    "place_of",
    [
        lambda file: file,
        lambda file: file if file.parent == PACKAGE else file.parent,
        lambda file: file.relative_to(PACKAGE).parts[0],
    ],
    ids=["files", "folders", "top folders"],
)
def test_imports_make_no_circle(place_of):
    assert circle(place_of) is None


def test_a_circle_would_be_found():
    assert circle(lambda file: file.parent.name == "documents")


def test_data_and_models_do_not_know_each_other():
    for file in FILES:
        for other in imported_files(file):
            assert {f.relative_to(PACKAGE).parts[0] for f in (file, other)} != {"data", "model"}, file


def test_private_torch_names_stand_in_one_file():
    private = re.compile(r"\b(torch|aten)(\.\w+)*\._[a-z]|from torch[\w.]* import _")
    files = [f for f in FILES if private.search(f.read_text().replace("from torchtitan", ""))]
    assert files == [PACKAGE / "compat.py"]
