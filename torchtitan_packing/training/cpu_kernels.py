"""What makes training on a CPU faster. None of it applies to a GPU."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchtitan_packing import compat

# oneDNN compiles a kernel for each shape, and copies a transposed operand. Smaller products do not repay that.
_LEAST_MULTIPLICATIONS = 1 << 27


@contextmanager
def fast_on_cpu() -> Iterator[None]:
    # With huge pages, large tensors take half as long to allocate and fill.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    library = torch.library.Library("aten", "IMPL")
    if _mkl_is_slow():
        _multiply_with_onednn(library)
    try:
        yield
    finally:
        del library  # This restores torch's own kernel.


def _mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, so it multiplies half as fast there as oneDNN."""
    processor = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AMD" in processor["cpu_name"] and processor.get("avx512_f", False)


def _multiply_with_onednn(library: torch.library.Library) -> None:
    """Replaces the kernel itself, so that every model and every backward pass gets the faster one."""
    own = torch.library.get_kernel("aten::mm", "CPU")

    def mm(keys: Any, left: Tensor, right: Tensor) -> Tensor:
        is_plain = left.dtype == right.dtype == torch.float32 and left.ndim == right.ndim == 2
        if is_plain and left.numel() * right.shape[1] >= _LEAST_MULTIPLICATIONS:
            if not right.T.is_contiguous():  # With gaps in this operand, oneDNN takes 1,000 times as long.
                right = right.contiguous()
            return compat.onednn_mm(left, right)
        return own.call_boxed(keys, left, right)

    with warnings.catch_warnings(action="ignore"):  # torch announces that a kernel is replaced.
        library.impl("mm", mm, "CPU", with_keyset=True)
