"""Validation never scores a record that the run trains on."""

import shutil
from pathlib import Path

import pytest

from tests.training.plan.jobs import SHORT_ROWS, column, mix, refusal, report, stop_after, train, write
from torchtitan_packing.cli.main import main
from torchtitan_packing.data.open import read_records
from torchtitan_packing.data.sources.registry import DATASETS, Registered

ONE_PASS = f"{SHORT_ROWS} --training.epochs 1 --validation.enable"
STEPS = f"{SHORT_ROWS} --training.global_batch_size 4 --validation.enable --validation.freq 1"


@pytest.fixture(params=["validation", "test"])
def held_out(request):
    write("data/train.jsonl", 20)
    write("other.jsonl", 20, first_id=900)
    return write(f"data/{request.param}.jsonl", 5, first_id=500)


@pytest.mark.parametrize("trained", ["data", "data/", "./data", "data/train.jsonl", "data/*.jsonl", "link"])
def test_a_folder_gives_its_held_out_file_however_training_spells_it(held_out, trained):
    Path("link").symlink_to("data")
    assert train(ONE_PASS, f"--training.dataset {trained} --validation.dataset data") == 0
    assert set(column("val_targets")) == {held_out}
    assert sum(column("targets")) == write("same_size.jsonl", 20)


@pytest.mark.parametrize(("first", "second"), [("data", "other.jsonl"), ("other.jsonl", "data")])
@pytest.mark.parametrize("is_planned", [True, False])
def test_the_set_stays_when_its_folder_joins_or_leaves_the_mix(
    held_out, first, second, is_planned, monkeypatch
):
    job = f"{STEPS} --validation.dataset data --training.steps 4 --training.dataset {first}"
    later = f"--training.dataset {second} --training.data_stage 2"
    if is_planned:
        job += f" --training.stages [{{start_step=2,mix=[{{dataset='{second}'}}]}}]"
        later = ""
    stop_after(monkeypatch, 2)
    assert train(job) == 0 and train(job, later) == 0
    assert column("val_targets") == [held_out] * 4


@pytest.mark.parametrize("validated", ["mixed/held_out.jsonl", "./mixed/held*", "copy.jsonl"])
def test_a_validation_file_in_a_training_folder_is_left_out_of_training(validated, monkeypatch):
    trained = write("mixed/part-0.jsonl", 20)
    held_out = write("mixed/held_out.jsonl", 5, first_id=500)
    shutil.copy("mixed/held_out.jsonl", "copy.jsonl")
    job = f"{ONE_PASS} --training.dataset mixed --validation.dataset {validated}"
    assert report("inspect", job)["targets"] == trained
    stop_after(monkeypatch, 1)
    assert train(job) == 0 and train(job) == 0
    assert sum(column("targets")) == trained and set(column("val_targets")) == {held_out}


@pytest.mark.parametrize(
    "flags",
    [
        "--training.dataset corpus --validation.dataset corpus",
        "--training.dataset corpus/ --validation.dataset corpus/*.jsonl",
        "--training.dataset corpus/part-0.jsonl --validation.dataset corpus",
        "--training.dataset corpus --validation.dataset corpus --validation.split all",
        "--training.dataset corpus/part-0.jsonl --validation.dataset copy.jsonl",
        "--training.dataset store --validation.dataset corpus/part-1.jsonl",
        "--training.dataset corpus --validation.dataset store",
        "--training.dataset store --validation.dataset ./store/",
        "--validation.dataset builtin",
        f"--validation.dataset copy.jsonl --training.stages [{{start_step=2,mix={mix(copy=1)}}}]",
    ],
)
def test_any_other_overlap_is_refused(flags):
    write("corpus/part-0.jsonl", 10)
    write("corpus/part-1.jsonl", 10, first_id=500)
    shutil.copy("corpus/part-0.jsonl", "copy.jsonl")
    assert main(["tokenize", "--output", "store", "--training.dataset", "corpus"]) == 0
    message = refusal(STEPS, "--training.steps 2", flags)
    assert "validation.dataset" in message and "trains on" in message
    assert not column("step")


@pytest.mark.parametrize("later", ["", "--training.dataset other.jsonl --training.data_stage 2"])
def test_a_file_that_the_run_has_trained_on_cannot_become_a_validation_set(later):
    write("mixed/a.jsonl", 10)
    write("mixed/b.jsonl", 10, first_id=500)
    write("other.jsonl", 10, first_id=900)
    job = f"{SHORT_ROWS} --training.dataset mixed"
    assert train(job, "--training.steps 2") == 0
    validation = "--validation.enable --validation.dataset mixed/b.jsonl"
    assert "trains on" in refusal(job, later, "--training.steps 3", validation)
    assert "trains on" in refusal("evaluate --job.dump_folder outputs", validation, command=main)


def test_naming_a_set_turns_validation_on():
    held_out = write("held_out.jsonl", 5)
    job = f"{SHORT_ROWS} --training.steps 1 --validation.dataset held_out.jsonl"
    assert train(job) == 0 and column("val_targets") == [held_out]
    assert train(job, "--validation.no_enable") == 0 and column("val_targets") == []


def test_a_wrong_validation_path_is_refused_before_the_corpus_is_tokenized():
    write("a.jsonl", 200)
    job = f"{ONE_PASS} --training.dataset a.jsonl --packing.window_rows 1 --data.cache_dir cache"
    assert "gone.jsonl" in refusal(job, "--validation.dataset gone.jsonl")
    assert not Path("cache").exists()
    assert train(job, "--validation.no_enable --training.steps 1") == 0 and Path("cache").exists()


def test_validation_keeps_its_rows_when_a_stage_with_longer_ones_extends_a_finished_run():
    Path("long.jsonl").write_text(f'{{"input_ids": {list(range(10, 70))}}}\n')
    job = f"{STEPS} --validation.dataset long.jsonl --checkpoint.enable --optimizer.lr 0"
    assert train(job, "--training.steps 1") == 0
    assert train(job, "--training.steps 2 --training.stages [{start_step=2,seq_len=64}]") == 0
    before, after = column("val_loss")
    assert before == after


def test_one_loader_may_give_the_training_data_and_the_validation_set(monkeypatch):
    write("a.jsonl", 20)
    held_out = write("v.jsonl", 5, first_id=500)
    monkeypatch.setitem(DATASETS, "mine", Registered("a.jsonl", read_records, None, {}))
    job = f"{STEPS} --training.steps 1 --training.dataset mine --validation.dataset mine"
    assert "trains on" in refusal(job)
    assert train(job, "--validation.dataset_path v.jsonl") == 0 and column("val_targets") == [held_out]


@pytest.mark.parametrize("in_bucket", [False, True])
def test_each_of_several_stores_counts_as_its_text(in_bucket, request):
    stores = f"{request.getfixturevalue('bucket')}/stores" if in_bucket else "stores"
    for name, first_id in ("a", 10), ("b", 500):
        write(f"{name}.jsonl", 10, first_id)
        assert main(["tokenize", "--output", f"{stores}/{name}", "--training.dataset", f"{name}.jsonl"]) == 0
    assert "trains on" in refusal(STEPS, f"--training.dataset {stores} --validation.dataset b.jsonl")


def test_evaluate_knows_the_training_data_of_a_checkpoint_without_a_loader_state():
    write("a.jsonl", 20)
    assert (
        train(SHORT_ROWS, "--training.dataset a.jsonl --training.steps 1 --checkpoint.last_save_model_only")
        == 0
    )
    assert "trains on" in refusal(
        "evaluate --job.dump_folder outputs --validation.dataset a.jsonl", command=main
    )
