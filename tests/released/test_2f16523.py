"""What commit 2f16523 stored goes on as that release itself went on. `record.py` made the files."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import record
from tests.training.launch import metrics
from torchtitan_packing.cli.main import main as command
from torchtitan_packing.config import parse_config
from torchtitan_packing.train import main as train
from torchtitan_packing.training.plan import plan_preview

RELEASE = Path(__file__).parent / "2f16523"

# The derived values that differ from the release's on purpose. CHANGELOG.md has the upgrade steps.
CHANGED = {}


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
    flags, ranks = record.CONFIGS[name]
    plan = plan_preview(parse_config(flags.split()), ranks)
    settings = plan.as_dict()
    now = {key: settings[key.split(".")[0]][key.split(".")[1]] for key in record.KEYS}
    now |= {"rows": plan.batch.global_rows, "rows of a pass": plan.batch.rows}
    differing = {key: now[key] for key, value in recorded("derived")[name].items() if now[key] != value}
    assert differing == CHANGED.get(name, {})
