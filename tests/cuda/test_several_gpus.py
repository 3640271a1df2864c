"""NCCL, on real GPUs."""

import os

import pytest
import torch

from tests.training.launch import PATIENCE, metrics, spawn, torchrun

JOB = """--training.global_batch_size 8 --training.local_batch_size 2 --lr_scheduler.total_steps 6
    --checkpoint.enable --checkpoint.async_mode async --checkpoint.interval 1"""


def train_on_gpus(folder, gpus, *flags):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    command = torchrun(folder, JOB, *flags, options=f"--standalone --nproc_per_node={gpus}")
    folder.mkdir(exist_ok=True)
    process = spawn(command, log := folder / "log", CUDA_VISIBLE_DEVICES=visible)
    try:
        assert process.wait(PATIENCE) == 0 and f"{gpus} cuda rank" in log.read_text(), log.read_text()
    finally:
        process.terminate()
    return {key: [line[key] for line in metrics(folder)] for key in ("targets", "loss", "grad_norm")}


@pytest.mark.gpu
@pytest.mark.parametrize("degree", ["data_parallel_shard", "data_parallel_replicate", "context_parallel"])
def test_two_gpus_and_a_resume_on_one_give_the_steps_of_one(tmp_path, degree):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    alone = train_on_gpus(tmp_path / "one", 1)
    train_on_gpus(tmp_path / "two", 2, f"--parallelism.{degree}_degree 2 --training.steps 4")
    resumed = train_on_gpus(tmp_path / "two", 1)
    assert resumed["targets"] == alone["targets"] and len(alone["targets"]) == 6
    for key in ("loss", "grad_norm"):
        assert resumed[key] == pytest.approx(alone[key], rel=0.05)
