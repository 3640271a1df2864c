"""Whatever ends a run, it first saves its weights if they are sound, and the resume is the unbroken run."""

import os
import resource
import signal
import sys
import time
from datetime import timedelta
from functools import partial
from itertools import count
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.forked import wait_for
from tests.training.launch import (
    attempt,
    differing,
    documents,
    only_error,
    start,
    train,
    wait_for_text,
    write_records,
)
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.layers import RotaryEmbedding
from torchtitan_packing.training import saving, trainer
from torchtitan_packing.training.checkpoint.folder import read_state
from torchtitan_packing.training.distributed import ranks
from torchtitan_packing.training.validation import Validator

JOB = """--checkpoint.enable --model.n_layers 1 --training.local_batch_size 2 --training.global_batch_size 4
    --packing.order stream --packing.lanes 2 --validation.enable --validation.steps 2 --validation.freq 3
    --training.stages [{start_step=4,seq_len=16,global_batch_size=8}] --training.steps 5"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), JOB, "--checkpoint.interval 1", ranks=2)


def on_rank_1(owner, name, after_step, action):
    """Rank 1 does `action` at its calls of `owner.name`, once it has trained `after_step`."""
    after, function, steps = trainer.Trainer._after_step, getattr(owner, name), []

    def disturbed(*args, **options):
        if after_step in steps and os.environ.get("RANK", "1") == "1":
            action()
        return function(*args, **options)

    trainer.Trainer._after_step = lambda self, step: (steps.append(step), after(self, step))
    setattr(owner, name, disturbed)


def throw(error):
    raise error


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


FAILURES = {
    "an unreadable source": (StepLoader, "__next__", 2, OSError("it broke")),
    "a bug in a transform": (StepLoader, "__next__", 2, KeyError("it broke")),
    "inside a forward pass": (RotaryEmbedding, "forward", 2, RuntimeError("it broke")),
    "inside a validation": (RotaryEmbedding, "forward", 3, RuntimeError("it broke")),
    "opening a stage": (StepLoader, "prepare", 3, UserError("it broke")),
    "a stage's first step": (trainer.Trainer, "_train_step", 3, RuntimeError("it broke")),
}


def assert_saved_as(run, unbroken, step):
    assert run.saved == [f"step-{step}"], run.output
    assert not differing(run.tensors(step), unbroken.tensors(step))
    ours, theirs = (read_state(each.folder / f"checkpoint/step-{step}") for each in (run, unbroken))
    assert ours == theirs


@pytest.mark.parametrize("case", FAILURES)
def test_an_error_on_one_rank_makes_all_save_the_last_whole_step(tmp_path, unbroken, case):
    owner, name, step, error = FAILURES[case]
    run = attempt(
        tmp_path, JOB, ranks=2, prepare=partial(on_rank_1, owner, name, step, partial(throw, error))
    )
    assert run.statuses == [1, 1] and "it broke" in run.output, run.output
    assert_saved_as(run, unbroken, step)


def run_out_of_memory_once():
    errors = [RuntimeError("it broke")]
    on_rank_1(saving, "optimizer_tensors", 2, lambda: errors and throw(errors.pop()))


def test_an_error_on_one_rank_as_a_save_begins_does_not_cost_that_save(tmp_path, unbroken):
    flags = "--checkpoint.interval 2 --checkpoint.async_mode async"
    run = attempt(tmp_path, JOB, flags, ranks=2, prepare=run_out_of_memory_once)
    assert run.statuses == [1, 1] and "it broke" in run.output, run.output
    assert_saved_as(run, unbroken, 2)


def test_a_signal_while_a_later_stage_tokenizes_saves_at_once(tmp_path, unbroken):
    slowly = partial(on_rank_1, StepLoader, "prepare", 3, tokenize_for_long_after_a_signal)
    processes, log = start(tmp_path, JOB, "--validation.freq 9", ranks=2, prepare=slowly)
    assert wait_for(processes, 60) == [0, 0], log.read_text()
    assert read_state(tmp_path / "checkpoint/step-3") == read_state(unbroken.folder / "checkpoint/step-3")


def tokenize_for_long_after_a_signal():
    terminate()
    time.sleep(300)


def test_half_an_optimizer_step_is_not_saved(tmp_path):
    failing = partial(on_rank_1, torch.optim.AdamW, "step", 1, partial(throw, RuntimeError("it broke")))
    run = attempt(tmp_path, JOB, ranks=2, prepare=failing)
    assert run.statuses == [1, 1] and "it broke" in run.output and not list(tmp_path.glob("checkpoint/*"))


def overflow_in_step_2():
    train_step = trainer.Trainer._train_step

    def overflowing(self, step, *rest):
        figures = train_step(self, step, *rest)
        if step == 2 and self.ranks.rank == 1:
            next(self.parts.model.parameters()).detach().to_local()[-1] = torch.inf  # a token that is unused
        return figures

    trainer.Trainer._train_step = overflowing


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    run = attempt(tmp_path, JOB, "--checkpoint.interval 1", ranks=2, prepare=overflow_in_step_2)
    assert run.saved == ["step-1"] and "not finite" in only_error(run.output)


def test_a_broken_record_in_mid_run_is_reported_after_a_save(tmp_path):
    data = write_records(tmp_path / "data.jsonl", documents(9000))
    lines = data.read_text().splitlines(keepends=True)
    data.write_text("".join([*lines[:8000], "x" + lines[8000][1:], *lines[8001:]]))
    flags = f"""--checkpoint.enable --model.n_layers 1 --model.dim 16 --training.dataset {data}
        --packing.order stream --packing.lanes 1 --training.steps 99
        --training.global_batch_size 256 --training.local_batch_size 256"""
    run = attempt(tmp_path, flags)
    assert "data.jsonl" in only_error(run.output) and run.saved == [f"step-{run.lines[-1]['step']}"]


def fill_the_log_disk_after_step_2():
    after_step = trainer.Trainer._after_step

    def filling(self, step):
        after_step(self, step)
        if step == 2:
            (self.plan.dump.local / "metrics.jsonl").unlink()
            (self.plan.dump.local / "metrics.jsonl").symlink_to("/dev/full")

    trainer.Trainer._after_step = filling


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_log_disk_is_reported_after_a_save(tmp_path):
    processes, log = start(tmp_path, "--checkpoint.enable", prepare=fill_the_log_disk_after_step_2)
    assert wait_for(processes, 120) == [1] and "No space left" in only_error(log.read_text())
    assert os.listdir(tmp_path / "checkpoint") == ["step-3"]


def break_the_charts():
    from torch.utils.tensorboard import SummaryWriter

    SummaryWriter.add_scalar = SummaryWriter.close = lambda *_: throw(OSError("it broke"))
    run = mock.Mock(**{"log.side_effect": BrokenPipeError(), "finish.side_effect": TimeoutError()})
    sys.modules["wandb"] = mock.Mock(init=lambda **_: run)


def test_a_chart_that_fails_does_not_end_the_run(tmp_path):
    flags = "--checkpoint.enable --metrics.enable_tensorboard --metrics.enable_wandb --model.n_layers 1"
    run = train(tmp_path, flags, prepare=break_the_charts)
    assert run.saved == ["step-6"] and len(run.lines) == 6
    assert run.output.count("Warning: TensorBoard") == run.output.count("Warning: wandb") == 1


def test_a_signal_in_a_validation_exports_nothing_and_the_resume_validates(tmp_path, unbroken):
    flags = f"{JOB} --checkpoint.last_save_in_hf"
    stopped = train(tmp_path, flags, ranks=2, prepare=partial(on_rank_1, Validator, "score", 3, terminate))
    assert_saved_as(stopped, unbroken, 3)
    assert len(stopped.column("val_loss")) == 1 and not list(tmp_path.glob("checkpoint/*/hf"))
    assert train(tmp_path, flags, ranks=2).exact == unbroken.exact
    assert (tmp_path / "checkpoint/step-5/hf/config.json").exists()


def test_a_run_whose_last_validation_is_cut_short_is_not_complete(tmp_path):
    flags = f"{JOB} --validation.freq 9"
    stopped = train(tmp_path, flags, ranks=2, prepare=partial(on_rank_1, Validator, "score", 5, terminate))
    assert "Told to stop before step 5 was validated" in stopped.output and "complete" not in stopped.output
    assert train(tmp_path, flags).lines[-1].keys() >= {"val_loss"}


def tokenize_slowly_on_rank_0(seconds):
    prepare, calls = StepLoader.prepare, count()

    def slowly(loader):
        if dist.get_rank() == 0 and next(calls) == 0:
            print("tokenizing", flush=True)
            time.sleep(seconds)
        prepare(loader)

    StepLoader.prepare = slowly


@pytest.mark.parametrize("rank", [0, 1], ids=["the rank that tokenizes", "a rank that waits"])
def test_a_signal_before_the_first_step_ends_a_rank_at_once(tmp_path, rank):
    processes, log = start(tmp_path, JOB, ranks=2, prepare=partial(tokenize_slowly_on_rank_0, 300))
    try:
        wait_for_text(log, "tokenizing")
        processes[rank].terminate()
        processes[rank].join(15)
    finally:
        statuses = wait_for(processes, 0)
    assert statuses[rank] == 0 and not list(tmp_path.glob("checkpoint/*"))


def start_slowly_with_few_descriptors():
    """Sockets take three descriptors for each peer, and only the start takes longer than a step may wait."""
    ranks.PATIENCE = timedelta(seconds=2)
    tokenize_slowly_on_rank_0(3)
    ranks.set_model_timeout = trainer.Trainer._set_timeouts = lambda *_, **__: None
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 8, hard))


def test_ranks_wait_for_a_slow_machine_and_outgrow_the_usual_limit_of_descriptors(tmp_path):
    flags = "--checkpoint.enable --training.steps 1 --model.n_layers 1"
    assert train(tmp_path, flags, ranks=2, prepare=start_slowly_with_few_descriptors).saved == ["step-1"]
