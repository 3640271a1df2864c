"""A process group of one rank, inside the test's own process."""

from contextlib import contextmanager

import torch
import torch.distributed as dist

from torchtitan_packing import DecoderSpec
from torchtitan_packing.training import forward, probe
from torchtitan_packing.training.distributed import parallelize
from torchtitan_packing.training.distributed.mesh import build_mesh


def build_model(config, *args, **options):
    return parallelize.build_model(DecoderSpec(config), *args, **options)


def probe_isolation(decoder, *args, **options):
    return probe.probe_isolation(DecoderSpec(decoder.config), decoder, *args, **options)


def make_loss(*args):
    loss = forward.make_loss(*args)
    return lambda *batch: loss(*batch).total


@contextmanager
def one_rank(device_type="cpu"):
    backend = "gloo" if device_type == "cpu" else "cuda:nccl,cpu:gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    torch.compiler.reset()
    try:
        yield build_mesh(device_type)
    finally:
        dist.destroy_process_group()


def whole(named_tensors):
    return {name: tensor.full_tensor() for name, tensor in named_tensors}


def gradients(model):
    return whole((name, weight.grad) for name, weight in model.named_parameters())
