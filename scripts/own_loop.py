"""A training loop of your own that takes only the data from us. docs/recipes/own-loop.md goes with it."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader

from torchtitan_packing import (
    Decoder,
    DecoderConfig,
    HuggingFaceTextDataset,
    HuggingFaceTokenizer,
    merge_states,
    post_dataloading_process,
)
from torchtitan_packing.config import parse_config

config = parse_config(sys.argv[1:])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

tokenizer = HuggingFaceTokenizer(config.model.hf_assets_path)
dataset = HuggingFaceTextDataset(
    config.training.dataset,
    None,
    tokenizer,
    config.training.seq_len,
    dp_rank=rank,
    dp_world_size=ranks,
    infinite=False,
    packing=config.packing,
)

model = Decoder(DecoderConfig(dim=64, n_layers=2, n_heads=4, vocab_size=tokenizer.vocab_size))
model.init_weights(seed=0)
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

file, first_epoch, step = Path(config.job.dump_folder, "state.pt"), 0, 0
if file.exists():
    saved = torch.load(file)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    dataset.load_state_dict(saved["data"])
    first_epoch, step = saved["epoch"], saved["step"]


def save(epoch: int) -> None:
    states = [None] * ranks
    dist.all_gather_object(states, dataset.state_dict())
    if rank == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state | {"data": merge_states(states), "epoch": epoch, "step": step}, f"{file}.new")
        Path(f"{file}.new").replace(file)


for epoch in range(first_epoch, config.training.epochs):
    dataset.set_epoch(epoch)
    for input_dict, labels in DataLoader(dataset, config.training.local_batch_size):
        inputs, labels, extra_inputs, extra_kwargs = post_dataloading_process(input_dict, labels, model)
        weights = extra_inputs.pop("loss_weights", labels != -100)
        logits = parallel(inputs, **extra_inputs, **extra_kwargs)
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        loss_sum = (losses * weights.flatten()).sum()
        totals = torch.stack([loss_sum.detach(), weights.sum()])
        dist.all_reduce(totals)
        total_loss, total_weight = totals.tolist()
        # The mean over all ranks' targets. DDP divides the gradients by the ranks, which is undone here.
        (loss_sum * ranks / (total_weight or 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % 10 == 0:
            save(epoch)
            if rank == 0:
                print(f"epoch {epoch}  step {step}  loss {total_loss / (total_weight or 1):.4f}", flush=True)
# DDP holds the process group. If its threads outlive the program, they can abort it as it exits.
del parallel
dist.destroy_process_group()
