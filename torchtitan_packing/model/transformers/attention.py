"""The attention and mask functions that an isolated model finds in transformers' registries.

Each stands in for one of transformers' own, and hands it every call that has no layout.
"""

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention.backends import (
    can_change_scores,
    prepare_mask,
    resolve_attn_type,
    under_autocast,
)
from torchtitan_packing.model.transformers.layout import RUNNING, CallSegments, PackedMask, once_a_segment
from torchtitan_packing.segments import Mask, mask_from_seq_lens, seq_lens_to

_PREFIX = "packed_"


def own_attention(config: Any) -> str:
    """The implementation that the user chose, such as "sdpa"."""
    return config._attn_implementation.removeprefix(_PREFIX)


def use_stand_in(config: Any, use: bool) -> None:
    name = _registered(own_attention(config)) if use else own_attention(config)
    if config._attn_implementation != name:
        config._attn_implementation_internal = name  # The public setter would reach a vision tower's too.


@cache
def _registered(own: str) -> str:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_PREFIX + own, partial(_attention, AttentionInterface().get(own)))
    AttentionMaskInterface.register(_PREFIX + own, partial(_mask, AttentionMaskInterface()[own]))
    return _PREFIX + own


def _mask(own: Any, **request: Any) -> Any:
    layout = RUNNING.get()
    if layout is None:
        return own(**request)
    return _packed_mask(own, layout, request, layout.segments.device)


def _packed_mask(own: Any, layout: CallSegments, request: dict[str, Any], device: torch.device) -> PackedMask:
    @cache
    def alone(length: int) -> Any:
        shape = {"batch_size": 1, "q_length": length, "kv_length": length}
        mask = own(**request | shape | {"attention_mask": None})
        return mask if mask is None else mask.to(device)

    # transformers allows this skip only where it has laid nothing over a causal mask.
    ours = _our_mask(layout, request, device) if request.get("allow_is_causal_skip") else None
    return PackedMask(layout, ours, alone, cache(partial(_packed_mask, own, layout, request)))


def _our_mask(layout: CallSegments, request: dict[str, Any], device: torch.device) -> Mask:
    size = request.get("local_size") or None  # 0 switches it off
    window = None
    chunk = None
    if size is not None:
        # The token after the first `size` sees its neighbour in a window, but begins a new chunk.
        sees = request["mask_function"](*torch.tensor([0, 0, size, size - 1], device="cpu"))
        window, chunk = (size, None) if sees else (None, size)
    dtype = under_autocast(request["dtype"], device.type)
    attn_type = resolve_attn_type(layout.attn_type, device.type, dtype, False, layout.head_size)
    seq_lens = seq_lens_to(layout.seq_lens, device)
    mask = mask_from_seq_lens(seq_lens, attn_type, shared_lens=layout.shared_lens, window=window, chunk=chunk)
    activations = torch.empty(0, dtype=dtype, device=device, requires_grad=torch.is_grad_enabled())
    return prepare_mask(mask, attn_type, torch.Size(layout.segments.shape), activations)


def _attention(
    own: Any, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    """Takes [B, heads, T, dim] and gives [B, T, heads, dim], as transformers' functions do."""
    own = own or sys.modules[type(module).__module__].eager_attention_forward
    if not isinstance(attention_mask, PackedMask):
        return own(module, query, key, value, attention_mask, **kwargs)
    layout = attention_mask.layout
    qkv_BTHD = [states.transpose(1, 2) for states in (query, key, value)]
    mask = attention_mask.ours
    if mask is not None and (attend := _backend_for(layout, mask, query, kwargs)):
        return _plain(attend, mask, kwargs.get("scaling"), *qkv_BTHD), None
    if not layout.rows_of(qkv_BTHD[0]):
        raise UserError(
            f"parallelism.context_parallel_degree must be 1, because {type(module).__name__} needs more than a "
            "causal mask, and runs once for each whole document."
        )

    def attend_alone(q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        return own(module, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, **options)[0]

    return once_a_segment(attend_alone, layout, *qkv_BTHD, attention_mask, **kwargs), None


def _backend_for(
    layout: CallSegments, mask: Mask, query: Tensor, kwargs: dict[str, Any]
) -> Callable[..., Tensor] | None:
    """The function that computes this call for the whole batch, or None if our backend cannot."""
    if kwargs.get("dropout") or kwargs.get("position_bias") is not None:
        return None
    soft_cap = kwargs.get("softcap")
    sinks = kwargs.get("s_aux", kwargs.get("sinks"))
    if soft_cap is None and sinks is None:
        return layout.attend
    if not can_change_scores(mask, query, sinks is not None):
        return None
    return partial(layout.attend, soft_cap=soft_cap, sinks_H=sinks)


def _plain(attend: Callable[..., Tensor], mask: Any, scale: float | None, *qkv_BTHD: Tensor) -> Tensor:
    """Our backends take one dtype and one head size, and scale by that size."""
    q, _, v = qkv_BTHD
    dtype = under_autocast(v.dtype, v.device.type)
    size = max(q.shape[-1], v.shape[-1])
    factor = (q.shape[-1] ** -0.5 if scale is None else scale) * size**0.5
    if not math.isclose(factor, 1):
        qkv_BTHD = (q * factor, *qkv_BTHD[1:])
    padded = (F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in qkv_BTHD)
    out_BTHD = attend(*(x.to(dtype) for x in padded), mask).contiguous()
    return out_BTHD[..., : v.shape[-1]].contiguous() if v.shape[-1] < size else out_BTHD
