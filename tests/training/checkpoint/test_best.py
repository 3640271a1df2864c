"""`checkpoint.keep_best` and `--step best`."""

import json
import math
import os
from pathlib import Path

import pytest

from tests.training.launch import metrics
from tests.training.plan.jobs import SHORT_ROWS, refusal, report, train, write
from torchtitan_packing.cli.main import main
from torchtitan_packing.training.checkpoint.save import Saver
from torchtitan_packing.training.validation import Validator

DATA = f"{SHORT_ROWS} --training.dataset data.jsonl --training.global_batch_size 2 --training.steps 5"
JOB = f"{DATA} --validation.dataset held_out.jsonl --validation.freq 1 --checkpoint.keep_latest_k 1"
BEST = "--checkpoint.keep_best"
FOLDER = "--job.dump_folder outputs"


@pytest.fixture(autouse=True)
def losses(tmp_path, monkeypatch):
    """The losses that the next validations report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    write("data.jsonl", 30)
    write("held_out.jsonl", 3, first_id=500)
    waiting = []
    score = Validator.score

    def scripted(self, model, loss_of, stop):
        figures = score(self, model, loss_of, stop)
        if figures is None or not waiting:
            return figures
        loss = waiting.pop(0)
        return figures | {"val_loss": loss}

    monkeypatch.setattr(Validator, "score", scripted)
    return waiting


def saved():
    return sorted(int(name.removeprefix("step-")) for name in os.listdir("outputs/checkpoint"))


def best():
    return report("evaluate", f"{FOLDER} --step best")["step"]


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_the_best_step_outlives_later_saves_and_a_resume_without_the_key(losses, mode, monkeypatch):
    job = f"{JOB} --checkpoint.interval 4 --checkpoint.async_mode {mode}"
    losses += [math.nan, 2.0, 3.0, 2.0, 2.5]
    assert train(job, BEST, "--training.steps 3") == 0 and saved() == [2, 3]
    assert train(job) == 0 and saved() == [2, 5]
    assert best() == 2


def test_the_old_best_stays_until_the_new_one_is_complete(losses, monkeypatch):
    publish = Saver._publish

    def fail_at_step_3(self, files, frozen, state, previous):
        if state.step == 3:
            raise OSError("No space left on device")
        publish(self, files, frozen, state, previous)

    job = f"{JOB} {BEST} --checkpoint.interval 1 --checkpoint.async_mode async"
    losses += [2.0, 3.0, 1.0]
    with monkeypatch.context() as patch:
        patch.setattr(Saver, "_publish", fail_at_step_3)
        patch.setattr("torchtitan_packing.training.checkpoint.save._PAUSES", ())
        assert train(job, "--training.steps 3") == 1
    assert saved() == [1, 2] and best() == 1
    losses += [1.5, 4.0, 4.0]  # The loss of the step that was lost no longer counts.
    assert train(job) == 0 and saved() == [3, 5]


def test_a_step_that_is_validated_only_after_a_resume_can_be_the_best(losses):
    losses += [3.0, 9.0]
    assert train(JOB, BEST, "--training.steps 2") == 0
    *lines, _ = Path("outputs/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("outputs/metrics.jsonl").write_text("".join(lines))
    losses += [1.0, 2.0]
    assert train(JOB, BEST, "--training.steps 3") == 0 and saved() == [2, 3]


def test_a_last_step_with_only_weights_can_be_the_best(losses, capsys):
    losses += [3.0, 2.0, 1.0]
    assert train(JOB, BEST, "--training.steps 3 --checkpoint.last_save_model_only") == 0
    assert saved() == [2, 3]
    assert main(f"export {FOLDER} --step best --output hf".split()) == 0
    assert "step-3 to hf" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["--validation.dataset other.jsonl", "--validation.seq_len 8"])
def test_losses_of_another_validation_are_not_compared(losses, change):
    write("other.jsonl", 4, first_id=700)
    losses += [1.0, 2.0, 6.0, 5.0, 7.0]
    assert train(JOB, BEST, "--training.steps 2") == 0 and train(JOB, BEST, change) == 0
    assert saved() == [1, 4, 5] and best() == 4


def test_checkpoints_whose_metrics_are_lost_stay(losses):
    losses += [1.0, 2.0, 2.0, 1.5]
    assert train(JOB, BEST, "--training.steps 2") == 0
    os.remove("outputs/metrics.jsonl")
    assert train(JOB, BEST, "--training.steps 3") == 0 and saved() == [1, 3]


def test_without_the_key_the_best_is_among_the_checkpoints_that_are_kept_and_whole(losses):
    losses += [1.0, 3.0, 2.0, 4.0, 5.0]
    assert train(JOB, "--checkpoint.interval 1 --checkpoint.keep_latest_k 4") == 0
    assert saved() == [2, 3, 4, 5] and best() == 3
    os.remove("outputs/checkpoint/step-3/.metadata")
    keys = "step", "val_loss", "val_targets"  # as the first release wrote them
    lines = [{key: line[key] for key in keys} for line in metrics(Path("outputs")) if "val_loss" in line]
    Path("outputs/metrics.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in lines) + '{"val_loss"'
    )
    assert best() == 2
    os.remove("outputs/metrics.jsonl")
    assert "has a val_loss" in refusal(f"export {FOLDER} --step best --output hf", command=main)


@pytest.mark.parametrize(
    ("job", "key"), [(DATA, "validation.enable"), (f"{JOB} --checkpoint.no_enable", "checkpoint.enable")]
)
def test_it_needs_validation_and_checkpoints(job, key):
    assert f"checkpoint.keep_best is on, but {key} is off" in refusal(job, BEST)


def test_steps_that_were_once_the_best_take_no_place_of_the_regular_ones(losses):
    job = f"{JOB} {BEST} --checkpoint.interval 3 --checkpoint.keep_latest_k 3"
    losses += [8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 9.0]
    assert train(job, "--training.steps 8") == 0 and saved() == [3, 6, 7, 8]
