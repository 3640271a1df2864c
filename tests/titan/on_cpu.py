"""Runs torchtitan 0.2.2's real Trainer on gloo. It assumes an accelerator, so device queries get stand-ins.

`torchrun -m tests.titan.on_cpu FLAGS` takes torchtitan's own flags. Tests call `run_forked`, whose jobs share
one import, since that takes longer than they do.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from tests.support.forked import free_port, wait_for

vars(torch.cpu).update(
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)
with patch("torch._utils._get_available_device_type", lambda: "cpu"):
    from torchtitan import train
    from torchtitan.models import llama3

train.utils.get_peak_flops = lambda _: 1e12
train.dist_utils.set_pg_timeouts = lambda **_: None
train.time = SimpleNamespace(perf_counter=train.time.perf_counter, sleep=lambda _: None)
llama3.llama3_args["small"] = llama3.TransformerModelArgs(
    dim=64, n_layers=2, n_heads=4, n_kv_heads=2, vocab_size=2048, multiple_of=32, rope_theta=500000
)


class GlooTrainer(train.Trainer):
    def train(self):
        for module in self.model_parts[0].modules():
            if isinstance(module, FSDPModule):  # gloo has no pre-multiplied sum
                module.set_force_sum_reduction_for_comms(True)
        super().train()


def run_forked(folder):
    """Reads `jobs.json`, a list of `[ranks, {name: argv}]`, and writes each job's metrics to `NAME.json`."""
    for ranks, argvs in json.loads(Path(folder, "jobs.json").read_text()):
        jobs = {name: train.ConfigManager().parse_args(argv) for name, argv in argvs.items()}
        os.environ.update(WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        fork = multiprocessing.get_context("fork").Process
        processes = [fork(target=_rank, args=(rank, jobs, folder), daemon=True) for rank in range(ranks)]
        for process in processes:
            process.start()
        if wait_for(processes, 200) != [0] * ranks:
            sys.exit(1)


def _rank(rank, jobs, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    train.init_logger()
    for name, config in jobs.items():
        logged = _job(config)
        if rank == 0:
            Path(folder, f"{name}.json").write_text(json.dumps(logged))
        dist.barrier()


def _job(config):
    trainer, logged = GlooTrainer(config), {}

    def log(metrics, step):
        for key, value in metrics.items():
            logged.setdefault(key.removeprefix("loss_metrics/global_avg_"), []).append(value)

    trainer.metrics_processor.logger.log = log
    trainer.train()
    trainer.close()
    return logged


if __name__ == "__main__":
    train.main(GlooTrainer)
