"""Planned stages: a mixture of experts under Muon is the same run on any ranks, and after any kill."""

import json
import multiprocessing
import os
import signal
import sys
from dataclasses import replace
from functools import partial

import pytest

from tests.support.forked import free_port, wait_for
from tests.support.tiny_models import tiny_config
from tests.training.launch import attempt, documents, flags_for, metrics, refusal, train, write_records
from torchtitan_packing.cli.main import main
from torchtitan_packing.config import parse_config
from torchtitan_packing.errors import UserError
from torchtitan_packing.train import main as train_main
from torchtitan_packing.training.checkpoint.folder import read_state
from torchtitan_packing.training.trainer import Trainer

JOB = """--training.steps 7 --training.global_batch_size 4 --training.local_batch_size 1 --optimizer.name Muon
    --optimizer.lr 0.01 --lr_scheduler.warmup_steps 2 --lr_scheduler.total_steps 7 --packing.order stream
    --packing.lanes 2 --checkpoint.enable --checkpoint.interval 1 --activation_checkpoint.mode none"""


def mix(root, **weights):
    tables = (f"{{dataset = '{root}/{name}.jsonl', weight = {weight}}}" for name, weight in weights.items())
    return f"[{', '.join(tables)}]"


def stages(root):
    """Source b leaves at step 3, and comes back at step 6."""
    second = f"start_step = 3, global_batch_size = 8, mix = {mix(root, a=1, c=2)}"
    return [
        "--training.stages",
        f"[{{{second}}}, {{start_step = 6, seq_len = 48, mix = {mix(root, b=3, c=1)}}}]",
    ]


def first_stage(root):
    return [*JOB.split(), "--training.mix", mix(root, a=1, b=1)]


def moe_job(root):
    model = ["--model.name", "transformers", "--model.hf_assets_path", root / "model"]
    return [*first_stage(root), *stages(root), *model]


def signal_at(step, number):
    """Each rank signals itself once it has finished that step and saved it."""
    after_step = Trainer._after_step

    def signalling(self, done):
        after_step(self, done)
        if done == step:
            os.kill(os.getpid(), number)

    Trainer._after_step = signalling


def fork_job(flags, ranks, killed_at=None):
    world = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def rank(number):
        os.environ.update(world, RANK=str(number), LOCAL_RANK=str(number))
        signal_at(killed_at, signal.SIGKILL)
        sys.exit(train_main(flags))

    processes = [multiprocessing.get_context("fork").Process(target=rank, args=[n]) for n in range(ranks)]
    for process in processes:
        process.start()
    assert wait_for(processes, 120) == [-signal.SIGKILL if killed_at else 0] * ranks


# A run's folder, its ranks, its flags, and the step after which it is killed. The stages start at 3 and 6.
RUNS = [
    ("unbroken", 1, "--training.local_batch_size 4", None),
    ("adamw", 1, "--optimizer.name AdamW --training.steps 2", None),
    ("two", 2, "", None),
    ("hsdp", 4, "--parallelism.data_parallel_replicate_degree 2", None),
    ("killed", 1, "", 1),
    ("killed", 1, "--training.local_batch_size 2", 2),
    ("killed", 2, "", 3),
    ("killed", 4, "--training.local_batch_size 2", None),  # The first stage's batch is too small for this.
]


def make_all_runs(root):
    """One process imports the model's code, and forks the ranks of each run."""
    from transformers.models.qwen3_moe import modeling_qwen3_moe  # noqa: F401

    multiprocessing.current_process().daemon = False
    for name, ranks, flags, killed_at in RUNS:
        fork_job(flags_for(root / name, [moe_job(root), flags]), ranks, killed_at)
    sys.exit(0)


def column(lines, *keys):
    return [[line[key] for key in keys] for line in lines]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("stages")
    for number, name in enumerate("abcd"):
        write_records(root / f"{name}.jsonl", documents(60 + number, 10 + 400 * number))
    tiny_config("qwen3_moe", vocab_size=2048, num_hidden_layers=2, router_aux_loss_coef=0.1).save_pretrained(
        root / "model"
    )
    return root


@pytest.fixture(scope="module")
def unbroken(root):
    run = attempt(root / "logs", prepare=partial(make_all_runs, root))
    assert run.statuses == [0], run.output[-6000:]
    lines = metrics(root / "unbroken")
    assert [line["global_batch_size"] for line in lines] == [4, 4, 8, 8, 8, 8, 8]
    assert abs(lines[1]["loss"] - metrics(root / "adamw")[1]["loss"]) > 1e-3  # A wrong update would show.
    return lines


@pytest.mark.parametrize("name", ["two", "hsdp", "killed"])
def test_it_is_one_run_on_any_ranks_and_after_kills_around_a_stages_start(root, unbroken, name):
    lines, exact = metrics(root / name), ("step", "targets", "lr", "global_batch_size", "fill", "tokens_seen")
    assert column(lines, *exact) == column(unbroken, *exact)
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in unbroken], abs=2e-5)


def test_a_checkpoint_records_its_own_stage(root, unbroken):
    states = [read_state(root / f"unbroken/checkpoint/step-{step}") for step in (2, 3, 6)]
    assert [state.global_batch_size for state in states] == [4, 8, 8]
    assert [state.data["fingerprint"][0]["seq_len"] for state in states] == [32, 32, 48]


def test_a_stage_is_a_restart_with_its_settings(root, tmp_path):
    base = [*first_stage(root), "--packing.order", "global", "--model.n_layers", 1]
    base += ["--validation.enable", "--validation.dataset", root / "d.jsonl", "--validation.freq", 1]
    attempt(tmp_path / "planned", base, stages(root), prepare=partial(signal_at, 2, signal.SIGTERM))
    killed = attempt(tmp_path / "planned", base, stages(root), prepare=partial(signal_at, 6, signal.SIGKILL))
    assert killed.statuses == [-signal.SIGKILL] and "step-2" in killed.output
    planned = train(tmp_path / "planned", base, stages(root))
    assert "Nothing was trained" in train(tmp_path / "planned", base, stages(root)).output
    second = ["--training.global_batch_size", 8, "--training.mix", mix(root, a=1, c=2)]
    third = [*second, "--training.seq_len", 48, "--training.mix", mix(root, b=3, c=1)]
    for stage, (flags, last) in enumerate([([], 2), (second, 5), (third, 7)], 1):
        restart = f"--training.data_stage {stage} --training.steps {last} --validation.seq_len 32"
        by_hand = train(tmp_path / "by_hand", base, flags, restart)
    assert planned.exact == by_hand.exact
    for step in 2, 6:
        ours, theirs = (read_state(run.folder / f"checkpoint/step-{step}") for run in (planned, by_hand))
        assert replace(ours, derived=None) == replace(theirs, derived=None)


def inspect(capsys, folder, *flags):
    assert main(["inspect", "--json", *flags_for(folder, flags)]) == 0
    return json.loads(capsys.readouterr().out)


def test_inspect_follows_the_stages_with_and_without_checkpoints(root, unbroken, tmp_path, capsys):
    for folder in tmp_path, root / "unbroken":
        found = [inspect(capsys, folder, moe_job(root), f"--step {step}") for step in range(1, 8)]
        assert column(found, "rows", "targets") == column(unbroken, "global_batch_size", "targets")


def test_inspect_adds_up_each_sources_epochs(tmp_path, capsys):
    for name in "ab":
        write_records(
            tmp_path / f"{name}.jsonl", [[ord(name) + n] * 9 for n in range(16)]
        )  # 128 input tokens
    later = f"[{{start_step = 3, seq_len = 16, mix = {mix(tmp_path, a=1, b=3)}}}]"
    flags = ["--training.mix", mix(tmp_path, a=1), "--training.stages", later]
    flags += ["--training.seq_len", "8", "--training.steps", "6", "--training.global_batch_size", "8"]
    found = inspect(capsys, tmp_path, flags)["stages"]
    assert column(found, "start_step", "steps", "seq_len") == [[1, 2, 8], [3, 4, 16]]
    assert [column(stage["sources"], "epochs", "total_epochs") for stage in found] == [
        [[1, 1]],
        [[1, 2], [3, 3]],
    ]
    assert main(["inspect", *flags_for(tmp_path, [flags])]) == 0
    assert "3-6 8 16" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("mix = [{dataset = './gone.jsonl'}]", "gone.jsonl"),
        ("mix = [{dataset = 'ROOT/broken.jsonl'}]", "broken.jsonl"),
        ("seq_len = 200000", "beyond the model's"),
    ],
)
def test_a_later_stage_is_refused_before_step_1(tmp_path, setting, cause):
    (tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n{"text": 5}\n')
    stage = f"[{{start_step = 4, {setting.replace('ROOT', str(tmp_path))}}}]"
    message = refusal(tmp_path, "--training.global_batch_size 8", ["--training.stages", stage])
    assert "step 4" in message and cause in message and not metrics(tmp_path)


@pytest.mark.parametrize(
    ("tables", "batch", "message"),
    [
        ("[{seq_len = 8}]", 8, "start_step is missing in stage 1"),
        ("[{start_step = 2, seqlen = 8}]", 8, "Did you mean training.stages.seq_len"),
        ("[{start_step = 3}, {start_step = 3}]", 8, "after the one before"),
        ("[{start_step = 3}]", -1, "needs training.steps and training.global_batch_size"),
    ],
)
def test_mistakes_in_the_tables_are_named(tables, batch, message):
    with pytest.raises(UserError, match=message):
        parse_config(
            ["--training.steps=9", f"--training.global_batch_size={batch}", "--training.stages", tables]
        )


def test_a_stages_sources_take_the_defaults_of_the_data_section():
    flags = ["--training.steps=9", "--training.global_batch_size=8", "--data.text_column=body"]
    config = parse_config([*flags, "--training.stages", "[{start-step = 2, mix = [{dataset = 'a'}]}]"])
    assert [source.text_column for source in config.training.stages[0].mix] == ["body"]
