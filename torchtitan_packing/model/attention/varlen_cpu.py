"""Variable-length attention on CPU: one call of the fused SDPA kernel a segment.

It is a custom operator for two reasons. The compiler sees one node however many segments there are.
And the backward pass writes each segment's gradient in place, where autograd would allocate and add a
tensor of the whole batch for each slice.

A segment that shares a prefix takes a second call for those keys, which are gathered for that call alone.

On the meta device it stands in for FlexAttention with a soft cap or sinks, as it keeps the same tensors.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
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
    keys: slice | Tensor
    is_causal: bool
    """If so, the keys start with the queries."""
    bias: Tensor | None
    adds_keys: bool = False
    """Whether an earlier call had the same queries, with other keys."""


def _calls(
    cu_seq: Tensor,
    causal: bool,
    window: int | None,
    q_NHD: Tensor,
    cu_seq_k: Tensor | None,
    keys: Tensor | None,
) -> Iterator[_Call]:
    """Kernel calls that cover each pair of a query and a key once."""
    bounds = cu_seq.tolist()
    if bounds[0] != 0 or bounds[-1] != len(q_NHD):
        raise ValueError(f"cu_seq_q runs from {bounds[0]} to {bounds[-1]}, not over {len(q_NHD)} tokens.")
    keys_of_segments: Sequence[Tensor] = ()
    if keys is not None and cu_seq_k is not None:
        keys_of_segments = keys.split(cu_seq_k.diff().tolist())
    for (start, end), seen in zip_longest(pairwise(bounds), keys_of_segments):
        shared = 0 if seen is None else len(seen) - (end - start)
        if window is not None and shared + end - start > window:
            yield from _window_calls(start, end, causal, window, q_NHD.dtype, seen)
        elif end > start:
            yield _Call(slice(start, end), slice(start, end), causal, None)
            if shared:
                yield _Call(slice(start, end), seen[:shared], False, None, adds_keys=True)


def _window_calls(
    start: int, end: int, causal: bool, window: int, dtype: torch.dtype, seen: Tensor | None
) -> Iterator[_Call]:
    # The shared keys are counted as if they stood just before the segment.
    first_key = start if seen is None else end - len(seen)
    before = window - 1
    after = 0 if causal else window - 1
    band = _band(before + after, dtype)
    for top in range(start, end, _WINDOW_TILE):
        bottom = min(top + _WINDOW_TILE, end)
        left = max(top - before, first_key)
        right = min(bottom + after, end)
        origin = top - before
        bias = band[: bottom - top, left - origin : right - origin]
        keys = (
            seen[left - first_key : right - first_key]
            if seen is not None and left < start
            else slice(left, right)
        )
        yield _Call(slice(top, bottom), keys, False, bias)


@functools.lru_cache(maxsize=8)
def _band(width: int, dtype: torch.dtype) -> Tensor:
    """The additive mask in which query i sees keys i to i + width."""
    offset = torch.arange(_WINDOW_TILE + width) - torch.arange(_WINDOW_TILE)[:, None]
    return torch.zeros(offset.shape, dtype=dtype).masked_fill_((offset < 0) | (offset > width), -torch.inf)


def _in_query_strips(calls: Iterator[_Call], dtype: torch.dtype) -> Iterator[_Call]:
    """Cuts the calls so that none has as many scores as its segment."""
    for call in calls:
        start = call.queries.start
        end = call.queries.stop
        if call.bias is not None:
            yield call
            continue
        for top in range(start, end, _WINDOW_TILE):
            bottom = min(top + _WINDOW_TILE, end)
            if call.is_causal:
                bias = torch.full((bottom - top, bottom - start), -torch.inf, dtype=dtype)
                yield _Call(slice(top, bottom), slice(start, bottom), False, bias.triu_(top - start + 1))
            else:
                yield call._replace(queries=slice(top, bottom))


def _in_key_strips(calls: Iterator[_Call]) -> Iterator[_Call]:
    for call in calls:
        if not call.is_causal:
            yield call
            continue
        start = call.queries.start
        end = call.queries.stop
        width = _KEY_STRIP * -(-(end - start) // (_KEY_STRIP * _MOST_STRIPS))
        for left in range(start, end, width):
            yield _Call(slice(left, end), slice(left, min(left + width, end)), True, None)


def _capped_scores(q: Tensor, k: Tensor, call: _Call, cap: float) -> tuple[Tensor, Tensor]:
    """The scores of one call, before and after its mask. The fused kernel has no soft cap."""
    scores = cap * torch.tanh(q @ k.mT * (q.shape[-1] ** -0.5 / cap))
    return scores, scores if call.bias is None else scores + call.bias


def _by_group(kv_heads: int, *tensors_1H: Tensor) -> list[Tensor]:
    """Gives the heads that share a key a dimension of their own, and computes in float32 or better."""
    return [
        x.unflatten(1, (kv_heads, -1)).to(torch.promote_types(x.dtype, torch.float32)) for x in tensors_1H
    ]


def _forward_call(call: _Call, cap: float | None, *qkv: Tensor) -> tuple[Tensor, ...]:
    if cap is None:
        return compat.cpu_attention(*qkv, 0.0, call.is_causal, attn_mask=call.bias)
    q, k, v = _by_group(qkv[1].shape[1], *qkv)
    _, masked = _capped_scores(q, k, call, cap)
    return (masked.softmax(-1) @ v).flatten(1, 2), masked.logsumexp(-1).flatten(1, 2)


def _backward_call(call: _Call, cap: float | None, *inputs: Tensor) -> tuple[Tensor, ...]:
    if cap is None:
        return compat.cpu_attention_backward(*inputs, 0.0, call.is_causal, attn_mask=call.bias)
    grad, q, k, v, out, lse = _by_group(inputs[2].shape[1], *inputs)
    scores, masked = _capped_scores(q, k, call, cap)
    weights = (masked - lse[..., None]).exp()
    grad_scores = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True))
    grad_products = grad_scores * (1 - (scores / cap) ** 2) * q.shape[-1] ** -0.5
    return (grad_products @ k).flatten(1, 2), (grad_products.mT @ q).sum(2), (weights.mT @ grad).sum(2)


def _at(x_1HN: Tensor, tokens: slice | Tensor) -> Tensor:
    if isinstance(tokens, slice):
        return x_1HN[:, :, tokens]
    return x_1HN[0].transpose(0, 1).index_select(0, tokens).transpose(0, 1)[None]


def _add_at(total_1HND: Tensor, tokens: slice | Tensor, part_1HND: Tensor) -> None:
    if isinstance(tokens, slice):
        total_1HND[:, :, tokens].add_(part_1HND)
    else:
        total_1HND[0].transpose(0, 1).index_add_(0, tokens, part_1HND[0].transpose(0, 1).to(total_1HND.dtype))


def _joined(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp over the keys of two calls."""
    share_of_other = torch.sigmoid(other_lse - lse)[..., None]
    return out.to(lse.dtype).lerp(other_out.to(lse.dtype), share_of_other), torch.logaddexp(lse, other_lse)


def _heads_first(*tensors_NH: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors_NH]


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))


def _gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@torch.library.custom_op("torchtitan_packing::varlen_cpu", mutates_args=())
def varlen_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq: Tensor,
    causal: bool,
    window: int | None,
    soft_cap: float | None,
    sinks_H: Tensor | None,
    cu_seq_k: Tensor | None,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Attention over [tokens, heads, dim]. Also returns the log-sum-exp of each query's scores and sink.

    Where prefixes are shared, `keys` lists the tokens that each segment sees, and `cu_seq_k` divides the list.
    """
    out_NHD, lse_NH = _outputs(q)
    q_1HND, k_1HND, v_1HND, out_1HND, lse_1HN = _heads_first(q, k, v, out_NHD, lse_NH)
    calls = _calls(cu_seq, causal, window, q, cu_seq_k, keys)
    for call in calls if soft_cap is None else _in_query_strips(calls, q.dtype):
        queries = call.queries
        results = _forward_call(
            call, soft_cap, q_1HND[:, :, queries], _at(k_1HND, call.keys), _at(v_1HND, call.keys)
        )
        if call.adds_keys:
            results = _joined(out_1HND[:, :, queries], lse_1HN[:, :, queries], *results)
        out_1HND[:, :, queries], lse_1HN[:, :, queries] = results
    if sinks_H is not None:
        # The kernel's backward pass is exact if the output and the log-sum-exp that it gets include the sink.
        out_NHD *= torch.sigmoid(lse_NH - sinks_H)[..., None]
        lse_NH.copy_(torch.logaddexp(lse_NH, sinks_H))
    return out_NHD, lse_NH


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
    soft_cap: float | None,
    cu_seq_k: Tensor | None,
    keys: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = [x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v)]
    inputs = _heads_first(grad.contiguous(), q, k, v, out, lse)
    totals = _heads_first(*gradients)
    calls = _calls(cu_seq, causal, window, q, cu_seq_k, keys)
    for call in _in_key_strips(calls) if soft_cap is None else _in_query_strips(calls, q.dtype):
        queries, seen = call.queries, call.keys
        spans = (queries, queries, seen, seen, queries, queries)
        parts = _backward_call(call, soft_cap, *map(_at, inputs, spans))
        for total, span, part in zip(totals, (queries, seen, seen), parts):
            _add_at(total, span, part)
    grad_q, grad_k, grad_v = (gradient.to(q.dtype) for gradient in gradients)
    return grad_q, grad_k, grad_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, cu_seq, ctx.causal, ctx.window, ctx.soft_cap, sinks_H, *keys = inputs
    ctx.save_for_backward(q, k, v, *output, cu_seq, sinks_H, *keys)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, cu_seq, sinks_H, *keys = ctx.saved_tensors
    gradients = _varlen_cpu_backward(
        grad, q, k, v, out, lse, cu_seq, ctx.causal, ctx.window, ctx.soft_cap, *keys
    )
    grad_sinks_H = None
    if sinks_H is not None:
        share_of_sink_NH = (sinks_H - lse).exp()
        grad_sinks_H = -(share_of_sink_NH * (grad * out).sum(-1, dtype=lse.dtype)).sum(0).to(sinks_H.dtype)
    return *gradients, None, None, None, None, grad_sinks_H, None, None


varlen_cpu.register_fake(_outputs)
varlen_cpu.register_autograd(_backward, setup_context=_save)
_varlen_cpu_backward.register_fake(_gradients)
