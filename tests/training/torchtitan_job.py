"""Three steps and a checkpoint on two ranks, by torchtitan's own classes."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpoint import CheckpointManager
from torchtitan.components.lr_scheduler import build_lr_schedulers
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.components.tokenizer import HuggingFaceTokenizer
from torchtitan.config import JobConfig
from torchtitan.hf_datasets.text_datasets import build_text_dataloader
from torchtitan.models.llama3 import Transformer, TransformerModelArgs


class TrainState:
    def state_dict(self):
        return {"step": 3, "ntokens_seen": 3 * 2 * 32}

    def load_state_dict(self, state):
        raise NotImplementedError


def main(rank, folder, data, tokenizer):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    config = JobConfig()
    config.training.dataset_path, config.training.seq_len, config.training.local_batch_size = data, 32, 2
    config.lr_scheduler.warmup_steps, config.checkpoint.enable, config.checkpoint.interval = 5, True, 3
    shape = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 2048, "multiple_of": 32}
    torch.manual_seed(0)
    model = Transformer(TransformerModelArgs(**shape, rope_theta=500000, max_seq_len=32))
    with torch.no_grad():
        model.init_weights()
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizers = OptimizersContainer([model], torch.optim.AdamW, {"lr": 3e-3, "betas": (0.9, 0.95)})
    schedulers = build_lr_schedulers(optimizers, config.lr_scheduler, 6)
    loader = build_text_dataloader(
        dist.get_world_size(), dist.get_rank(), HuggingFaceTokenizer(tokenizer), config
    )
    for _, (inputs, labels) in zip(range(3), loader):
        optimizers.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs["input"]).flatten(0, 1), labels.flatten()).backward()
        optimizers.step()
        schedulers.step()
    states = {"train_state": TrainState()}
    manager = CheckpointManager(
        loader, [model], optimizers, schedulers, states, config.checkpoint, None, folder
    )
    manager.save(3)
    manager.close()
    Path(folder, "next_lr").write_text(repr(schedulers.schedulers[0].get_last_lr()[0]))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, sys.argv[1:], nprocs=2, start_method="fork")
