"""Saves, logs, takeovers and loads, against a bucket that fails and counts its requests."""

import pkgutil
import shutil
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from tests.bucket import s3_server, use
from tests.support.forked import start_ranks, wait_for
from tests.training.launch import PATIENCE, attempt, flags_for, metrics, start, train, wait_for_text
from torchtitan_packing import storage
from torchtitan_packing.cli.main import main
from torchtitan_packing.storage import StorageError, as_path, files_under, names_in
from torchtitan_packing.training import job, trainer
from torchtitan_packing.training.checkpoint import folder as files

JOB = """--checkpoint.enable --checkpoint.interval 2 --lr_scheduler.total_steps 12 --model.n_layers 1
    --training.global_batch_size 4 --training.steps 4"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), JOB, "--training.steps 6", ranks=2)


@pytest.fixture(scope="module")
def server():
    with s3_server(retry_seconds=0.1) as server:
        yield server


@pytest.fixture
def s3(server):
    server.faults.clear()
    server.latency = 0
    server.run = as_path(server.new_bucket()) / "run"
    return server


def prepared(environment, prepare):
    use(environment)
    if prepare:
        prepare()


def launch(s3, *flags, ranks=1, prepare=None):
    log = Path(f"{time.monotonic_ns()}.log").resolve()
    log.touch()
    words = flags_for(s3.run, [JOB, *flags])
    return start_ranks(words, ranks, log, partial(prepared, s3.environment, prepare)), log


def run(s3, *flags, status=0, **options):
    processes, log = launch(s3, *flags, **options)
    assert set(wait_for(processes, PATIENCE)) == {status}, log.read_text()
    return log.read_text()


def upload(folder, target):
    for name in files_under(folder):
        storage.upload(folder / name, target / name)


def assert_is_unbroken(s3, unbroken, steps):
    losses = [line["loss"] for line in metrics(s3.run)]
    assert losses == pytest.approx(unbroken.column("loss")[:steps], abs=1e-4)


@pytest.mark.parametrize(("mode", "ranks"), [("disabled", 2), ("async", 1)])
def test_a_save_that_fails_is_repeated_from_memory(s3, unbroken, mode, ranks):
    # One failure more than a request's own retries outlast.
    shard = s3.fail(lambda call: call.method == "PUT" and call.path.endswith("step-2/__0_0.distcp"), 403, 3)
    lost = s3.fail(lambda call: call.method == "PUT" and call.path.endswith("step-2/SHA256SUMS"), "lost", 1)
    s3.fail(lambda call: call.method == "DELETE" and call.path.endswith("step-4.unfinished"), 403)
    run(s3, f"--checkpoint.async_mode {mode}", ranks=ranks)
    found = files.checkpoints(s3.run / "checkpoint")
    assert (shard.hits, lost.hits) == (3, 1) and list(found) == [2, 4]
    assert not any(map(files.damage, found.values())) and files.SET_ASIDE not in names_in(
        s3.run / "checkpoint"
    )
    assert_is_unbroken(s3, unbroken, 4)


def test_logs_that_cannot_be_uploaded_cost_no_checkpoint_and_no_other_log(s3, unbroken):
    s3.fail(lambda call: call.is_write and call.path.endswith(("/train.log", "/job_config.json")), 403)
    assert "train.log" in run(s3)
    assert list(files.checkpoints(s3.run / "checkpoint")) == [2, 4]
    assert_is_unbroken(s3, unbroken, 4)


def write_events_only_on_closing():
    """As the writer's thread does with those that are still in its queue."""
    from torch.utils.tensorboard import SummaryWriter

    add, close, queued = SummaryWriter.add_scalar, SummaryWriter.close, []
    SummaryWriter.add_scalar = lambda *arguments: queued.append(arguments)
    SummaryWriter.close = lambda writer: ([add(*arguments) for arguments in queued], close(writer))


def test_the_last_events_of_a_chart_reach_the_bucket(s3):
    run(s3, "--metrics.enable_tensorboard --training.steps 1", prepare=write_events_only_on_closing)
    [events] = [name for name in files_under(s3.run) if "tfevents" in name]
    assert b"grad_norm" in (s3.run / events).read_bytes()


def test_an_old_checkpoint_that_cannot_be_deleted_costs_no_new_one(s3):
    s3.fail(lambda call: call.method == "DELETE" and call.path.endswith("step-1/.metadata"), 403)
    s3.fail(lambda call: call.method == "DELETE" and call.path.endswith("step-3.unfinished"), 403)
    assert "Could not delete" in run(s3, "--checkpoint.interval 1 --checkpoint.keep_latest_k 2")
    assert list(files.checkpoints(s3.run / "checkpoint")) == [3, 4]


def test_the_best_checkpoint_outlives_a_resume(s3, capsys):
    flags = """--validation.enable --validation.steps 1 --validation.freq 1 --checkpoint.keep_best
        --checkpoint.keep_latest_k 1 --checkpoint.async_mode async"""
    run(s3, flags, "--training.steps 2")
    run(s3, flags, "--optimizer.lr 0")  # The later steps only tie with step 2.
    assert list(files.checkpoints(s3.run / "checkpoint")) == [2, 4]
    assert main(["export", "--job.dump_folder", str(s3.run), "--step", "best", "--output", "hf"]) == 0
    assert "step-2 to hf" in capsys.readouterr().out


def test_an_unreadable_state_is_not_taken_for_a_missing_one(s3, unbroken):
    upload(unbroken.folder / "checkpoint/step-2", s3.run / "checkpoint/step-2")
    s3.fail(lambda call: call.path.endswith("/state.json"), 403)
    with pytest.raises(StorageError):
        files.saved_states(s3.run / "checkpoint")


def fail_the_probe():
    job.probe_isolation = lambda *_: Path("absent").read_text()


@pytest.mark.parametrize(
    ("flags", "prepare"),
    [("--model.n_layers 2", None), ("", fail_the_probe)],
    ids=["another model", "the probe"],
)
def test_a_job_that_is_refused_while_it_loads_writes_nothing(s3, unbroken, flags, prepare):
    upload(unbroken.folder / "checkpoint/step-2", s3.run / "checkpoint/step-2")
    s3.reset_counts()
    run(s3, flags, status=1, prepare=prepare)
    assert not [call for call in s3.log if call.is_write]


def pause_before(target, file):
    function = pkgutil.resolve_name(target)

    def paused(*args):
        print("paused", flush=True)
        while not file.exists():
            time.sleep(0.01)
        return function(*args)

    mock.patch(target, paused).start()


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_job_goes_on_from_what_the_running_one_saves_while_it_loads(s3, unbroken, tmp_path, has_saved):
    if has_saved:
        upload(unbroken.folder / "checkpoint/step-2", s3.run / "checkpoint/step-2")
    pause = partial(pause_before, f"{job.__name__}.rehearse", tmp_path / "go")
    processes, log = launch(s3, "--training.steps 6", prepare=pause)
    try:
        wait_for_text(log, "paused")
        upload(unbroken.folder / "checkpoint/step-4", s3.run / "checkpoint/step-4")
        storage.upload(unbroken.folder / "metrics.jsonl", s3.run / "metrics.jsonl")
    finally:
        (tmp_path / "go").touch()
    assert wait_for(processes, PATIENCE) == [0] and "step-4, after step 4" in log.read_text()
    assert files.SET_ASIDE not in names_in(s3.run / "checkpoint")
    assert_is_unbroken(s3, unbroken, 6)


def test_a_job_whose_step_to_skip_is_trained_while_it_loads_writes_nothing(s3, unbroken, tmp_path):
    upload(unbroken.folder / "checkpoint/step-2", s3.run / "checkpoint/step-2")
    pause = partial(pause_before, f"{job.__name__}.rehearse", tmp_path / "go")
    processes, log = launch(s3, "--training.steps 6 --training.skip_data_steps 3", prepare=pause)
    try:
        wait_for_text(log, "paused")
        upload(unbroken.folder / "checkpoint/step-4", s3.run / "checkpoint/step-4")
        s3.reset_counts()
    finally:
        (tmp_path / "go").touch()
    assert wait_for(processes, PATIENCE) == [1] and "skip_data_steps names step 3" in log.read_text()
    assert not [call for call in s3.log if call.is_write]


def test_a_job_with_too_few_steps_does_not_take_a_run_over_to_validate_it(s3, unbroken):
    upload(unbroken.folder / "checkpoint/step-4", s3.run / "checkpoint/step-4")
    storage.upload(unbroken.folder / "job_config.json", s3.run / "job_config.json")
    s3.reset_counts()
    assert "Nothing was trained" in run(s3, "--training.steps 3 --validation.enable --validation.steps 1")
    assert not [call for call in s3.log if call.is_write]


def test_refused_jobs_change_no_file_of_a_local_run(tmp_path):
    def contents():
        kept = (
            name for name in files_under(tmp_path / "run") if not name[0].isdigit()
        )  # not the tests' logs
        return {name: (tmp_path / "run" / name).read_bytes() for name in kept}

    pause = partial(pause_before, f"{trainer.__name__}.Trainer._save", tmp_path / "go")
    processes, log = start(tmp_path / "run", JOB, prepare=pause)
    try:
        wait_for_text(log, "paused")
        before = contents()
        for flags in ("--training.dataset typo.jsonl", ""):
            assert attempt(tmp_path / "run", JOB, flags).statuses == [1]
        assert contents() == before
    finally:
        (tmp_path / "go").touch()
    assert wait_for(processes, PATIENCE) == [0]


class Overlap:
    """Counts the most requests for shards that were under way at once."""

    def __init__(self, s3, monkeypatch):
        self.now = self.most = 0
        lock, serve = threading.Lock(), type(s3).__call__

        def counted(server, environ, start_response):
            if not environ["PATH_INFO"].endswith(".distcp"):
                return serve(server, environ, start_response)
            with lock:
                self.now += 1
                self.most = max(self.most, self.now)
            time.sleep(0.01)
            with lock:
                self.now -= 1
            return serve(server, environ, start_response)

        monkeypatch.setattr(type(s3), "__call__", counted)


def requests_by_file(s3):
    return Counter((call.method, call.path.rpartition("/")[2]) for call in s3.log if "step-2/" in call.path)


def test_each_rank_reads_the_index_once_and_its_shards_in_parallel(s3, unbroken, monkeypatch):
    upload(unbroken.folder / "checkpoint/step-2", s3.run / "checkpoint/step-2")
    overlap = Overlap(s3, monkeypatch)
    s3.reset_counts()
    output = run(s3, "--training.steps 3", ranks=2)
    assert f"loss: {unbroken.column('loss')[2]:8.5f}" in output
    assert requests_by_file(s3)["GET", ".metadata"] == 2 + 1  # One rank checks its checksum.
    assert overlap.most > 2


def test_an_export_takes_one_request_for_each_shard_of_a_weight(s3, unbroken, monkeypatch):
    upload(unbroken.folder / "checkpoint/step-2", s3.run / "checkpoint/step-2")
    shutil.copytree(unbroken.folder / "checkpoint/step-2", "local/checkpoint/step-2")
    overlap = Overlap(s3, monkeypatch)
    s3.reset_counts()
    assert main(["export", "--job.dump_folder", str(s3.run), "--output", "remote"]) == 0
    assert main(["export", "--job.dump_folder", "local", "--output", "near"]) == 0
    assert Path("remote/model.safetensors").read_bytes() == Path("near/model.safetensors").read_bytes()
    weights = [name for name in unbroken.tensors(2) if name.endswith(".weight")]
    requests = requests_by_file(s3)
    assert requests["GET", ".metadata"] == 1 + 1 and overlap.most == 2
    assert requests["GET", "__1_0.distcp"] + requests["HEAD", "__1_0.distcp"] <= len(weights) + 2
