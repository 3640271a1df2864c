"""How long ranks wait for the slowest, with rows as they come, balanced and grouped.

The first table is modelled: the FLOPs of Llama 3 8B on the rows that the trainer's loader deals to 8 ranks,
for peps_long at 32,768 tokens. The second checks that model against the measured steps of 2 real ranks.
"""

import os
import statistics
import struct
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from common import parser
from gpt2_data import gpt2_documents

from torchtitan_packing import DecoderSpec, HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.model.decoder.config import FLAVORS
from torchtitan_packing.model.decoder.flops import training_flops
from torchtitan_packing.training.distributed.mesh import build_mesh
from torchtitan_packing.training.distributed.parallelize import build_model
from torchtitan_packing.training.forward import make_loss

SEQ_LEN, RANKS = 32768, 8
SMALL = replace(FLAVORS["tiny"], n_heads=2, vocab_size=1024)
SHRINK = 16  # the measured rows and documents are this much shorter


def write_documents(lengths, prefix):
    """A Megatron pair with these numbers of input tokens. Only lengths matter, so its tokens are a hole."""
    sizes, count = lengths + 1, len(lengths)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1)
    arrays = (
        sizes.astype("<i4"),
        (2 * (sizes.cumsum() - sizes)).astype("<i8"),
        np.arange(count + 1, dtype="<i8"),
    )
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(2 * sizes.sum())
    return prefix.with_suffix(".bin")


def resampled(lengths, tokens):
    draws = np.random.default_rng(0).choice(lengths, 2 * tokens // int(np.mean(lengths)))
    return draws[: np.searchsorted(draws.cumsum(), tokens)]


def ways(global_rows, lanes=1):
    return {
        "as they come": PackingConfig(order="stream", lanes=lanes, balance=False),
        "balanced": PackingConfig(order="stream", lanes=lanes),
        "grouped": PackingConfig(order="stream", lanes=lanes, group_rows=global_rows),
    }


def batches(store, packing, seq_len, rank, ranks, rows, steps):
    tokenizer = HuggingFaceTokenizer("builtin")
    dataset = HuggingFaceTextDataset(store, None, tokenizer, seq_len, rank, ranks, True, packing=packing)
    with closing(StepLoader(dataset, rows)) as loader:
        yield from (step.batches[0] for step in islice(loader, steps))


def slowest_over_mean(costs_RS):
    """The time of all steps, over what it would be if each step's work were spread evenly."""
    return costs_RS.max(0).sum() / costs_RS.mean(0).sum()


def modelled(store, packing, rows, steps):
    def flops(rank):
        own = batches(store, packing, SEQ_LEN, rank, RANKS, rows, steps)
        lengths = (batch["seq_lens"].numpy() for batch, _ in own)  # nearly all zeros, and slow to check
        return [training_flops(FLAVORS["8B"], torch.from_numpy(n[:, : (n != 0).sum()])) for n in lengths]

    return slowest_over_mean(np.array([flops(rank) for rank in range(RANKS)]))


def print_modelled(store, total_rows):
    print(f"Slowest rank over the mean, modelled for Llama 3 8B on {total_rows:,} rows of {SEQ_LEN:,}:\n")
    print(f"| ranks x rows | lanes | {' | '.join(ways(0))} |\n|---|---|---|---|---|")
    for rows in (1, 2):
        for lanes in (1, 4, 8):
            steps = total_rows // (RANKS * rows)
            ratios = [modelled(store, way, rows, steps) for way in ways(RANKS * rows, lanes).values()]
            print(f"| {RANKS} x {rows} | {lanes} | {' | '.join(f'{r:.3f}' for r in ratios)} |", flush=True)


def measure_rank(rank, store, steps):
    """Each rank's own work is the CPU time of its thread, which leaves out its waits for the other."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store.parent}/rendezvous", rank=rank, world_size=2)
    mesh = build_mesh("cpu")
    dtypes = dict.fromkeys(("dtype", "param_dtype", "reduce_dtype"), torch.float32)
    model = build_model(DecoderSpec(SMALL), mesh, torch.device("cpu"), seed=0, **dtypes)
    loss = make_loss(model, mesh)
    names = ["as they come", "grouped"]  # with one row a rank, balancing has nothing to deal
    drawn = [list(batches(store, ways(2)[name], SEQ_LEN // SHRINK, rank, 2, 1, steps)) for name in names]
    loss(*drawn[0][0]).total.backward()
    own = np.empty((3, len(names), steps))
    for step in range(steps):
        for way, (batch, labels) in enumerate(rows[step] for rows in drawn):
            model.zero_grad()
            dist.barrier()
            started = np.array([time.thread_time(), time.perf_counter()])
            loss(batch, labels).total.backward()
            own[1:, way, step] = [time.thread_time(), time.perf_counter()] - started
            own[0, way, step] = training_flops(SMALL, batch["seq_lens"])
    both = [None, None]
    dist.all_gather_object(both, own)
    if rank == 0:
        print_measured(names, *np.array(both).transpose(1, 2, 0, 3))
    dist.destroy_process_group()


def print_measured(names, flops_WRS, cpu_WRS, wall_WRS):
    print(f"\nMeasured on 2 ranks x 1 row under FSDP2, with rows and documents {SHRINK} times shorter:\n")
    print("| rows | slowest over mean, modelled | measured | mean step, relative |\n|---|---|---|---|")
    for name, flops, cpu, wall in zip(names, flops_WRS, cpu_WRS, wall_WRS):
        ratios = slowest_over_mean(flops), slowest_over_mean(cpu), wall.mean() / wall_WRS[0].mean()
        print(f"| {name} | {' | '.join(f'{ratio:.3f}' for ratio in ratios)} |")
    flops, cpu = flops_WRS.ravel(), cpu_WRS.ravel()
    error = np.median(np.abs(flops * cpu.sum() / flops.sum() / cpu - 1))
    print(
        f"\nA rank's CPU time against its modelled FLOPs, over {len(cpu)} passes: correlation "
        f"{statistics.correlation(flops.tolist(), cpu.tolist()):.3f}, median error {error:.1%} with one "
        f"factor fitted. The dearest row has {flops.max() / flops.min():.2f} times the FLOPs of the cheapest."
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--rows", type=int, default=6000, help="modelled rows; 0 for none")
    arguments.add_argument("--steps", type=int, default=48, help="measured steps of each way; 0 for none")
    args = arguments.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    lengths = np.array([len(ids) - 1 for ids in gpt2_documents(args, "peps_long")])
    with tempfile.TemporaryDirectory() as folder:
        if args.rows:
            store = write_documents(resampled(lengths, args.rows * SEQ_LEN), Path(folder, "long"))
            print_modelled(store, args.rows)
        if args.steps:
            short = resampled(lengths, 1000 * SEQ_LEN) // SHRINK + 1
            mp.spawn(measure_rank, (write_documents(short, Path(folder, "short")), args.steps), nprocs=2)


if __name__ == "__main__":
    main()
