"""What a rank holds of a weight, against FSDP's own shards."""

import math
from contextlib import contextmanager

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.model.reference import small_config
from tests.training.one_rank import build_model
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.model.shards import shard_dim, shard_numel
from torchtitan_packing.training.distributed.mesh import build_mesh


@contextmanager
def as_rank(rank, ranks, **degrees):
    torch.distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield build_mesh("cpu", **degrees)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("shape", "ranks", "dim"),
    [
        ((8, 28672, 4096), 3, 0),
        ((8, 28672, 4096), 8, 0),
        ((8, 28672, 4096), 64, 1),
        ((8, 4096, 14336), 1024, 1),
        ((60, 2816, 2048), 64, 0),
        ((60, 2816, 2048), 1024, 2),
        ((128, 1536, 2048), 48, 0),
        ((128, 1536, 2048), 96, 1),
        ((50257, 768), 64, 0),
        ((16, 4096), 64, 1),
    ],
)
def test_shards_are_nearly_even_and_by_rows_where_they_can_be(shape, ranks, dim):
    assert shard_dim(shape, ranks) == dim
    assert math.prod(shape) <= ranks * shard_numel(shape, ranks) <= 1.125 * math.prod(shape)


def test_the_first_dimension_is_padded_where_the_ranks_divide_none():
    assert shard_numel((8, 64, 32), 24) == 64 * 32


@pytest.mark.parametrize("replicas", [1, 2])
def test_fresh_weights_are_the_same_when_cut_by_columns(replicas):
    config = small_config(dim=64, n_heads=4, n_kv_heads=1, n_layers=1)
    plain = Decoder(config)
    plain.init_weights(seed=1)
    with as_rank(5, 32 * replicas, replicate=replicas) as mesh:
        model = build_model(config, mesh, mesh.device, seed=1)
    assert model.get_parameter("layers.0.attention.wk.weight").to_local().shape == (16, 2)
    for weight, whole in zip(model.parameters(), plain.parameters(), strict=True):
        assert weight.to_local().equal(whole.chunk(32, weight.placements[-1].dim)[5])
        assert weight.to_local().numel() == shard_numel(whole.shape, 32)
