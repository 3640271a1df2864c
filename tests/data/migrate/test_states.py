"""What earlier releases stored. These files never change: a new format gets new ones beside them.

`targets_left` is a digest of all the targets that the release itself still gave after a state.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from tests.data.streams import dataset, interleaved, rows, targets, through_json, tokenizer
from torchtitan_packing import HuggingFaceTokenizer, SourceConfig, UserError, merge_states
from torchtitan_packing.data.packing import layout
from torchtitan_packing.data.store.store import write_store

RELEASED = Path(__file__).parents[1] / "released"
STATES = json.loads((RELEASED / "3e1c648/states.json").read_text())
MIX = [SourceConfig(dataset="text", weight=2), SourceConfig(dataset="store")]


def digest(found):
    return hashlib.sha256(json.dumps(sorted(targets(found))).encode()).hexdigest()[:16]


def resumed(name, state=None, **changes):
    options = STATES[name]["settings"] | changes
    mix = [SourceConfig(dataset=path, weight=weight) for path, weight in options.pop("mix", {}).items()]
    return dataset(
        options.pop("path", ""), mix=mix, state=through_json(state or STATES[name]["state"]), **options
    )


@pytest.mark.parametrize("name", STATES)
def test_a_state_of_3e1c648_goes_on_with_no_target_lost_or_repeated(name, monkeypatch, caplog):
    monkeypatch.chdir(RELEASED / "3e1c648")
    data = resumed(name, order="auto", overflow=STATES[name]["settings"].get("overflow", "auto"))
    seen, state = rows(data, 2), data.state_dict()
    assert state["version"] == 4 and "other tokens" not in caplog.text
    seen += interleaved([rows(resumed(name, state, rank=rank, ranks=2)) for rank in range(2)])
    assert digest(seen) == STATES[name]["targets_left"]
    assert digest(rows(resumed(name, state))) != STATES[name]["targets_left"]
    if "overflow" not in STATES[name]["settings"]:
        assert digest(rows(resumed(name, seq_len=11, stage=3))) == STATES[name]["targets_left"]


def test_its_data_may_have_moved_but_not_changed(tmp_path):
    moved = shutil.copytree(RELEASED / "3e1c648/web", tmp_path / "elsewhere")
    assert digest(rows(resumed("files", path=moved))) == STATES["files"]["targets_left"]
    with pytest.raises(UserError, match="seq_len was 8 and is 9"):
        resumed("files", path=moved, seq_len=9)
    with pytest.raises(UserError, match="the tokenizer was"):
        resumed("files", path=moved, tok=HuggingFaceTokenizer("builtin", bos_token="a"))
    (moved / "part-1.jsonl").write_text('{"input_ids": [1, 2]}')
    with pytest.raises(UserError, match="converting it must read web as it was then"):
        resumed("files", path=moved)


def test_the_states_of_its_ranks_still_merge(monkeypatch):
    monkeypatch.chdir(RELEASED / "3e1c648")
    whole = STATES["lanes in two epochs"]
    parts = [
        whole["state"] | {"lanes": json.dumps(dict([lane]))}
        for lane in json.loads(whole["state"]["lanes"]).items()
    ]
    assert digest(rows(resumed("lanes in two epochs", merge_states(parts)))) == whole["targets_left"]
    with pytest.raises(UserError, match="lacks lane 1"):
        resumed("lanes in two epochs", parts[0])


ENDLESS = {
    "bfd": {"path": "text"},
    "wrapped": {"path": "text", "strategy": "wrapped", "lanes": 3},
    "grouped": {"path": "store", "group_rows": 2, "seed": 5},
    "mix": {"path": "", "mix": MIX, "shuffle_files": 2},
}


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_state_of_9dee1dd(monkeypatch, name):
    monkeypatch.chdir(RELEASED / "v1")
    state, options = (
        json.loads(Path("states.json").read_text())[name]["state"],
        ENDLESS[name] | {"window_rows": 8},
    )
    state = dataset(seq_len=24, infinite=True, state=state, **options).state_dict()
    rest = rows(dataset(seq_len=24, epochs=9, stage=2, state=state, **options))
    assert digest(rest) == json.loads(Path("targets_left.json").read_text())[name]


def test_a_second_stage_that_gained_a_file_and_has_documents_waiting(monkeypatch):
    monkeypatch.chdir(RELEASED / "v1")
    state = json.loads((RELEASED / "v2/state.json").read_text())["state"]
    rest = rows(dataset("text", 16, epochs=9, window_rows=4, lanes=2, stage=3, state=state))
    assert digest(rest) == json.loads(Path("targets_left.json").read_text())["format 2"]


GLOBAL = {
    "bfd": {"path": "store"},
    "wrapped": {"path": "store", "strategy": "wrapped", "seed": 5},
    "grouped": {"path": "store", "group_rows": 65},
    "mix": {"path": "", "mix": MIX, "group_rows": 2},
}


@pytest.mark.parametrize("name", GLOBAL)
def test_a_state_in_global_order_goes_on_with_the_very_same_rows(monkeypatch, name):
    monkeypatch.chdir(RELEASED / "v1")
    saved = json.loads((RELEASED / "index-v1/states.json").read_text())[name]
    data = dataset(seq_len=16, infinite=True, stage=2, state=saved["state"], **GLOBAL[name])
    assert hashlib.sha256(json.dumps(rows(data, 150)).encode()).hexdigest() == saved["next_rows"]


def test_an_index_has_the_same_content():
    dataset(RELEASED / "v1/store", 24, window_rows=1, cache_dir="cache").prepare()
    [built], pinned = Path("cache").glob("*/rows-*"), RELEASED / "index-v1"
    assert (built / "0.bin").read_bytes() == (pinned / "0.bin").read_bytes()
    assert (
        json.loads((built / "index.json").read_text()).items()
        > json.loads((pinned / "index.json").read_text()).items()
    )
    assert layout._BLOCK_PIECES == 1 << 16  # too large for a fixture to show


@pytest.mark.parametrize("order", ["stream", "global"])
@pytest.mark.parametrize("release", ["v1", "3e1c648"])
def test_an_older_store_gives_the_rows_of_its_text(release, order, tmp_path):
    store, text = (dataset(RELEASED / release / name, 24, order=order) for name in ("store", "text"))
    assert rows(store) == rows(text) != []
    with pytest.raises(UserError, match="a store whose source cannot be checked"):
        write_store(
            text.data.sources[0],
            tokenizer(),
            shutil.copytree(RELEASED / release / "store", tmp_path / "s"),
            2048,
        )


def test_an_older_state_of_a_text_goes_on_from_its_older_store(monkeypatch):
    monkeypatch.chdir(RELEASED / "v1")
    state = json.loads(Path("states.json").read_text())["bfd"]["state"]
    text, store = (dataset(path, 24, infinite=True, window_rows=8, state=state) for path in ("text", "store"))
    assert rows(text, 60) == rows(store, 60)


@pytest.mark.parametrize(("order", "split"), [("global", None), ("stream", None), ("stream", "all")])
def test_a_run_keeps_its_files_and_goes_on_with_corrected_records(order, split, monkeypatch, caplog):
    """3e1c648 trained on the folder's validation file and on rejected answers, and passed over `context`."""
    monkeypatch.chdir(RELEASED / "3e1c648")
    options = {
        "window_rows": 3,
        "strategy": "none",
        "epochs": 2,
        "ignore_columns": ["context"],
        "split": split,
    }
    data = dataset("rated", 48, state=json.loads(Path("rated_states.json").read_text())[order], **options)
    rows(data, 1)
    state, rest = through_json(data.state_dict()), rows(data)
    assert rows(dataset("rated", 48, state=state, **options)) == rest
    assert caplog.text.count("other tokens") == 1
    assert set(targets(rest)) == set(tokenizer().encode("Yes.", add_eos=True))
    assert sum("validation" in tokenizer().decode(inputs) for inputs, _, _ in rest) >= 4
