"""The kernel behind a backend. For varlen on CUDA, torch brings FlashAttention 2, and can take a newer one.

`auto` prefers varlen because, in MagiAttention's published charts for packed documents at 8K on an H100,
FlashAttention 3 is about 2.7 times as fast as FlexAttention, and FlashAttention 2 about 1.7 times. In a whole
step on web text, attention is so small a part that FlexAttention and FlashAttention 2 take the same time.
"""

import logging
from itertools import product
from typing import Any

import torch
from torch.nn import attention as torch_attention

from torchtitan_packing.model.attention.backends import attend, card_generation
from torchtitan_packing.segments import mask_from_seq_lens, seq_lens_to

logger = logging.getLogger(__name__)

# By compute capability: Hopper and Blackwell. torchtitan reports that FA4 hangs when compiled on Hopper.
_NEWER_FLASH: dict[int | None, str] = {9: "FA3", 10: "FA4"}
_OTHER_KERNELS = {"sdpa": "SDPA with a dense mask", "varlen": "SDPA on each segment", "flex": "FlexAttention"}
_ROUNDING = 0.05


def use_fastest_kernel(
    attn_type: str, device: torch.device, dtype: torch.dtype, head_size: int | None
) -> str:
    """Activates this card's newer FlashAttention if it is installed and works. Returns the kernel's name.

    An activated kernel serves the whole process and has no dropout, so it is not tried without a `head_size`.
    """
    if (attn_type, device.type) != ("varlen", "cuda"):
        return _OTHER_KERNELS[attn_type]
    newer = _NEWER_FLASH.get(card_generation())
    if newer and head_size is not None and torch_attention.current_flash_attention_impl() is None:
        try:
            torch_attention.activate_flash_attention_impl(newer)
            _check_varlen(device, dtype, head_size)
        except Exception as error:  # A build may lack a head size or windows, or not fit this torch.
            if torch_attention.current_flash_attention_impl():
                torch_attention.restore_flash_attention_impl()
            if not (isinstance(error, ModuleNotFoundError) and "flash_attn" in (error.name or "")):
                logger.warning("%s is installed, but is not used: %s", newer, error)
    return (torch_attention.current_flash_attention_impl() or "FA2").replace("FA", "FlashAttention ")


@torch.enable_grad()
def _check_varlen(device: torch.device, dtype: torch.dtype, head_size: int) -> None:
    """Compares outputs and gradients with dense attention in float32: the probe sees no backward pass."""
    seq_lens = seq_lens_to(torch.tensor([[1, 200, 55]]), device)
    shared_lens = seq_lens_to(torch.tensor([[0, 1, 150]]), device)
    generator = torch.Generator().manual_seed(0)
    grad, *qkv = (
        torch.randn(1, 256, heads, head_size, generator=generator, device="cpu").to(device).requires_grad_()
        for heads in (4, 4, 2, 2)
    )

    def results(attn_type: str, dtype: torch.dtype, **options: Any) -> list[torch.Tensor]:
        mask = mask_from_seq_lens(seq_lens, attn_type, **options)
        out = attend(qkv[0].to(dtype), qkv[1].to(dtype), qkv[2].to(dtype), mask).float()
        return [out, *torch.autograd.grad(out, qkv, grad)]

    for window, shared in product((None, 16), (None, shared_lens)):
        ours = results("varlen", dtype, window=window, shared_lens=shared)
        plain = results("sdpa", torch.float32, window=window, shared_lens=shared)
        for found, right in zip(ours, plain):
            if not (found - right).norm() < _ROUNDING * right.norm():
                raise ValueError("its results differ from those of plain attention")
