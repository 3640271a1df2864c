"""How a weight is cut into shards, and filling one without building more of it than this rank holds."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from torchtitan_packing.errors import UserError

# Random weights are drawn in blocks of about this many values, each from a seed of its own.
_BLOCK = 1 << 20
# FSDP pads the first dimension to a multiple of the ranks. Up to this share, the padding is accepted.
_PADDING = 1 / 8

Index = tuple[slice, ...]
"""A part of a tensor: a start and a stop for each dimension."""


def shard_dim(shape: Sequence[int], ranks: int) -> int:
    """The dimension along which a weight is sharded: the first, unless that is far from even.

    FSDP takes another dimension only if the ranks divide it, and copies the weight once more to gather it.
    """
    if -shape[0] % ranks <= _PADDING * shape[0]:
        return 0
    return next((dim for dim, size in enumerate(shape) if size % ranks == 0), 0)


def shard_numel(shape: Sequence[int], ranks: int) -> int:
    """The elements that the fullest of `ranks` ranks holds of a weight, padding included."""
    sizes = list(shape)
    dim = shard_dim(shape, ranks)
    sizes[dim] = -(-sizes[dim] // ranks)
    return math.prod(sizes)


def whole_index(shape: Sequence[int]) -> Index:
    return tuple(slice(0, size) for size in shape)


def local_index(parameter: Tensor) -> Index:
    """Where this rank's shard lies in the whole `parameter`."""
    index = list(whole_index(parameter.shape))
    if isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        for axis, placement in enumerate(parameter.placements):
            if isinstance(placement, Shard):
                size = parameter.shape[placement.dim]
                most = -(-size // mesh.size(axis))
                first = mesh.get_local_rank(axis) * most
                index[placement.dim] = slice(min(first, size), min(first + most, size))
    return tuple(index)


def local_shard(parameter: Tensor) -> Tensor:
    """This rank's part of `parameter`, to be written in place."""
    with torch.no_grad():
        return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach()


def local_rows(parameter: Tensor) -> tuple[Tensor, int]:
    """This rank's part of `parameter`, and the index of its first row."""
    return local_shard(parameter), local_index(parameter)[0].start if parameter.ndim else 0


def fill(tensor: Tensor, whole: Tensor, order: Tensor | None = None) -> None:
    """Copies this rank's part of `whole`, or of `whole[order]`, into `tensor`."""
    index = local_index(tensor)
    part = whole[index] if order is None else whole[order[index[0]]][:, *index[1:]]
    local_shard(tensor).copy_(part)


def fitted(stored: Tensor, tensor: Tensor, name: str, new_tokens: range) -> Tensor:
    """Returns a pretrained weight in the shape of `tensor`, or refuses it.

    The rows of `new_tokens` start as the mean of the others, as in `resize_token_embeddings`.
    """
    if tensor.is_floating_point() and stored.itemsize == 1:
        raise UserError(f"{name} is {stored.dtype}. Give unquantized weights.")
    if new_tokens and (stored.shape[:1], tensor.shape[:1]) == ((new_tokens.start,), (new_tokens.stop,)):
        mean = stored.mean(0, dtype=torch.float32).to(stored.dtype)
        stored = torch.cat([stored, mean.expand(len(new_tokens), *mean.shape)])
    if stored.shape != tensor.shape:
        raise UserError(
            f"{name} is {list(stored.shape)}, but the model's is {list(tensor.shape)}. "
            "The settings under [model] must keep the sizes of its config.json."
        )
    return stored


def fill_normal(matrix: Tensor, std: float, key: str, cutoff: float | None = None) -> None:
    """Draws `matrix` from a normal distribution, cut off at `cutoff` deviations.

    A row's values depend on `key` and its index, and not on how the matrix is sharded.
    """
    local, first = local_rows(matrix)
    if local.is_meta:
        return
    _, columns = local_index(matrix)
    rows = max(_BLOCK // matrix.shape[1], 1)
    generator = torch.Generator(local.device)
    for top in range(first - first % rows, first + len(local), rows):
        generator.manual_seed(int.from_bytes(hashlib.sha256(f"{key}/{top}".encode()).digest()[:7]))
        block = local.new_empty(min(rows, len(matrix) - top), matrix.shape[1], dtype=torch.float32)
        if cutoff is None:
            block.normal_(0, std, generator=generator)
        else:
            torch.nn.init.trunc_normal_(block, 0, std, -cutoff * std, cutoff * std, generator=generator)
        start = max(top, first)
        end = min(top + rows, first + len(local))
        local[start - first : end - first] = block[start - top : end - top, columns]
