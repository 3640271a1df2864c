"""The entry point as users start it: under the real torchrun, and through the launch scripts."""

import os
import signal
import sys

import pytest
import torch

from tests.support.forked import free_port
from tests.training import launch
from tests.training.launch import PATIENCE, ROOT, Run, differing, flags_for, metrics, spawn, torchrun, train
from torchtitan_packing import UserError
from torchtitan_packing.training import launch as launcher
from torchtitan_packing.training.distributed.ranks import local_device

JOB = "--checkpoint.enable --training.steps 30 --training.global_batch_size 4 --training.local_batch_size 2"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), JOB, ranks=2)


def ended(folder, *jobs):
    """`jobs` are pairs of a process and its log."""
    try:
        statuses = [process.wait(PATIENCE) for process, _ in jobs]
    finally:
        for process, _ in jobs:
            process.terminate()
    return Run(folder, statuses, "".join(log.read_text() for _, log in jobs), metrics(folder))


def test_sigterm_to_torchrun_saves_and_the_script_resumes_bit_for_bit(tmp_path, unbroken, python):
    log = tmp_path / "log"
    # Steps without end, so that the signal cannot come too late; the schedule is the unbroken run's.
    process = spawn(
        torchrun(tmp_path, [*JOB.split(), "--training.steps=9999", "--lr_scheduler.total_steps=30"]), log
    )
    try:
        launch.wait_for_text(log, "step:  2")
    finally:
        process.send_signal(signal.SIGTERM)
    stopped = ended(tmp_path, (process, log))
    last = stopped.lines[-1]["step"]
    assert stopped.saved == [f"step-{last}"] and f"Told to stop after step {last}" in stopped.output

    script = [ROOT / "scripts/run_train.sh", *flags_for(tmp_path, [JOB, "--validation.no_enable"])]
    demo = str(ROOT / "torchtitan_packing/assets/demo.toml")
    process = spawn(script, log, NGPU="2", LOG_RANK="0,1", CONFIG_FILE=demo, PYTHON_EXEC=python)
    run = ended(tmp_path, (process, log))
    assert run.statuses == [0] and "[rank1]" in run.output and "on 2 cpu rank(s)" in run.output, run.output
    assert run.exact == unbroken.exact and not differing(run.tensors(30), unbroken.tensors(30))


@pytest.mark.parametrize("rows", [4, 1])
def test_one_rank_gives_the_losses_of_two(tmp_path, unbroken, rows):
    run = train(tmp_path, JOB, f"--training.local_batch_size {rows}")
    assert run.column("targets") == unbroken.column("targets")
    assert run.column("loss") == pytest.approx(unbroken.column("loss"), abs=1e-4)


def test_the_script_ends_a_mistake_with_one_message(tmp_path):
    log = tmp_path / "log"
    run = ended(
        tmp_path, (spawn([ROOT / "scripts/run_train.sh"], log, NGPU="2", CONFIG_FILE="absent.toml"), log)
    )
    assert run.statuses == [1] and "absent.toml cannot be read" in launch.only_error(run.output)


def test_two_nodes_train_with_hsdp_and_resume(tmp_path, unbroken, python):
    flags = f"{JOB} --parallelism.data_parallel_replicate_degree 2 --lr_scheduler.total_steps 30"
    flags += " --training.local_batch_size 1"
    train(tmp_path, flags, "--training.steps 2", ranks=4)
    options = (
        f"--nnodes=2 --nproc_per_node=2 --master_addr=127.0.0.1 --master_port={free_port()} --node_rank="
    )
    logs = [tmp_path / f"node{node}.log" for node in range(2)]
    commands = [
        torchrun(tmp_path, flags, "--training.steps 4", python=python, options=f"{options}{node}")
        for node in range(2)
    ]
    run = ended(tmp_path, *((spawn(command, log), log) for command, log in zip(commands, logs)))
    assert run.statuses == [0, 0] and "after step 2" in run.output and run.saved == ["step-2", "step-4"], (
        run.output
    )
    assert run.column("loss") == pytest.approx(unbroken.column("loss")[:4], abs=1e-4)


# Stand-ins for Slurm's commands, on one node. `step` holds the process id of the job's step.
SLURM = {
    "srun": 'shift; echo $$ > "$JOB/step"; exec ${STEP:-"$@"}',
    "scancel": 'test "$1" = --signal=TERM && kill -TERM "$(cat "$JOB/step")"',
    "scontrol": """case "$1 $2" in
        "show hostnames") echo localhost; echo other;;
        "show job") echo "PreemptEligibleTime=2026-01-01T00:00:00 PreemptTime=$PREEMPTED";;
        "show partition") echo "PartitionName=gpu $PARTITION State=UP";;
        "requeue 7") touch "$JOB/requeued";;
    esac""",
}


def submit(folder, **variables):
    for name, body in SLURM.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    job = {f"SLURM_{name}": "1" for name in ("JOB_NODELIST", "JOB_NUM_NODES", "CPUS_PER_TASK")}
    job |= {"SLURM_JOB_ID": "7", "JOB": str(folder), "PATH": f"{folder}:{os.environ['PATH']}"}
    command = [
        "bash",
        "scripts/train.slurm",
        *flags_for(folder, ["--training.steps 9999 --checkpoint.enable"]),
    ]
    log = folder / "log"
    return spawn(command, log, NGPU="1", RDZV_PORT=str(free_port()), **job | variables), log


def test_a_slurm_job_saves_and_is_requeued_before_its_time_limit(tmp_path):
    assert "#SBATCH --signal=B:USR1@600" in (ROOT / "scripts/train.slurm").read_text()
    process, log = submit(tmp_path)
    try:
        launch.wait_for_text(log, "step:  2")
    finally:
        process.send_signal(signal.SIGUSR1)
    run = ended(tmp_path, (process, log))
    assert run.statuses == [0] and "Traceback" not in run.output, run.output
    assert run.saved == [f"step-{run.lines[-1]['step']}"] and (tmp_path / "requeued").exists()


@pytest.mark.parametrize(
    ("status", "preempted", "requeued"),
    [(143, "2026-01-01T09:00:00", True), (143, "None", False), (1, "None", False), (0, "2026-01-01", False)],
    ids=["preempted", "stopped by its user", "failed", "finished"],
)
def test_of_the_other_slurm_jobs_only_a_preempted_one_is_requeued(tmp_path, status, preempted, requeued):
    (tmp_path / "exit").write_text(f"exit {status}")
    run = ended(tmp_path, submit(tmp_path, STEP=f"sh {tmp_path}/exit", PREEMPTED=preempted))
    assert (tmp_path / "requeued").exists() == requeued and run.statuses == [0 if requeued else status]


def test_a_preemption_that_signals_the_batch_script_too_waits_for_the_save(tmp_path):
    (tmp_path / "save").write_text(f"echo began; sleep 1; touch {tmp_path}/saved; exit 143")
    process, log = submit(tmp_path, STEP=f"sh {tmp_path}/save", PREEMPTED="2026-01-01T09:00:00")
    launch.wait_for_text(log, "began")
    process.terminate()
    assert ended(tmp_path, (process, log)).statuses == [0]
    assert (tmp_path / "saved").exists() and (tmp_path / "requeued").exists()


OLD_TORCHRUN = """
import sys
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import PContext
from torch.distributed.launcher import LaunchConfig
from torchtitan_packing.training import launch

if hasattr(LaunchConfig, "shutdown_timeout"):
    del LaunchConfig.shutdown_timeout
LocalElasticAgent._shutdown = lambda self, signal=None, **_: self._pcontext.close(signal)
PContext.close.__defaults__ = (None, 0)  # in place of 30 seconds
sys.exit(launch.main(sys.argv[1:]))
"""


def test_ranks_have_time_to_save_though_torchrun_has_no_setting_for_it(tmp_path):
    rank = f"trap 'sleep 0.5; touch {tmp_path}/saved; exit' TERM; sleep 0.5; kill $PPID; sleep 60 & wait"
    command = [sys.executable, "-c", OLD_TORCHRUN, "--standalone", "--no-python", "sh", "-c", rank]
    run = ended(tmp_path, (spawn(command, tmp_path / "log"), tmp_path / "log"))
    assert run.statuses == [128 + signal.SIGTERM] and (tmp_path / "saved").exists(), run.output


@pytest.mark.parametrize(
    ("partition", "is_told"),
    [
        ("GraceTime=0 PreemptMode=REQUEUE", True),
        ("GraceTime=120 PreemptMode=REQUEUE", False),
        ("GraceTime=0 PreemptMode=OFF", False),
    ],
)
def test_a_slurm_job_says_when_a_preemption_would_leave_no_time_to_save(tmp_path, partition, is_told):
    run = ended(tmp_path, submit(tmp_path, STEP="true", PARTITION=partition, SLURM_JOB_PARTITION="gpu"))
    assert run.statuses == [0] and ("GraceTime" in run.output) == is_told


@pytest.mark.parametrize("own", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_ranks_get_expandable_segments_unless_the_user_has_set_the_allocator(monkeypatch, own):
    variables = {own: "max_split_size_mb:64"} if own else {}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(launcher.run, "main", lambda argv: None)
    launcher.main([])
    settings = [value for name, value in variables.items() if name.endswith("ALLOC_CONF")]
    assert settings == ["max_split_size_mb:64" if own else "expandable_segments:True"]


def test_gpus_whose_driver_is_too_old_are_not_passed_over_for_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.raises(UserError, match="8 GPUs.*driver.*CUDA_VISIBLE_DEVICES="):
        local_device()


@pytest.mark.gpu
@pytest.mark.parametrize("attn_type", ["flex", "varlen", "sdpa"])
def test_a_gpu_trains_saves_in_the_background_and_resumes(tmp_path, unbroken, attn_type):
    flags = f"""{JOB} --model.attn_type {attn_type} --lr_scheduler.total_steps 30 --training.dataloader.pin_memory
        --checkpoint.async_mode async_with_pinned_mem --checkpoint.interval 2 --validation.enable
        --profiling.enable_memory_snapshot --profiling.profile_freq 6"""
    log, visible = tmp_path / "log", os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    for steps in (3, 6):
        command = torchrun(
            tmp_path, flags, f"--training.steps {steps}", options="--standalone --nproc_per_node=1"
        )
        run = ended(tmp_path, (spawn(command, log, CUDA_VISIBLE_DEVICES=visible), log))
        assert run.statuses == [0] and "1 cuda rank" in run.output, run.output
    assert run.column("targets") == unbroken.column("targets")[:6]
    assert run.column("loss")[-1] < run.column("loss")[0]
    assert (tmp_path / "memory_snapshot/iteration_6/rank0_memory_snapshot.pickle").exists()
