"""What commit 2f16523 stored goes on as that release itself went on. `record.py` made the files."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import record
from tests.training.launch import metrics
from torchtitan_packing.cli.main import main as command
from torchtitan_packing.train import main as train

RELEASE = Path(__file__).parent / "2f16523"

# The derived values that differ from the release's on purpose. CHANGELOG.md has the upgrade steps.
NOT_THE_DEMO = {"activation_checkpoint.mode": "selective", "metrics.log_freq": 10}
ROWS_OF_2048 = {"training.seq_len": 2048, "validation.seq_len": 2048}
ONE_ROW = {"rows": 1, "rows of a pass": 1}  # The data has fewer than 200 rows.
SHARED_ROWS = NOT_THE_DEMO | ONE_ROW | {"training.steps": 9}
CHANGED = {
    "tiny for epochs or steps": {"training.steps": 7, "lr_scheduler.warmup_steps": 1},
    "named validation set": {"validation.enable": True},
    "1B without a file": {
        **NOT_THE_DEMO,
        **ROWS_OF_2048,
        "training.steps": 10000,
        "optimizer.lr": 8e-4,
        "lr_scheduler.warmup_steps": 200,
        "lr_scheduler.decay_ratio": None,
        "rows": 64,
        "rows of a pass": 8,
    },
    "file with a weighted mix": {"training.steps": 9, "lr_scheduler.warmup_steps": 1},
    "fine-tune on text": NOT_THE_DEMO | ROWS_OF_2048 | ONE_ROW | {"training.steps": 1},
    "fine-tune on chats": SHARED_ROWS,
    "fine-tune on 8 ranks": SHARED_ROWS,
    "fine-tune from a file": ONE_ROW,
    "fine-tune for steps": NOT_THE_DEMO | ROWS_OF_2048 | ONE_ROW | {"lr_scheduler.decay_ratio": None},
    "fine-tune with all set": {"training.steps": 13},  # Its tokenizer puts no BOS before a text.
    "LoRA": ONE_ROW | {"training.steps": 3},
}


@pytest.fixture(autouse=True)
def released_files(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


@pytest.mark.parametrize("name", record.RUNS)
def test_a_run_keeps_its_values_through_two_resumes(name):
    flags = [*record.RUNS[name].split(), "--job.dump_folder", f"runs/{name}"]
    expected = [pytest.approx(line, rel=1e-5) for line in recorded("later_steps")[name]]
    for more in [], ["--checkpoint.load_step", "6"]:  # The second starts from this release's checkpoint.
        assert train(flags + more) == 0
        lines = metrics(Path("runs", name))
        keys = "step", "loss", "lr", "targets", "val_loss", "val_targets"
        assert [{key: line[key] for key in keys if key in line} for line in lines] == expected


@pytest.mark.parametrize("name", ["lora", "stages"])
def test_a_checkpoint_exports(name):
    assert command(["export", "--job.dump_folder", f"runs/{name}", "--output", "hf"]) == 0
    assert json.loads(Path("hf/config.json").read_text())["hidden_size"] == 4


@pytest.mark.parametrize("name", record.STATES)
def test_a_loader_state_gives_the_same_rows_in_its_stage_and_in_the_next(name):
    stages, then = record.STATES[name], recorded("states")[name]
    same_stage = record.dataset(**stages[-1], stage=len(stages), state=then["state"])
    assert record.next_rows(same_stage) == then["rows"]
    next_stage = record.dataset(**stages[0], stage=len(stages) + 1, state=then["state"])
    assert record.next_rows(next_stage) == then["rows_of_next_stage"]


def test_the_store_gives_the_rows_of_its_text():
    assert record.next_rows(record.dataset({"store": 1})) == record.next_rows(record.dataset({"web": 1}))


@pytest.mark.parametrize("name", record.CONFIGS)
def test_unset_keys_change_only_on_purpose(name):
    now = record.derived_values(*record.CONFIGS[name])
    differing = {key: now[key] for key, value in recorded("derived")[name].items() if now[key] != value}
    assert differing == CHANGED.get(name, {})
