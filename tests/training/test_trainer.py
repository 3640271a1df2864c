import json
import math
import os
import re
import sys
import time
import types
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.training.launch import attempt, differing, documents, refusal, train, write_records
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.model.decoder.config import FLAVORS
from torchtitan_packing.model.decoder.flops import training_flops
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.training import job
from torchtitan_packing.training.forward import Loss

SAVING = "--checkpoint.enable --checkpoint.interval 1"
ONE_A_ROW = "--packing.strategy none --packing.no_shuffle --training.epochs 1"


def model_from(tensors):
    model = Decoder(FLAVORS["tiny"])
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return model


def mean_loss(model, texts):
    """The plain reference: each document alone, then the mean over all targets."""
    logits = torch.cat([model(torch.tensor([ids[:-1]]))[0] for ids in texts])
    return F.cross_entropy(logits, torch.tensor([label for ids in texts for label in ids[1:]]))


@pytest.mark.parametrize(("ranks", "rows"), [(1, 2), (1, 1), (2, 1)])
def test_the_gradient_is_that_of_the_mean_over_the_global_targets(tmp_path, ranks, rows):
    # Step 1 has rows of 1 and 7 targets. In step 2 one rank or pass has no row, and then the data ends.
    texts = [[5, 6], [9, 8, 7, 6, 5, 4, 3, 2], [11, 12, 13]]
    run = train(
        tmp_path,
        f"--training.dataset {write_records(tmp_path / 'data.jsonl', texts)} {ONE_A_ROW} {SAVING}",
        f"--training.global_batch_size 2 --training.local_batch_size {rows} --optimizer.lr 0",
        "--training.max_norm inf",
        ranks=ranks,
    )
    assert run.column("targets") == [8, 2] and run.column("fill") == [8 / 64, 2 / 64]
    assert "The data ended after step 2" in run.output and run.saved == ["step-1", "step-2"]
    saved = run.tensors(1)
    model = model_from(saved)
    loss = mean_loss(model, texts[:2])
    loss.backward()
    assert run.column("loss") == pytest.approx([loss.item(), mean_loss(model, texts[2:]).item()], abs=1e-5)
    assert abs(loss - (mean_loss(model, texts[:1]) + mean_loss(model, texts[1:2])) / 2) > 1e-2
    for name, weight in model.named_parameters():
        torch.testing.assert_close(
            saved[f"optimizer.state.{name}.exp_avg"] * 10, weight.grad, atol=1e-5, rtol=1e-4
        )

    flops = [training_flops(model.config, torch.tensor([[n, 32 - n]])) for n in (1, 7)]
    first = run.lines[0]
    assert first["tflops"] * 1e12 * first["step_seconds"] * ranks == pytest.approx(sum(flops))
    assert first["imbalance"] == pytest.approx(2 * max(flops) / sum(flops) if ranks == 2 else 1)


def test_a_step_with_no_target_is_finite(tmp_path):
    record = {"input_ids": list(range(5, 45)), "labels": [-100] * 38 + [43, 44]}
    (tmp_path / "data.jsonl").write_text(json.dumps(record) + "\n")
    run = train(
        tmp_path,
        f"--training.dataset {tmp_path}/data.jsonl {ONE_A_ROW} --training.local_batch_size 1",
        "--packing.overflow split",
    )
    assert run.column("targets") == [0, 2]
    assert (run.lines[0]["loss"], run.lines[0]["grad_norm"]) == (0, 0) and math.isfinite(run.lines[1]["loss"])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), SAVING, "--metrics.peak_tflops 0.5")


def test_each_step_is_printed_and_recorded(plain):
    assert plain.column("step") == [1, 2, 3, 4, 5, 6] and plain.lines[-1]["loss"] < plain.lines[0]["loss"]
    assert plain.column("lr") == pytest.approx([6e-4, 12e-4, 18e-4, 24e-4, 30e-4, 30e-4])
    assert plain.column("mfu") == pytest.approx([200 * tflops for tflops in plain.column("tflops")])
    line = (
        r"step: +\d+ of 6  loss: +([\d.]+)  grad_norm: .*  memory: .*GiB.*  tps: .*  tflops: .*  mfu: [\d.]+%"
    )
    assert re.findall(line, plain.output) == [f"{loss:.5f}" for loss in plain.column("loss")]
    assert "\x1b" not in plain.output and "Warning" not in plain.output


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--parallelism.context_parallel_degree 2 --activation_checkpoint.mode full", 2),
        ("--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op", 1),
        ("--model.attn_type sdpa --training.enable_cpu_offload --debug.deterministic", 1),
    ],
)
def test_other_ways_to_compute_give_the_same_run(tmp_path, plain, flags, ranks):
    run = train(tmp_path, flags, ranks=ranks)
    assert run.column("targets") == plain.column("targets")
    assert run.column("loss") == pytest.approx(plain.column("loss"), abs=1e-4)


def spy_on_compile():
    def announce(function, backend, **_):
        print(f"compiling {function.__name__} with {backend}", flush=True)
        return function

    torch.compile = announce


@pytest.mark.parametrize(("component", "compiled"), [("model", ["forward"] * 2), ("loss", ["chunk_loss"])])
def test_the_compile_section_reaches_its_components(tmp_path, component, compiled):
    flags = f"--compile.enable --compile.backend eager --compile.components {component} --training.steps 1"
    assert (
        re.findall(r"compiling (\w+) with eager", train(tmp_path, flags, prepare=spy_on_compile).output)
        == compiled
    )


def test_mixed_precision_computes_in_bfloat16_and_keeps_float32(tmp_path, plain):
    run = train(tmp_path, "--training.mixed_precision_param bfloat16 --checkpoint.enable")
    assert 1e-5 < max(abs(a - b) for a, b in zip(run.column("loss"), plain.column("loss"))) < 0.05
    assert run.tensors(6)["norm.weight"].dtype == torch.float32


def test_an_unset_seed_is_one_seed_and_is_logged(tmp_path):
    flags = "--training.steps 1 --training.global_batch_size 8"
    drawn = train(tmp_path / "drawn", flags, "--debug.seed None", ranks=2)
    again = train(tmp_path / "again", flags, "--debug.seed", re.search(r"seed (\d+)", drawn.output)[1])
    assert again.column("loss") == pytest.approx(drawn.column("loss"), abs=1e-5)


def test_a_skipped_step_changes_no_weight_and_no_other_steps_data(tmp_path, plain):
    run = train(tmp_path, SAVING, "--training.skip_data_steps 3")
    assert run.lines[2] == {"step": 3, "skipped": True} and run.exact[:2] == plain.exact[:2]
    assert differing(run.tensors(3), run.tensors(2)) == ["train_state.step"]
    others = [line for line in plain.lines if line["step"] != 3]
    assert [(line["targets"], line["lr"]) for line in others] == list(
        zip(run.column("targets"), run.column("lr"))
    )
    states = [json.loads((r.folder / "checkpoint/step-6/state.json").read_text()) for r in (run, plain)]
    assert states[0]["data"] == states[1]["data"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_validation_scores_the_whole_set_and_leaves_training_alone(tmp_path, plain, ranks):
    texts = documents(23)
    run = train(
        tmp_path,
        f"--validation.enable --validation.dataset {write_records(tmp_path / 'held_out.jsonl', texts)}",
        "--validation.freq 3 --validation.seq_len 32 --validation.local_batch_size 2",
        f"--training.local_batch_size {4 // ranks}",
        ranks=ranks,
    )
    assert [line["step"] for line in run.lines if "val_loss" in line] == [1, 3, 6]
    assert run.column("val_targets") == [sum(len(ids) - 1 for ids in texts)] * 3
    expected = [mean_loss(model_from(plain.tensors(step)), texts).item() for step in (1, 3, 6)]
    assert run.column("val_loss") == pytest.approx(expected, abs=1e-4)
    assert run.column("loss") == pytest.approx(plain.column("loss"), abs=1e-4 * (ranks - 1), rel=0)


def test_a_limited_validation_scores_the_same_rows_every_time(tmp_path):
    flags = "--validation.enable --validation.steps 2 --validation.seq_len 32 --validation.freq 2"
    run = train(tmp_path, flags, "--optimizer.lr 0 --training.steps 2 --validation.local_batch_size 8")
    first, second = run.column("val_loss")
    assert first == second and 8 * 32 < run.column("val_targets")[0] <= 2 * 8 * 32


def test_sources_shares_epochs_and_losses_are_reported(tmp_path):
    small = write_records(tmp_path / "small.jsonl", [*documents(5), [7], list(range(5, 60))])
    large = write_records(tmp_path / "large.jsonl", documents(500))
    mix = f"[{{dataset = '{small}', weight = 1}}, {{dataset = '{large}', weight = 3}}]"
    run = train(
        tmp_path, ["--training.mix", mix], "--packing.overflow truncate --training.local_batch_size 16"
    )
    first, second = run.lines[-1]["sources"].values()
    assert (first["share"], second["share"]) == pytest.approx((0.25, 0.75), abs=0.03)
    assert first["epoch"] > 2 and second["epoch"] == 1
    assert first["empty"] > 0 and first["lost_tokens"] == 22 * first["truncated"] > 0 == second["truncated"]
    assert re.search(r"small.jsonl: 2\d.\d% of the tokens, epoch \d+.*empty \d+, truncated \d+", run.output)


def test_the_log_does_not_pass_prepared_tokens_off_as_trained_ones(tmp_path):
    data = write_records(tmp_path / "data.jsonl", documents(500))
    run = train(tmp_path, f"--training.dataset {data} --training.steps 1")
    [prepared] = re.findall(r"Prepared, whether or not yet trained on: .*tokens ([\d,]+)", run.output)
    assert int(prepared.replace(",", "")) > 10 * run.lines[-1]["tokens_seen"]


def slow_down_the_loader():
    make_step = StepLoader._step
    StepLoader._step = lambda *args: time.sleep(0.3) or make_step(*args)
    job.make_loss = lambda model, *_: (
        lambda *_: Loss(sum(p.sum() for p in model.parameters()).full_tensor() * 0)
    )


def test_a_starving_loader_is_warned_of(tmp_path):
    run = train(tmp_path, "--training.steps 11", prepare=slow_down_the_loader)
    assert run.output.count("The loader is starving the step") == 1
    assert sum(run.column("data_wait_seconds")) > 0


def fake_wandb(file):
    def log(scalars, step):
        with open(file, "a") as lines:
            print(step, repr(scalars["loss_metrics/global_avg_loss"]), file=lines)

    run = types.SimpleNamespace(log=log, finish=lambda: print("wandb finished", flush=True))
    sys.modules["wandb"] = types.SimpleNamespace(init=lambda **_: run)


def test_tensorboard_wandb_traces_and_the_saved_config(tmp_path, plain):
    flags = """--metrics.enable_tensorboard --metrics.enable_wandb --metrics.log_freq 3 --checkpoint.enable
        --profiling.enable_profiling --profiling.profile_freq 3 --profiling.profiler_warmup 1
        --job.save_config_file job.json --lr_scheduler.total_steps 6"""
    prepare = partial(fake_wandb, tmp_path / "wandb.txt")
    train(tmp_path, flags, "--training.steps 4", prepare=prepare)
    run = train(tmp_path, flags, prepare=prepare)
    expected = [(step, plain.lines[step - 1]["loss"]) for step in (1, 3, 4, 6)]
    assert list(zip(run.column("step"), run.column("loss"))) == expected
    assert (tmp_path / "wandb.txt").read_text() == "".join(f"{step} {loss!r}\n" for step, loss in expected)
    assert "wandb finished" in run.output
    events = EventAccumulator(str(tmp_path / "tb")).Reload().Scalars("loss_metrics/global_avg_loss")
    assert {event.step: event.value for event in events} == pytest.approx(dict(expected))
    assert sorted(os.listdir(tmp_path / "profile_traces")) == ["iteration_3", "iteration_6"]
    assert "aten::mm" in (tmp_path / "profile_traces/iteration_6/rank0_trace.json").read_text()
    assert json.loads((tmp_path / "job.json").read_text())["training"]["seq_len"] == 32


def test_custom_import_registers_a_dataset(tmp_path):
    (tmp_path / "my_data.py").write_text(
        "from torchtitan_packing import register_dataset\n"
        "register_dataset('mine', loader=lambda path: [{'input_ids': [5, 6, 7, 8]}])\n"
    )
    flags = "--experimental.custom_import my_data --training.dataset mine --training.epochs 1"
    assert train(tmp_path, flags, prepare=partial(os.chdir, tmp_path)).column("targets") == [3]


def test_torchtitans_debug_config_runs_with_its_two_paths_overridden(tmp_path, shared):
    # Shorter and smaller than the file says, to save minutes.
    run = train(
        tmp_path,
        f"--job.config_file {shared}/torchtitan/debug_model.toml --training.steps 2",
        f"--model.hf_assets_path {shared}/torchtitan/tokenizer",
        f"--training.dataset_path {shared}/data/c4_web.jsonl.gz",
    )
    assert "6,163,712 parameters" in run.output and run.column("step") == [1, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--training.stepz 3", "training.stepz on the command line is not a setting"),
        ("--training.dataset /absent/data.jsonl", "/absent/data.jsonl"),
        (
            "--validation.enable --validation.dataset /absent/held.jsonl",
            "validation.dataset: .*/absent/held.jsonl",
        ),
        ("--data.text_column body", "body"),
        ("--model.vocab_size 100", "100"),
        ("--parallelism.data_parallel_shard_degree 3", "data_parallel_shard_degree = 3"),
        ("--model.attn_type flex", "flex"),
        ("--compile.enable --compile.components loss --compile.backend induction", "compile.backend"),
        (
            "--parallelism.context_parallel_degree 2 --validation.enable --validation.seq_len 33",
            r"must divide validation\.seq_len, which is 33",
        ),
        ("--checkpoint.initial_load_path /absent/step-3", "/absent/step-3, which is no checkpoint"),
        ("--job.dump_folder /dev/null/\x1b[2J", r"/dev/null/\\x1b\[2J"),
    ],
)
def test_bad_input_ends_both_ranks_with_one_message(tmp_path, flags, message):
    assert re.search(message, refusal(tmp_path, flags, ranks=2))


def test_a_broken_record_that_one_rank_meets_ends_both_and_harms_no_checkpoint(tmp_path):
    (tmp_path / "data").mkdir()
    write_records(tmp_path / "data/a.jsonl", documents(2001))
    write_records(tmp_path / "data/b.jsonl", [*documents(2000), [5, 99999]])
    flags = f"--training.dataset {tmp_path}/data --packing.lanes 2 --packing.no_shuffle --training.steps 99"
    flags += " --training.seq_len 256 --training.local_batch_size 8"
    flags += " --packing.order stream --packing.window_rows 16"
    assert re.search("b.jsonl, line 2001: .*99999", refusal(tmp_path, flags, SAVING, ranks=2))
    assert "Nothing was trained" in train(tmp_path, flags, SAVING, "--training.steps 1").output


def test_a_step_of_ended_lanes_does_not_end_the_data(tmp_path):
    write_records(tmp_path / "a.jsonl", [[5] * 49])
    flags = (
        f"--training.dataset {tmp_path}/a.jsonl --packing.order stream --packing.lanes 4 --training.epochs 1"
    )
    run = train(tmp_path, flags, "--training.seq_len 16 --training.local_batch_size 2 --training.steps 99")
    assert [targets for targets in run.column("targets") if targets] == [16, 16, 16]
    assert len(run.column("targets")) <= 6 and all(map(math.isfinite, run.column("loss")))


def leak_across_documents():
    honest = Decoder.get_attention_masks
    Decoder.get_attention_masks = lambda self, seq_lens: honest(self, seq_lens.sum(1, keepdim=True))


def test_a_model_that_leaks_is_refused_before_step_1(tmp_path):
    run = attempt(tmp_path, prepare=leak_across_documents)
    assert run.statuses == [1] and "not isolated" in run.output and not run.lines
