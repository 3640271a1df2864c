"""What earlier releases stored. These files and digests never change: a new format gets new ones beside them."""

import hashlib
import json
from pathlib import Path

import pytest

from tests.data.streams import dataset, rows
from torchtitan_packing import SourceConfig

FOLDER = Path(__file__).parent / "released" / "v1"
MIX = [SourceConfig(dataset="text", weight=2), SourceConfig(dataset="store")]
RUNS = {
    "bfd": {"path": "text"},
    "wrapped": {"path": "text", "strategy": "wrapped", "lanes": 3},
    "grouped": {"path": "store", "group_rows": 2, "seed": 5},
    "mix": {"path": "", "mix": MIX, "shuffle_files": 2},
}


def open_run(name):
    return dataset(seq_len=24, infinite=True, window_rows=8, **RUNS[name])


def digest(data):
    return hashlib.sha256(json.dumps(rows(data, 150)).encode()).hexdigest()


@pytest.mark.parametrize("name", RUNS)
def test_a_version_1_state_goes_on_with_the_same_rows(monkeypatch, name):
    monkeypatch.chdir(FOLDER)
    saved, data = json.loads(Path("states.json").read_text())[name], open_run(name)
    assert digest(open_run(name)) != saved["next_rows"]
    data.load_state_dict(saved["state"])
    assert digest(data) == saved["next_rows"]


def test_a_version_1_store_gives_the_rows_of_its_text():
    assert rows(dataset(FOLDER / "store", 24)) == rows(dataset(FOLDER / "text", 24)) != []
