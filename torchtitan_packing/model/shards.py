"""Filling a parameter, whole or sharded by rows, without building more of it than this rank holds."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan_packing.errors import UserError

# Random weights are drawn in blocks of about this many values, each from a seed of its own.
_BLOCK = 1 << 20


def shard_numel(shape: Sequence[int], ranks: int) -> int:
    """The elements that the fullest of `ranks` ranks holds of a weight, padding included."""
    return -(-shape[0] // ranks) * math.prod(shape[1:])


def local_rows(parameter: Tensor) -> tuple[Tensor, int]:
    """This rank's rows of `parameter`, to be written in place, and the index of the first."""
    if not isinstance(parameter, DTensor):
        return parameter.detach(), 0
    mesh = parameter.device_mesh
    first = 0
    sharded = [axis for axis, placement in enumerate(parameter.placements) if not placement.is_replicate()]
    if sharded:
        (axis,) = sharded
        assert parameter.placements[axis].is_shard(0), parameter.placements
        first = mesh.get_local_rank(axis) * -(-len(parameter) // mesh.size(axis))
    with torch.no_grad():
        return parameter.to_local().detach(), min(first, len(parameter))


def fill(tensor: Tensor, whole: Tensor, order: Tensor | None = None) -> None:
    """Copies this rank's rows of `whole`, or of `whole[order]`, into `tensor`."""
    local, first = local_rows(tensor)
    rows = slice(first, first + len(local)) if local.ndim else ...
    local.copy_(whole[rows if order is None else order[rows]])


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
        local[start - first : end - first] = block[start - top : end - top]
