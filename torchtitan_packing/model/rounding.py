"""Rounding trained weights to 16 bits without losing what they learnt.

A short fine-tune moves most weights by less than half the gap between two bfloat16 values. Rounding to the
nearest value puts them back where they began. Stochastic rounding takes the farther neighbour with a
probability that grows with the move, so the updates survive on average.
"""

import zlib

import numpy as np
import torch
from torch import Tensor

# Values are rounded in parts that fit the processor's cache. Each part has its own seed.
_PART = 1 << 16
# Of a float32. Below 6e-5, float16 drops more, and is rounded to the nearest multiple of 6e-8.
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


def rounded(weight: Tensor, dtype: torch.dtype, computed_in: torch.dtype | None) -> Tensor:
    """Returns `weight` in `dtype`, on the CPU. `computed_in` is the precision in which the run used it."""
    weight = weight.detach().cpu()
    if dtype not in _DROPPED_BITS or dtype in (weight.dtype, computed_in):
        return weight.to(dtype)
    result = torch.empty(weight.shape, dtype=dtype)
    for part, target in zip(weight.reshape(-1).split(_PART), result.view(-1).split(_PART)):
        values = _rounded_stochastically(part.float().numpy(), _DROPPED_BITS[dtype])
        target.copy_(torch.from_numpy(values))
    return result


def _rounded_stochastically(values: np.ndarray, dropped_bits: int) -> np.ndarray:
    """Adds random numbers to the bits that are dropped. They carry over as often as those bits are large."""
    # The seed is a checksum of some values, so every copy of a tied matrix is rounded alike, in every export.
    generator = np.random.PCG64(zlib.crc32(values[:: len(values) // 256 + 1].tobytes()))
    draws = generator.random_raw(len(values) // 4 + 1).view(np.uint16)[: len(values)]
    dropped = np.uint32((1 << dropped_bits) - 1)
    result = ((values.view(np.uint32) + (draws & dropped)) & ~dropped).view(np.float32)
    result[np.isnan(values)] = np.nan  # A carry can run through all the bits of a NaN.
    return result
