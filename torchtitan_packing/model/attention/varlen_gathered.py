"""Variable-length attention on CUDA for rows that share prefixes: FlashAttention on gathered keys.

Each segment's keys are copied side by side. Where there are more keys than queries, the kernel aligns the
causal mask and the window with the last key, which is where a segment's own tokens stand.

All the copies together are as long as the separate documents, which can be hundreds of times the batch.
So this operator gathers for a few segments at a time, keeps no copy, and gathers again in the backward pass.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan_packing import compat

KEYS_PER_TOKEN = 2
"""One call of the kernel takes at most this many keys for each token of the batch."""


class _Call(NamedTuple):
    queries: slice
    keys: Tensor
    layout: tuple[Tensor, Tensor, int, int]
    """The kernel's `cu_seq_q`, `cu_seq_k`, `max_q` and `max_k`."""


def _calls(cu_seq_q: Tensor, cu_seq_k: Tensor, tokens: Tensor, bounds_on_host: Tensor) -> Iterator[_Call]:
    query_bounds, key_bounds = bounds_on_host.tolist()
    most_keys = KEYS_PER_TOKEN * query_bounds[-1]
    first = 0
    while first < len(key_bounds) - 1:
        last = bisect_right(key_bounds, key_bounds[first] + most_keys) - 1
        edges = slice(first, last + 1)
        # With a longest segment of 1, the kernel would take a path that is meant for decoding.
        max_q, max_k = bounds_on_host[:, edges].diff().amax(1).clamp(min=2).tolist()
        yield _Call(
            slice(query_bounds[first], query_bounds[last]),
            tokens[key_bounds[first] : key_bounds[last]],
            (cu_seq_q[edges] - query_bounds[first], cu_seq_k[edges] - key_bounds[first], max_q, max_k),
        )
        first = last


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


def _gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@torch.library.custom_op("torchtitan_packing::varlen_gathered", mutates_args=())
def varlen_gathered(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    tokens: Tensor,
    bounds_on_host: Tensor,
    reach: int,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Causal attention over [tokens, heads, dim], and the log-sum-exp of the scores as [heads, tokens].

    A query sees `reach` keys before itself, or all of them if that is -1.
    """
    out_NHD, lse_HN = _outputs(q)
    for queries, keys, layout in _calls(cu_seq_q, cu_seq_k, tokens, bounds_on_host):
        qkv = q[queries].contiguous(), k.index_select(0, keys), v.index_select(0, keys)
        out_NHD[queries], lse_HN[:, queries] = compat.flash_attention(*qkv, *layout, reach=reach, scale=scale)
    return out_NHD, lse_HN


@torch.library.custom_op("torchtitan_packing::varlen_gathered_backward", mutates_args=())
def _varlen_gathered_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    tokens: Tensor,
    bounds_on_host: Tensor,
    reach: int,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q = q.new_empty(q.shape)
    # A shared key's gradient is a sum over many documents, which 16 bits would round at each term.
    grad_k, grad_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
    for queries, keys, layout in _calls(cu_seq_q, cu_seq_k, tokens, bounds_on_host):
        qkv = q[queries].contiguous(), k.index_select(0, keys), v.index_select(0, keys)
        results = out[queries], lse[:, queries].contiguous()
        grad_q[queries], part_k, part_v = compat.flash_attention_backward(
            grad[queries].contiguous(), *qkv, *results, *layout, reach=reach, scale=scale
        )
        grad_k.index_add_(0, keys, part_k.float())
        grad_v.index_add_(0, keys, part_v.float())
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, *layout, ctx.reach, ctx.scale = inputs
    ctx.save_for_backward(q, k, v, *output, *layout)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _varlen_gathered_backward(grad, *ctx.saved_tensors, ctx.reach, ctx.scale)
    return *gradients, None, None, None, None, None, None


varlen_gathered.register_fake(_outputs)
varlen_gathered.register_autograd(_backward, setup_context=_save)
_varlen_gathered_backward.register_fake(_gradients)


def scratch_bytes(op: Any, args: tuple[Any, ...]) -> int:
    """The most memory that `op` takes while it runs, if it is this backward pass, whose insides a trace lacks."""
    if op is not torch.ops.torchtitan_packing.varlen_gathered_backward.default:
        return 0
    _, q, k, *_ = args
    sums_in_float32 = 4
    # A gathered key has its key and value, their gradients, and one of those in float32.
    return 2 * q.nbytes + (sums_in_float32 + 6 * KEYS_PER_TOKEN) * k.nbytes
