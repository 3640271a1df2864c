import os
import pty
import signal
import sys
from functools import partial

import pytest
import torch
from torch.distributed.launcher import LaunchConfig

from scripts.bench import chaos
from tests.training.launch import attempt, differing, only_error, train
from torchtitan_packing.training import job, trainer
from torchtitan_packing.training.checkpoint.folder import read_state
from torchtitan_packing.training.distributed.stopping import StopRequest, stopping_signals
from torchtitan_packing.training.forward import Loss

SAVING = "--checkpoint.enable --training.local_batch_size 2"
SIGNALS = [*LaunchConfig.signals_to_handle.split(","), "SIGUSR1"]


def signal_rank_1_in_step_3(number):
    train_step = trainer.Trainer._train_step

    def interrupted(self, step, *rest):
        if step == 3 and self.ranks.rank == 1:
            os.kill(os.getpid(), number)
        return train_step(self, step, *rest)

    trainer.Trainer._train_step = interrupted


def test_a_signal_to_one_rank_makes_all_finish_the_step_and_save_in_full(tmp_path):
    flags = f"{SAVING} --checkpoint.async_mode async_with_pinned_mem --checkpoint.last_save_model_only"
    run = train(tmp_path, flags, ranks=2, prepare=partial(signal_rank_1_in_step_3, signal.SIGINT))
    assert run.column("step") == [1, 2, 3] and run.saved == ["step-3"]
    assert run.tensors(3)["optimizer.state.norm.weight.step"] == 3
    assert read_state(tmp_path / "checkpoint/step-3").data["row"] == 3 * 4  # not the batch drawn for step 4


def lose_the_terminal_in_step_3():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The suite may run under nohup.
    terminal, own_end = pty.openpty()
    sys.stdout = sys.stderr = os.fdopen(own_end, "w")
    train_step = trainer.Trainer._train_step

    def hung_up(self, step, *rest):
        if step == 3:
            os.close(terminal)
            os.kill(os.getpid(), signal.SIGHUP)
        return train_step(self, step, *rest)

    trainer.Trainer._train_step = hung_up


def test_a_dropped_connection_saves_though_nothing_can_be_printed(tmp_path):
    run = attempt(tmp_path, SAVING, prepare=lose_the_terminal_in_step_3)
    assert run.saved == ["step-3"] and "Told to stop after step 3" in (tmp_path / "train.log").read_text()


@pytest.fixture
def handlers():
    before = {number: signal.getsignal(number) for number in map(signal.Signals.__getitem__, SIGNALS)}
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", SIGNALS)
def test_every_signal_that_torchrun_passes_on_is_a_request_to_stop(handlers, monkeypatch, name):
    if name == "SIGUSR1":
        monkeypatch.setenv("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM, SIGUSR1")
    stop = StopRequest()
    stop.listen()
    assert signal.getsignal(signal.Signals[name]) == stop._note
    signal.raise_signal(signal.Signals[name])
    assert stop.is_set()


def test_nohup_is_honoured(handlers):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert stopping_signals() == ["SIGINT", "SIGQUIT", "SIGTERM"]


def test_a_worker_whose_torchrun_is_gone_is_told_to_stop(monkeypatch):
    alone = StopRequest()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    worker = StopRequest()
    assert not worker.is_set()
    monkeypatch.setattr(os, "getppid", lambda: -1)
    assert worker.is_set() and not alone.is_set()


def test_a_rank_that_dies_ends_the_other(tmp_path):
    run = attempt(tmp_path, SAVING, ranks=2, prepare=partial(signal_rank_1_in_step_3, signal.SIGKILL))
    assert run.statuses == [1, -signal.SIGKILL] and "another has died" in only_error(run.output)


def spoil_the_third_pass_on_rank_1(what):
    make_loss, passes = job.make_loss, iter(range(1, 99))

    def spoiled(model, mesh, *options):
        honest = make_loss(model, mesh, *options)

        def loss_of(*batch):
            loss = honest(*batch).total
            if next(passes) != 3 or mesh.dp_rank != 1:
                return Loss(loss)
            # The root of 0 is finite, and its slope is not.
            return Loss(loss + (torch.inf if what == "loss" else (loss - loss.detach()).sqrt()))

        return loss_of

    job.make_loss = spoiled


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_non_finite_step_stops_the_run_and_can_be_skipped(tmp_path, what):
    flags = f"{SAVING} --checkpoint.interval 1"
    run = attempt(tmp_path, flags, ranks=2, prepare=partial(spoil_the_third_pass_on_rank_1, what))
    assert run.statuses == [1, 1] and only_error(run.output).startswith("Step 3 has a non-finite")
    assert run.column("step") == [1, 2] and run.saved == ["step-1", "step-2"]
    run = train(tmp_path, flags, "--training.skip_data_steps 3")
    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    assert differing(run.tensors(3), run.tensors(2)) == ["train_state.step"]


def test_chaos_in_short(capsys):
    assert chaos.main(["--kills", "3"]) == 0
    assert "targets: yes" in capsys.readouterr().out
