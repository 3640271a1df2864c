"""Variable-length attention on CPU: one call of the fused SDPA kernel a segment.

It is a custom operator for two reasons. The compiler sees one node however many segments there are.
And the backward pass writes each segment's gradient in place, where autograd would allocate and add a
tensor of the whole batch for each slice.
"""

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan_packing import compat

# Under a window, a segment's queries go this many at a time, so that no mask is as large as the segment.
_WINDOW_TILE = 128

# The kernel takes keys 512 at a time, and computes whole blocks across the diagonal. Gradients just add
# up over keys, so the backward pass can take narrower strips, each from the diagonal down.
_KEY_STRIP = 128
_MOST_STRIPS = 16


class _Call(NamedTuple):
    queries: slice
    keys: slice
    is_causal: bool
    bias: Tensor | None


def _calls(cu_seq: Tensor, causal: bool, window: int | None, q_NHD: Tensor) -> Iterator[_Call]:
    """Kernel calls that cover each query once."""
    bounds = cu_seq.tolist()
    if bounds[0] != 0 or bounds[-1] != len(q_NHD):
        raise ValueError(f"cu_seq_q runs from {bounds[0]} to {bounds[-1]}, not over {len(q_NHD)} tokens.")
    for start, end in pairwise(bounds):
        if window is not None and end - start > window:
            yield from _window_calls(start, end, causal, window, q_NHD.dtype)
        elif end > start:
            yield _Call(slice(start, end), slice(start, end), causal, None)


def _window_calls(start: int, end: int, causal: bool, window: int, dtype: torch.dtype) -> Iterator[_Call]:
    before = window - 1
    after = 0 if causal else window - 1
    band = _band(before + after, dtype)
    for top in range(start, end, _WINDOW_TILE):
        bottom = min(top + _WINDOW_TILE, end)
        left = max(top - before, start)
        right = min(bottom + after, end)
        origin = top - before
        bias = band[: bottom - top, left - origin : right - origin]
        yield _Call(slice(top, bottom), slice(left, right), False, bias)


@functools.lru_cache(maxsize=8)
def _band(width: int, dtype: torch.dtype) -> Tensor:
    """The additive mask in which query i sees keys i to i + width."""
    offset = torch.arange(_WINDOW_TILE + width) - torch.arange(_WINDOW_TILE)[:, None]
    return torch.zeros(offset.shape, dtype=dtype).masked_fill_((offset < 0) | (offset > width), -torch.inf)


def _in_key_strips(calls: Iterator[_Call]) -> Iterator[_Call]:
    for call in calls:
        if not call.is_causal:
            yield call
            continue
        start = call.keys.start
        end = call.keys.stop
        width = _KEY_STRIP * -(-(end - start) // (_KEY_STRIP * _MOST_STRIPS))
        for left in range(start, end, width):
            yield _Call(slice(left, end), slice(left, min(left + width, end)), True, None)


def _heads_first(*tensors_NH: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors_NH]


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))


def _gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@torch.library.custom_op("torchtitan_packing::varlen_cpu", mutates_args=())
def varlen_cpu(
    q: Tensor, k: Tensor, v: Tensor, cu_seq: Tensor, causal: bool, window: int | None
) -> tuple[Tensor, Tensor]:
    """Attention over [tokens, heads, dim]. Also returns the log-sum-exp of each query's scores."""
    outputs = _outputs(q)
    q_1HND, k_1HND, v_1HND, out_1HND, lse_1HN = _heads_first(q, k, v, *outputs)
    for queries, keys, is_causal, bias in _calls(cu_seq, causal, window, q):
        out_1HND[:, :, queries], lse_1HN[:, :, queries] = compat.cpu_attention(
            q_1HND[:, :, queries], k_1HND[:, :, keys], v_1HND[:, :, keys], 0.0, is_causal, attn_mask=bias
        )
    return outputs


@torch.library.custom_op("torchtitan_packing::varlen_cpu_backward", mutates_args=())
def _varlen_cpu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seq: Tensor,
    causal: bool,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = [x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v)]
    inputs = _heads_first(grad.contiguous(), q, k, v, out, lse)
    totals = _heads_first(*gradients)
    for queries, keys, is_causal, bias in _in_key_strips(_calls(cu_seq, causal, window, q)):
        spans = (queries, queries, keys, keys, queries, queries)
        parts = compat.cpu_attention_backward(
            *(x[:, :, span] for x, span in zip(inputs, spans)), 0.0, is_causal, attn_mask=bias
        )
        for total, span, part in zip(totals, (queries, keys, keys), parts):
            total[:, :, span].add_(part)
    grad_q, grad_k, grad_v = (gradient.to(q.dtype) for gradient in gradients)
    return grad_q, grad_k, grad_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, cu_seq, ctx.causal, ctx.window = inputs
    ctx.save_for_backward(q, k, v, *output, cu_seq)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_varlen_cpu_backward(grad, *ctx.saved_tensors, ctx.causal, ctx.window), None, None, None


varlen_cpu.register_fake(_outputs)
varlen_cpu.register_autograd(_backward, setup_context=_save)
_varlen_cpu_backward.register_fake(_gradients)
