"""The batch, the length, the mix and the schedule that a job gets where it leaves them unset."""

import json
import math
import re
import sys
from pathlib import Path

import pytest

from tests.training import launch
from tests.training.plan.jobs import (
    SHORT_ROWS,
    SMALL,
    column,
    mix,
    preview,
    refusal,
    report,
    setting,
    stop_after,
    train,
    write,
)
from tests.training.releases import release
from torchtitan_packing.cli.main import main
from torchtitan_packing.data.open import read_records
from torchtitan_packing.data.order import start
from torchtitan_packing.data.sources.registry import DATASETS, Registered
from torchtitan_packing.training.plan import measure

EVERY_STEP = "--metrics.log_freq 1"


def targets_by_source():
    """For each step, the targets of each source."""
    return [[source["targets"] for source in step.values()] for step in column("sources")]


def test_the_weights_of_a_mix_hold_for_as_many_tokens_as_one_pass(base):
    total = write("a.jsonl", 40) + write("b.jsonl", 200)
    job = f"{base} --training.seq_len 32 --training.global_batch_size 10 --training.mix {mix(a=9, b=1)}"
    assert train(job, EVERY_STEP) == 0
    steps = targets_by_source()
    assert sum(map(sum, steps)) == pytest.approx(total, abs=320)
    assert [a / (a + b) for a, b in steps] == pytest.approx([0.9] * len(steps), abs=0.1)
    assert [source["share"] for source in report("inspect", job)["sources"]] == pytest.approx(
        [0.9, 0.1], abs=0.02
    )


def test_inspect_shows_the_shares_that_result_when_epochs_end_a_source():
    a, b = write("a.jsonl", 40), write("b.jsonl", 200)
    found = report("inspect", SHORT_ROWS, f"--training.epochs 1 --training.mix {mix(a=9, b=1)}")["sources"]
    assert [source["share"] for source in found] == pytest.approx([a / (a + b), b / (a + b)])
    assert [source["epochs"] for source in found] == pytest.approx([1, 1])


@pytest.mark.parametrize("order", ["global", "stream"])
def test_the_sources_of_a_mix_without_weights_end_together(order, monkeypatch):
    a, b = write("a.jsonl", 50), write("b.jsonl", 200)
    job = f"{SHORT_ROWS} --training.epochs 2 --training.global_batch_size 10 --packing.order {order}"
    job += f" --training.mix {mix(a=None, b=None)}"
    stop_after(monkeypatch, 3)
    assert train(job) == 0 and train(job) == 0
    steps = targets_by_source()
    assert [sum(source) for source in zip(*steps)] == [2 * a, 2 * b]
    assert [own / (own + other) for own, other in steps[:-1]] == pytest.approx(
        [0.2] * (len(steps) - 1), abs=0.12
    )


@pytest.mark.parametrize(("documents", "rows"), [(20, 1), (600, 2), (2400, 8)])
def test_the_batch_of_a_fine_tune_follows_the_data_and_not_the_ranks(base, documents, rows):
    write("a.jsonl", documents)
    job = f"{base} --training.seq_len 32 --training.dataset a.jsonl"
    alone, on_eight = (report("inspect", job, f"--ranks {ranks}") for ranks in (1, 8))
    assert alone["global_batch_size"] == on_eight["global_batch_size"] == rows
    assert alone["steps"] == on_eight["steps"] == math.ceil(alone["rows"] / rows)
    assert alone["steps"] >= min(100, alone["rows"])


@pytest.mark.parametrize("order", ["--packing.order global", "--packing.order stream --packing.lanes 2"])
def test_a_batch_that_does_not_divide_among_the_ranks_gives_the_same_run(tmp_path, order):
    job = f"{SMALL} {order} --training.global_batch_size 4 --lr_scheduler.total_steps 6 --checkpoint.enable"
    alone = launch.train(tmp_path / "alone", job)
    on_three = launch.train(tmp_path / "resumed", job, "--training.steps 3", ranks=3)
    assert "2 empty rows" in on_three.output
    resumed = launch.train(tmp_path / "resumed", job, "--training.local_batch_size 3", ranks=2)
    assert resumed.column("targets") == alone.column("targets")
    assert resumed.column("loss") == pytest.approx(alone.column("loss"), abs=1e-5)


@pytest.mark.parametrize(("limit", "seq_len"), [(8192, 2048), (512, 512)])
def test_a_pretrained_model_takes_nothing_from_the_demo(limit, seq_len):
    release("llama", max_position_embeddings=limit, num_hidden_layers=1)
    Path("a.jsonl").write_text('{"text": "The barge left at dawn."}\n')
    assert train("--checkpoint.initial_load_path base --training.dataset a.jsonl --training.steps 1") == 0
    assert setting("training.seq_len") == seq_len
    assert setting("activation_checkpoint.mode") == "selective"
    assert setting("lr_scheduler.decay_ratio") is None


def test_a_resume_that_names_no_model_does_not_turn_into_the_demo():
    write("a.jsonl", 20)
    job = f"{SHORT_ROWS} --training.dataset a.jsonl --lr_scheduler.total_steps 9"
    assert train(job, "--model.flavor debugmodel --training.steps 1") == 0
    assert train(job, "--training.steps 2") == 0
    assert (setting("optimizer.lr"), setting("lr_scheduler.decay_ratio")) == (8e-4, None)


def test_fresh_weights_of_a_real_size_need_a_tokenizer_for_the_users_data():
    write("a.jsonl", 20)
    job = "--model.flavor 8B --training.dataset a.jsonl"
    assert re.search("tokenizer.*model.hf_assets_path", refusal("inspect", job, command=main))
    assert report("inspect", job, "--model.hf_assets_path builtin")["seq_len"] == 2048
    assert report("inspect", "--model.flavor 8B")["seq_len"] == 2048
    assert report("inspect", "--model.flavor debugmodel --training.dataset a.jsonl")["seq_len"] == 2048


def test_the_schedule_spans_the_steps_that_the_data_lasts():
    write("a.jsonl", 100)
    job = f"{SHORT_ROWS} --training.dataset a.jsonl --training.epochs 1 --lr_scheduler.decay_ratio 1"
    assert train(job, "--training.steps 10000") == 0
    assert train(job, "--job.dump_folder counted") == 0
    assert column("lr") == column("lr", "counted") and max(column("lr")) == 3e-3
    assert train(job, "--training.steps 3 --job.dump_folder cut") == 0
    assert column("step", "cut") == [1, 2, 3]
    assert train(job, "--training.steps 10000 --job.dump_folder cut") == 0
    assert column("lr", "cut")[-1] < 3e-3 / 5


@pytest.mark.parametrize(
    ("length", "cause"),
    [("--training.epochs 1 --training.steps 20", "data ends"), ("--training.steps 10", "training.steps")],
)
def test_a_stage_that_cannot_be_reached_is_refused(length, cause):
    write("a.jsonl", 50)
    job = f"{SHORT_ROWS} --training.dataset a.jsonl --training.global_batch_size 4"
    message = refusal(job, length, "--training.stages [{start_step=11,seq_len=64}]")
    assert "step 11" in message and cause in message
    assert not column("step")


@pytest.mark.parametrize(
    ("length", "order"),
    [("--training.steps 1", "stream"), ("--training.steps 20", "global"), ("--training.epochs 1", "global")],
)
def test_a_large_local_source_is_shuffled_whole_if_the_run_reads_much_of_it(length, order, monkeypatch):
    monkeypatch.setattr(start, "SMALL_SOURCE_BYTES", 0)
    for part in range(9):
        write(f"web/{part}.jsonl", 40, first_id=10 + part)
    assert train(SHORT_ROWS, "--training.dataset web", length) == 0
    [file] = Path("outputs/checkpoint").glob("*/state.json")
    assert json.loads(file.read_text())["data"]["fingerprint"][0]["sources"][0]["order"] == order


@pytest.mark.parametrize("change", ["--debug.seed 7", "--packing.seed 7", "--packing.no_mask_documents"])
def test_a_finished_run_refuses_a_job_that_differs_from_it(change):
    job = f"{SHORT_ROWS} --training.steps 1 --checkpoint.enable"
    assert train(job) == 0 and train(job) == 0
    assert change.split()[0][2:].replace(".no_", ".") in refusal(job, change)


def test_a_finished_run_of_an_earlier_release_had_no_sharing_and_reduced_by_token():
    job = f"{SHORT_ROWS} --training.steps 1 --checkpoint.enable"
    assert train(job) == 0
    file = Path("outputs/job_config.json")
    saved = json.loads(file.read_text())
    del saved["packing"]["share_prefixes"], saved["training"]["loss_reduction"]
    file.write_text(json.dumps(saved))
    assert train(job, "--packing.share_prefixes off --training.loss_reduction token") == 0
    message = refusal(job, "--packing.share_prefixes tree --training.loss_reduction record")
    assert "packing.share_prefixes" in message and "training.loss_reduction" in message


def test_activation_checkpointing_does_not_make_the_demo_save():
    assert train(SHORT_ROWS, "--training.steps 1 --activation_checkpoint.mode full") == 0
    assert not Path("outputs/checkpoint").exists()


def test_a_command_that_is_given_a_dump_folder_uses_that_runs_config():
    write("a.jsonl", 40)
    write("b.jsonl", 40, first_id=500)
    write("held_out.jsonl", 5, first_id=900)
    job = f"{SHORT_ROWS} --training.dataset a.jsonl --training.steps 4 --training.global_batch_size 2"
    job += f" --training.stages [{{start_step=3,seq_len=48,mix={mix(a=1, b=3)}}}]"
    assert train(job, "--validation.enable --validation.dataset held_out.jsonl --job.dump_folder run") == 0
    for step, targets in enumerate(column("targets", "run"), 1):
        assert report("inspect", f"--job.dump_folder run --step {step}")["targets"] == targets
    assert report("evaluate", "--job.dump_folder run")["val_loss"] == pytest.approx(
        column("val_loss", "run")[-1]
    )
    other = write("other.jsonl", 3, first_id=1500)
    assert (
        report("evaluate", "--job.dump_folder run --validation.dataset other.jsonl")["val_targets"] == other
    )


def test_an_estimated_schedule_is_kept_once_the_stream_has_left_the_mix(monkeypatch):
    monkeypatch.setattr(measure, "estimate_epoch", lambda *given: (5, 160))
    write("a.jsonl", 100)
    write("b.jsonl", 100, first_id=500)
    monkeypatch.setitem(DATASETS, "web", Registered("b.jsonl", read_records, None, {}))
    job = f"{SHORT_ROWS} --training.epochs 1 --training.steps 99 --training.global_batch_size 4"
    job += " --training.mix [{dataset='web',weight=1},{dataset='a.jsonl',weight=1}]"
    job += f" --training.stages [{{start_step=6,mix={mix(a=1)}}}]"
    assert train(job, "--job.dump_folder unbroken") == 0
    stop_after(monkeypatch, 7)
    assert train(job) == 0 and train(job) == 0
    assert column("lr") == column("lr", "unbroken")


def test_the_schedule_goes_on_when_the_step_count_starts_afresh(monkeypatch):
    write("a.jsonl", 100)
    job = f"{SHORT_ROWS} --training.dataset a.jsonl --training.epochs 1"
    assert train(job, "--job.dump_folder unbroken") == 0
    with monkeypatch.context() as patch:
        stop_after(patch, 4)
        assert train(job) == 0
    assert train(job, "--checkpoint.exclude_from_loading train_state") == 0
    assert column("lr") == column("lr", "unbroken")[4:]


def test_a_stage_that_is_added_later_is_counted(monkeypatch):
    write("a.jsonl", 100)
    job = f"{SHORT_ROWS} --training.dataset a.jsonl --training.epochs 1 --training.steps 99"
    job += " --training.global_batch_size 4"
    stop_after(monkeypatch, 2)
    assert train(job) == 0
    assert train(job, "--training.stages [{start_step=4,global_batch_size=2}]") == 0
    assert column("lr")[-1] < column("lr")[-2]


def test_an_unset_batch_need_not_suit_the_lanes():
    plan = preview(SHORT_ROWS, "--packing.order stream --packing.lanes 8", ranks=3)
    assert plan.stages[0].batch.global_rows == 12


def test_inspect_knows_the_batch_of_a_run_without_checkpoints(base):
    write("a.jsonl", 20)
    assert train(base, "--training.dataset a.jsonl --training.seq_len 32 --checkpoint.no_enable") == 0
    found = report("inspect", "--job.dump_folder outputs")
    assert (found["steps"], found["global_batch_size"]) == (
        column("step")[-1],
        column("global_batch_size")[-1],
    )


def test_export_does_without_a_module_that_only_registers_data(monkeypatch):
    Path("registers_data.py").touch()
    monkeypatch.syspath_prepend(".")
    job = f"{SHORT_ROWS} --training.steps 1 --checkpoint.enable --experimental.custom_import registers_data"
    assert train(job) == 0
    Path("registers_data.py").unlink()
    del sys.modules["registers_data"]
    assert main(["export", "--job.dump_folder", "outputs", "--output", "hf"]) == 0


def test_a_dump_folder_without_a_readable_config_is_named():
    assert "nothing holds no checkpoint" in refusal(
        "inspect --job.dump_folder nothing --step 3", command=main
    )
    Path("job_config.json").write_text('{"a": 1}')
    assert "job_config.json is damaged" in refusal("inspect --job.dump_folder .", command=main)


def test_a_run_that_saved_only_weights_says_why_it_cannot_go_on():
    write("a.jsonl", 20)
    job = f"{SHORT_ROWS} --training.dataset a.jsonl --checkpoint.last_save_model_only"
    assert train(job, "--training.epochs 1") == 0
    assert "only weights" in refusal(job, "--training.epochs 2 --training.data_stage 2")
