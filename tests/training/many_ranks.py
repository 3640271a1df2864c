"""`python -m tests.training.many_ranks FOLDER` runs the cases on gloo, and saves what each rank saw."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from tests.model.reference import random_batch, small_config
from tests.training.one_rank import build_model, gradients, make_loss, probe_isolation, whole
from torchtitan_packing.errors import UserError
from torchtitan_packing.model import shards
from torchtitan_packing.model.decoder.hf_weights import config_from_hf, load_hf_weights
from torchtitan_packing.training.distributed.mesh import build_mesh
from torchtitan_packing.training.distributed.parallelize import clip_gradients

# Ranks, then the mesh's, the model's and the build's options.
CASES = {
    "fsdp": (2, {}, {}, {}),
    "replicas": (2, {"replicate": 2}, {}, {"reshard_after_forward": "never"}),
    "context": (2, {"context": 2}, {"attn_type": "sdpa"}, {"ac_mode": "selective", "ac_option": "op"}),
    "context compiled": (2, {"context": 2}, {"layer_kinds": ("chunked",)}, {"compile_backend": "aot_eager"}),
    "fsdp tied": (4, {}, {"enable_weight_tying": True}, {"reshard_after_forward": "always"}),
    "hsdp": (4, {"replicate": 2}, {}, {"ac_mode": "full"}),
    "context and fsdp": (4, {"context": 2}, {"enable_weight_tying": True}, {"ac_mode": "full"}),
    "context over more ranks than kv heads": (4, {"context": 4}, {"n_kv_heads": 2}, {}),
    "context and replicas": (4, {"context": 2, "replicate": 2}, {}, {}),
}
# Small blocks of random weights, so that shards begin and end inside them.
BLOCK = 1000


def global_batch():
    """Four rows with very different numbers of targets, the last with none. The first has branches."""
    batch, labels = random_batch([[9, 1, 17, 5], [2, 30, 0, 0], [15, 17, 0, 0], [32, 0, 0, 0]])
    batch["shared_lens"] = torch.tensor([[0, 8, 0, 11], [0] * 4, [0] * 4, [0] * 4])
    labels[1, 1:], labels[3] = -100, -100
    return batch, labels


def step(degrees, overrides, options):
    mesh = build_mesh("cpu", **degrees)
    model = build_model(small_config(**overrides), mesh, mesh.device, seed=5, **options)
    probe_isolation(model, mesh, 32)
    positions = []
    model.rope.register_forward_hook(lambda _, args, __: positions.append(args[0][0].tolist()))
    loss, (batch, labels) = make_loss(model, mesh, options.get("compile_backend")), global_batch()
    total = torch.zeros(())
    for row in range(mesh.dp_rank, 4, mesh.dp_size):
        rows = slice(row, row + 1)
        part = loss({key: value[rows] for key, value in batch.items()}, labels[rows]) / (labels >= 0).sum()
        part.backward()
        total += part.detach()
    dist.all_reduce(total)
    return {
        "loss": total,
        "norm": clip_gradients(model, 0),
        "gradients": gradients(model),
        "weights": whole(model.named_parameters()),
        "held": sum(weight.to_local().numel() for weight in model.parameters()),
        "positions": positions[0],
    }


def refusal(function):
    try:
        function()
    except UserError as error:
        return str(error)
    return "not refused"


def other_checks(folder):
    mesh, context = build_mesh("cpu"), build_mesh("cpu", context=2)
    model = build_model(config_from_hf(folder / "hf"), mesh, mesh.device, seed=0)
    load_hf_weights(model, folder / "hf")
    results = {"pretrained": whole(model.named_parameters())}
    if dist.get_rank() == 1:
        model.rope.register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    results["fault on one rank"] = refusal(lambda: probe_isolation(model, mesh, 32))
    results["heads"] = refusal(
        lambda: build_model(small_config(dim=48, n_heads=3, n_kv_heads=1), context, mesh.device, seed=0)
    )
    model = build_model(small_config(), context, mesh.device, seed=0)
    results["length"] = refusal(lambda: probe_isolation(model, context, 33))
    return results


def run(rank, ranks, folder):
    shards._BLOCK = BLOCK
    dist.init_process_group("gloo", init_method=f"file://{folder}/store-{ranks}", rank=rank, world_size=ranks)
    results = {name: step(*case) for name, (size, *case) in CASES.items() if size == ranks}
    if ranks == 4:
        results |= other_checks(folder)
    torch.save(results, folder / f"{ranks}-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    for ranks in (2, 4):
        torch.multiprocessing.start_processes(run, (ranks, Path(sys.argv[1])), ranks, start_method="fork")
