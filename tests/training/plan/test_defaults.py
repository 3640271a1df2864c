"""What unset keys become, through the real trainer in this process."""

import gzip
import json
import math
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tests.training.launch import ROOT, documents, planned_rows, write_records
from tests.training.plan.jobs import column, preview, refusal, stop_after, train
from tests.training.releases import CHAT_TOKENS, CHATML, load, release, write_tokenizer
from torchtitan_packing import HuggingFaceTextDataset
from torchtitan_packing.cli.main import main
from torchtitan_packing.config import parse_config
from torchtitan_packing.data.sources.registry import DATASETS, Registered
from torchtitan_packing.training import trainer
from torchtitan_packing.training.plan import measure, plan_preview

FINE_TUNE = "--checkpoint.initial_load_path base --training.dataset chats.jsonl"
TEXT = "--training.dataset text.jsonl --training.seq_len 32 --model.dim 16 --model.n_layers 1 --debug.seed 0"


@pytest.fixture(autouse=True)
def text():
    write_records(Path("text.jsonl"), documents(40))


@pytest.fixture
def base():
    release("llama", vocab_size=259)
    write_tokenizer("base", CHAT_TOKENS, chat_template=CHATML)
    write_chats("chats.jsonl", [f"{topic} {n}" for topic in ("Barge", "Ferry") for n in range(40)])


def write_chats(name, questions):
    chats = ([{"role": "user", "content": q}, {"role": "assistant", "content": "Yes."}] for q in questions)
    Path(name).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def files():
    found = (file for file in Path("outputs").rglob("*") if file.is_file() and file.suffix != ".lock")
    return {file: file.read_bytes() for file in found if file.name != ".lock"}


@pytest.mark.parametrize("config", ["", "--job.config_file job.toml"])
def test_the_short_command_trains_every_target_three_times_and_keeps_the_weights(
    base, config, monkeypatch, capsys
):
    Path("job.toml").write_text("[metrics]\nlog_freq = 1\n")
    seen, step = [], trainer.Trainer._train_step

    def noting(self, number, data, *rest):
        seen.extend(piece.record for row in data.rows for piece in row)
        return step(self, number, data, *rest)

    monkeypatch.setattr(trainer.Trainer, "_train_step", noting)
    assert train(FINE_TUNE, "--training.epochs 3", config or "--metrics.log_freq 1") == 0
    assert Counter(seen) == dict.fromkeys(range(80), 3) and seen[:80] != seen[80:160]
    assert sum(column("targets")) == 3 * 80 * len("Yes.!")
    rates, out = column("lr"), capsys.readouterr().out
    assert max(rates) == 2e-5 and rates[-1] == pytest.approx(2e-5 / (len(rates) - rates.index(2e-5) - 1))
    assert re.search(rf"step: +{len(rates)} of {len(rates)} .* lr: .* left: 0:00:00", out)
    assert "demo" not in out and "Warning" not in out and "optimizer.lr = 2e-05" in out

    assert main(out.splitlines()[-1].split()[1:]) == 0
    assert not load("outputs/hf").lm_head.weight.equal(load("base").lm_head.weight)


@pytest.mark.parametrize("error", [0.5, 1, 2])
def test_a_stream_ends_with_its_data_whatever_the_estimate(monkeypatch, error):
    estimate = measure.estimate_epoch
    monkeypatch.setattr(measure, "estimate_epoch", lambda *given: [error * size for size in estimate(*given)])
    assert train(TEXT, "--training.epochs 2 --packing.order stream --metrics.log_freq 1000") == 0
    assert column("tokens_seen")[-1] == 2 * sum(len(ids) - 1 for ids in documents(40))
    assert column("lr")[-1] > 0 and (error == 2 or column("lr")[-1] < 3e-3 / 2)


def test_the_estimate_of_a_stream_of_several_files_is_close():
    Path("many").mkdir()
    for number, count in enumerate([500, 1000, 2000]):
        write_records(Path(f"many/{number}.jsonl"), documents(count))
    flags = "--training.dataset many --training.epochs 3 --packing.order"
    assert preview(flags, "stream").steps == pytest.approx(preview(flags, "global").steps, 0.05)


def test_the_estimate_is_not_misled_by_sorted_or_compressed_files():
    Path("many").mkdir()
    for number in range(10):
        file = write_records(Path(f"many/{number}.jsonl"), sorted(documents(1500), key=len))
        if number < 6:
            file.with_suffix(".jsonl.gz").write_bytes(gzip.compress(file.read_bytes()))
            file.unlink()
    flags = "--training.dataset many --training.epochs 1 --packing.order"
    assert preview(flags, "stream").steps == pytest.approx(preview(flags, "global").steps, 0.05)


def test_a_stream_that_ends_before_a_stage_is_saved_and_reported(monkeypatch):
    monkeypatch.setattr(measure, "estimate_epoch", lambda *given: (1000, 32_000))
    write_records(Path("other.jsonl"), documents(40, first_id=500))
    job = f"{TEXT} --training.epochs 1 --packing.order stream --training.steps 12 --training.global_batch_size 4"
    stage = "--training.stages [{{start_step={},mix=[{{dataset='other.jsonl'}}]}}]"
    assert "start that stage at step 5" in refusal(job, stage.format(9))
    assert train(job, stage.format(5)) == 0 and column("step") == list(range(1, 9))


def test_epochs_over_data_of_unknown_size_need_steps(monkeypatch):
    endless = Registered(None, lambda _: ({"input_ids": ids} for ids in documents(40)), None, {})
    monkeypatch.setitem(DATASETS, "generated", endless)
    job = f"{TEXT} --training.dataset generated --training.epochs 1"
    assert "Set training.steps" in refusal(job)
    assert train(job, "--training.steps 3") == 0 and column("step") == [1, 2, 3]


def test_a_signal_saves_and_a_resume_keeps_the_schedule(monkeypatch):
    flags = f"{TEXT} --training.epochs 3 --lr_scheduler.warmup_steps 2"
    assert train(flags) == 0
    unbroken = column("lr"), column("loss")
    assert unbroken[0][-1] == pytest.approx(3e-3 / (len(unbroken[0]) - 2))
    shutil.rmtree("outputs")
    stop_after(monkeypatch, 3)
    assert train(flags) == 0 and column("step") == [1, 2, 3]
    assert train(flags) == 0 and (column("lr"), column("loss")) == unbroken


def test_a_smaller_batch_after_a_resume_still_finishes_the_epochs(monkeypatch):
    stop_after(monkeypatch, 2)
    assert train(TEXT, "--training.epochs 1") == 0
    assert (
        train(TEXT, "--training.epochs 1 --training.global_batch_size 1 --training.local_batch_size 1") == 0
    )
    assert sum(column("targets")) == sum(len(ids) - 1 for ids in documents(40))
    assert column("lr")[-1] < column("lr")[-2]


def test_a_run_of_an_earlier_release_keeps_the_defaults_that_it_began_with():
    shutil.copytree(ROOT / "tests/released/9dee1dd/step-3", "outputs/checkpoint/step-3")
    plan = preview("--checkpoint.initial_load_path gone --training.dataset text.jsonl")
    rate = plan.learning_rate
    assert (plan.steps, plan.stages[0].data.epochs, rate.peak, rate.schedule.warmup_steps) == (
        60,
        None,
        3e-3,
        5,
    )


def test_another_job_changes_nothing_in_the_folder_of_a_run(base, capsys):
    assert train(TEXT, "--training.epochs 1") == 0
    before = files()
    for flags, status, message in [
        (f"{TEXT} --training.epochs 1", 0, "Nothing was trained"),
        (f"{TEXT} --training.epochs 1 --optimizer.lr 1", 1, "Nothing was trained.*optimizer.lr"),
        (f"{TEXT} --training.dataset chats.jsonl --training.steps 99", 1, "job.dump_folder"),
        (f"{TEXT} --training.epochs 1 --model.dim 32", 1, "Nothing was trained.*model.overrides"),
        (FINE_TUNE, 1, "began with fresh weights"),
        ("", 1, "holds another run"),
    ]:
        capsys.readouterr()
        assert train(flags) == status and re.search(message, "".join(capsys.readouterr()))
        assert files() == before


def test_load_step_acts_once(capsys):
    flags = f"{TEXT} --checkpoint.interval 1 --checkpoint.keep_latest_k 2"
    assert train(flags, "--training.steps 3") == 0
    for steps, start in [(5, 2), (6, 5)]:
        assert train(flags, f"--training.steps {steps} --checkpoint.load_step 2") == 0
        assert f"after step {start}." in capsys.readouterr().out


def test_the_table_of_unset_keys(base):
    def first_stage(*flags):
        return preview(*flags).stages[0]

    plan = preview(FINE_TUNE)
    assert (plan.stages[0].data.epochs, plan.stages[0].data.seq_len, plan.checkpoint.enable) == (1, 256, True)
    assert plan.learning_rate.schedule.warmup_steps == math.ceil(plan.steps / 10)
    assert preview(FINE_TUNE, "--lora.rank 2").learning_rate.peak == 2e-4
    assert preview(FINE_TUNE, "--training.steps 9000").learning_rate.schedule.warmup_steps == 200
    write_chats("chats.jsonl", ["a"] * 300 + ["b" * 300])
    assert first_stage(FINE_TUNE).data.seq_len == 512
    assert first_stage(FINE_TUNE, "--model.max_seq_len 300").data.seq_len == 300
    assert first_stage("--training.seq_len 5000").batch.rows == 3
    assert first_stage("--training.seq_len 5000 --training.global_batch_size 8").batch.rows == 2
    assert not preview("").checkpoint.enable


def test_a_stage_with_longer_rows_takes_fewer_at_a_time():
    stages = "--training.stages [{start_step=2,seq_len=8192}]"
    plan = preview("--training.steps 2 --training.global_batch_size 8", stages)
    assert [stage.batch.rows for stage in plan.stages] == [4, 2]


def test_validation_scores_every_target_in_the_rows_of_training():
    write_records(Path("long.jsonl"), [[5] * 9000])
    flags = "--training.seq_len 8192 --packing.overflow drop --validation.dataset long.jsonl"
    plan, inputs = plan_preview(parse_config(flags.split()))
    [data] = inputs.validation.values()
    assert (data.seq_len, plan.validation.rows) == (8192, 2)
    assert sum((labels >= 0).sum() for _, labels in HuggingFaceTextDataset.of(data)) == 8999


def write_answers(short):
    """`short` conversations of 8 targets, one that has 3 targets beyond 16 tokens, and a long plain text."""
    chats = [{"input_ids": [7] * n, "labels": [-100] * 2 + [7] * (n - 2)} for n in [10] * short + [20]]
    Path("a.jsonl").write_text("".join(json.dumps(r) + "\n" for r in [*chats, {"input_ids": [9] * 41}]))
    flags = "--training.dataset a.jsonl --training.seq_len 16 --training.epochs 1 --training.steps 99"
    return f"{flags} --packing.share_prefixes off"  # The conversations are twins.


@pytest.mark.parametrize("order", ["global", "stream"])
def test_an_answer_is_never_trained_without_its_conversations_start(order, capsys):
    def targets(flags):
        rows = planned_rows([*flags.split(), "--packing.order", order])
        return Counter(label for _, labels in rows for label in labels.tolist() if label >= 0)

    assert targets(write_answers(31)) == {7: 31 * 8 + 15, 9: 40}
    with pytest.raises(ValueError, match="wrapped"):
        targets(f"{write_answers(31)} --packing.strategy wrapped")
    with pytest.raises(ValueError, match=r"lose 1\.0% .* training.seq_len of 19 "):
        targets(flags := write_answers(30))
    assert targets(f"{flags} --packing.overflow split") == {7: 30 * 8 + 18, 9: 40}
    assert main(["inspect", *flags.split(), "--packing.order", order]) == 0
    out, err = capsys.readouterr()
    assert err.count("The trainer will refuse this") == 1 and re.search("\n    [^⟪\n]+⟪.+⟫", out)


def test_a_longer_stage_does_not_train_the_rest_of_a_truncated_conversation():
    flags = write_answers(31).split()
    first = planned_rows(flags)
    rows = iter(first)
    for _ in range(35):
        next(rows)
    second = [*flags, "--training.seq_len", "32", "--training.data_stage", "2"]
    assert not list(planned_rows(second, state=first.state_dict()))
