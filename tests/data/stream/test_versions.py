"""Older states under newer keys and rules."""

import json
import shutil
from pathlib import Path

import pytest

from tests.data.stream import golden
from tests.data.streams import dataset, rows, tokenizer
from tests.data.test_released_formats import digest
from torchtitan_packing import PackingConfig, UserError
from torchtitan_packing.data.indexed.store_writer import write_store
from torchtitan_packing.data.stream import fingerprint

FOLDER = Path(__file__).parents[1] / "released" / "v1"
SECOND = FOLDER.with_name("v2")


def version_of(data):
    return json.loads(data.state_dict()["fingerprint"])["packing"]["version"]


def resumed_from_the_release(seq_len=24, **settings):
    data = dataset(FOLDER / "text", seq_len, infinite=True, window_rows=8, **settings)
    data.load_state_dict(json.loads((FOLDER / "states.json").read_text())["bfd"]["state"])
    return data


def test_an_old_fingerprint_takes_the_defaults_of_newer_keys(monkeypatch, tmp_path):
    expected = rows(resumed_from_the_release(32, stage=2), 20)
    monkeypatch.setattr(fingerprint, "_READING", (*fingerprint._READING, "max_record_mb"))
    monkeypatch.setattr(fingerprint, "_PACKING", (*fingerprint._PACKING, "balance"))
    assert rows(resumed_from_the_release(32, stage=2), 20) == expected
    with pytest.raises(UserError, match="packing.balance was True.*data.max_record_mb was 64 and is 9"):
        resumed_from_the_release(balance=False, max_record_mb=9)

    store = shutil.copytree(FOLDER / "store", tmp_path / "store")
    write_store(dataset(FOLDER / "text").recipe.sources[0], tokenizer(), store, 2048)
    with pytest.raises(UserError, match="of other data"):
        write_store(dataset(FOLDER / "text", max_record_mb=9).recipe.sources[0], tokenizer(), store, 2048)


def test_a_new_run_takes_the_newest_version_and_a_resumed_run_its_own():
    new = dataset(FOLDER / "text", 24, infinite=True, window_rows=8)
    old = resumed_from_the_release()
    assert (version_of(new), version_of(old), version_of(resumed_from_the_release(32, stage=2))) == (2, 1, 1)
    old.load_state_dict(new.state_dict())
    assert version_of(old) == 2
    with pytest.raises(UserError, match="packing.version was 1 and is 2"):
        resumed_from_the_release(version=2)
    with pytest.raises(UserError, match="packing.version is 3; this release has 1 to 2"):
        PackingConfig(version=3)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    golden.write_sources(folder := tmp_path_factory.mktemp("golden"))
    return folder


@pytest.mark.parametrize("run", golden.RUNS)
def test_version_1_gives_the_rows_of_its_release(sources, run):
    released = json.loads((FOLDER / "golden.json").read_text())
    assert golden.digest(sources, golden.RUNS[run], version=1) == released[run]


@pytest.mark.parametrize(("run", "pinned"), json.loads((SECOND / "golden.json").read_text()).items())
def test_version_2_keeps_its_rows(sources, run, pinned):
    assert golden.digest(sources, golden.RUNS[run], version=2) == pinned


def test_a_state_of_format_2_goes_on_with_the_same_rows(monkeypatch):
    """It is of a second stage that gained a file, lost a source, and has documents waiting."""
    monkeypatch.chdir(FOLDER)
    saved = json.loads((SECOND / "state.json").read_text())
    data = dataset("text", 16, infinite=True, window_rows=4, lanes=2, stage=2)
    data.load_state_dict(saved["state"])
    assert digest(data) == saved["next_rows"]
