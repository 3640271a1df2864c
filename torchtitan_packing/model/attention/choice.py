"""Which back end runs. Every place that resolves `auto` asks here, with the same three facts."""

import torch
from torch import nn

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError

BACK_ENDS = ("sdpa", "varlen", "flex")

_WIDEST_FLASH_HEAD = 256


def default_attn_type(attn_type: str, device_type: str, dtype: torch.dtype, head_size: int | None) -> str:
    """`attn_type`, with "auto" replaced by the fastest back end that can run.

    `dtype` is the one that attention computes in, and `head_size` that of the widest head, if it is known.
    """
    if attn_type != "auto":
        return attn_type
    if device_type == "cuda":
        return "flex" if _varlen_needs(dtype, head_size) else "varlen"
    return "varlen" if device_type == "cpu" else "sdpa"


def resolve_attn_type(
    attn_type: str, device_type: str, dtype: torch.dtype, training: bool, head_size: int | None = None
) -> str:
    """The back end that `attn_type` stands for, or a `UserError` if it cannot run like this."""
    attn_type = default_attn_type(attn_type, device_type, dtype, head_size)
    if attn_type not in BACK_ENDS:
        raise UserError(f"model.attn_type must be auto, sdpa, flex or varlen, not {attn_type!r}.")
    if attn_type == "flex" and device_type == "cpu" and training:
        raise UserError(
            "model.attn_type = 'flex' cannot train on CPU, where FlexAttention has no backward pass. "
            "Use 'auto', 'varlen' or 'sdpa', or run the forward pass alone under torch.no_grad()."
        )
    if attn_type == "varlen" and device_type == "cuda" and (need := _varlen_needs(dtype, head_size)):
        raise UserError(f"model.attn_type = 'varlen' needs {need}. Use 'auto', 'flex' or 'sdpa'.")
    return attn_type


def computing_dtype(model: nn.Module) -> torch.dtype:
    """What `model` computes in, also outside its forward pass, where FSDP keeps the weights in another dtype."""
    weight = next(weight for weight in model.parameters() if weight.is_floating_point())
    return under_autocast(compat.sharded_compute_dtype(model) or weight.dtype, weight.device.type)


def under_autocast(dtype: torch.dtype, device_type: str) -> torch.dtype:
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else dtype


@torch.compiler.assume_constant_result
def card_generation() -> int | None:
    """The major number of this GPU's compute capability."""
    return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else None


def _varlen_needs(dtype: torch.dtype, head_size: int | None) -> str | None:
    """What FlashAttention lacks here, in words."""
    if dtype not in (torch.bfloat16, torch.float16):
        return f"bfloat16 or float16 on CUDA (see training.mixed_precision_param), not {dtype}"
    if head_size is not None and head_size > _WIDEST_FLASH_HEAD:
        return f"heads of at most {_WIDEST_FLASH_HEAD} on CUDA, not {head_size}"
    if card_generation() in range(8):
        return "a GPU of compute capability 8.0 or later, such as an A100"
    return None
