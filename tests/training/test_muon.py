"""Muon against torch's, and its shards against whole matrices. test_stages.py has it in the real trainer."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from tests.training.launch import attempt, refusal, train
from torchtitan_packing.config.sections import Optimizer
from torchtitan_packing.model.shards import fill, shard_dim
from torchtitan_packing.training.optimizer import build_optimizer, muon

SETTINGS = Optimizer(name="Muon", lr=0.1)
# Rows that divide among no number of ranks, fewer rows than ranks, and stacks cut along each dimension.
SHAPES = [(7, 12), (13, 5), (2, 9), (8, 8), (6, 3), (3, 5, 8), (1, 8, 5), (1, 5, 7), (3, 8), (7,)]


def weights(shapes):
    generator = torch.Generator().manual_seed(0)
    named = {f"w{n}": nn.Parameter(torch.randn(shape, generator=generator)) for n, shape in enumerate(shapes)}
    block = nn.Module()
    for name, weight in named.items():
        block.register_parameter(name, weight)
    return block


def three_steps(parameters, *optimizers):
    generator = torch.Generator().manual_seed(1)
    for _ in range(3):
        for weight in parameters:
            weight.grad = torch.zeros_like(weight)
            fill(weight.grad, torch.randn(weight.shape, generator=generator))
        for optimizer in optimizers:
            optimizer.step()


def trained(block, settings=SETTINGS):
    three_steps(list(block.parameters()), build_optimizer(block, settings, [block]))
    return list(block.parameters())


def test_the_update_is_torchs_for_matrices_and_adamws_for_the_rest():
    block = weights([(16, 48), (48, 16), (16,)])
    start, theirs = (list(copy.deepcopy(block).parameters()) for _ in range(2))
    three_steps(
        theirs,
        torch.optim.Muon(theirs[:2], 0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[2:], 0.1, (0.9, 0.95), weight_decay=0.1),
    )

    def errors(ours):
        return [((a - b).norm() / (b - first).norm()).item() for a, b, first in zip(ours, theirs, start)]

    assert min(errors(trained(copy.deepcopy(block), Optimizer(lr=0.1)))[:2]) > 0.5
    wide, tall, vector = errors(trained(block))
    assert wide < 0.03 and tall < 0.03 and vector < 1e-5  # torch iterates in bfloat16.


def test_each_of_the_stacked_experts_is_a_matrix_of_its_own():
    stack = torch.randn(3, 9, 4, generator=torch.Generator().manual_seed(0))
    stack *= torch.tensor([1.0, 1e3, 0.0])[:, None, None]  # The last expert got no token.
    result = muon.orthogonalized(stack)
    torch.testing.assert_close(result, torch.stack([muon.orthogonalized(matrix) for matrix in stack]))
    assert ((torch.linalg.svdvals(result[:2]) - 1).abs() < 0.35).all() and not result[2].any()


def test_only_the_blocks_linear_maps_get_muon():
    block = nn.Sequential(nn.Linear(4, 4), nn.Conv1d(4, 4, 3), nn.LayerNorm([2, 4]), nn.Embedding(4, 4))
    model = nn.Sequential(nn.Embedding(4, 4), block, nn.Linear(4, 4))
    state = build_optimizer(model, SETTINGS, [block]).state
    assert [name for name, w in model.named_parameters() if "exp_avg" not in state[w]] == ["1.0.weight"]


def sharded(block, mesh):
    return fully_shard(
        block, mesh=mesh, shard_placement_fn=lambda w: Shard(shard_dim(w.shape, mesh.shape[-1]))
    )


def compare_shards_with_whole_matrices():
    dist.init_process_group("gloo")
    expected, plain, done = trained(weights(SHAPES)), muon.orthogonalized, torch.zeros(())

    def counting(matrices):
        done.add_(matrices.numel() * (matrices.shape[-2] <= matrices.shape[-1]))  # A tall one comes twice.
        return plain(matrices)

    muon.orthogonalized = counting
    for shape, names in [((4,), ("shard",)), ((2, 2), ("replicate", "shard"))]:
        done.zero_()
        block = sharded(weights(SHAPES), init_device_mesh("cpu", shape, mesh_dim_names=names))
        torch.testing.assert_close([weight.full_tensor() for weight in trained(block)], expected)
        assert done > 0
        dist.all_reduce(done)
        assert done == 3 * sum(weight.numel() for weight in expected if weight.ndim > 1)
    dist.barrier()
    os._exit(0)


def test_uneven_shards_give_the_same_update_and_no_work_is_repeated(tmp_path):
    run = attempt(tmp_path, ranks=4, prepare=compare_shards_with_whole_matrices)
    assert run.statuses == [0] * 4, run.output


def test_a_resume_with_another_optimizer_names_the_choice(tmp_path):
    flags = "--checkpoint.enable --model.n_layers 1 --training.steps 1"
    train(tmp_path, flags)
    message = refusal(tmp_path, flags, "--training.steps 2 --optimizer.name Muon")
    assert "optimizer.name" in message and "exclude_from_loading optimizer" in message
