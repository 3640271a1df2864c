"""The LM head and its cross-entropy, on targets only and a chunk at a time, so few logits ever exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_packing import compat
from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.segments.lengths import upload

CHUNK_TOKENS = 1024

ChunkLoss = Callable[[Tensor, Tensor, bool, float | None, float], tuple[Tensor, Tensor, Tensor | None]]


def chunk_loss(
    logits_NV: Tensor, labels_N: Tensor, with_gradient: bool, cap: float | None = None, z_weight: float = 0.0
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns each target's `loss` and log-sum-exp `z` in float32, and the logits' gradient.

    The gradient is that of `sum(loss + z_weight * z**2)`.
    """
    wide = torch.promote_types(logits_NV.dtype, torch.float32)
    capped_NV = logits_NV if cap is None else (logits_NV.to(wide) / cap).tanh_().mul_(cap)
    log_p_NV = capped_NV.log_softmax(-1, dtype=wide)
    loss = F.nll_loss(log_p_NV, labels_N, reduction="none")
    labels_N1 = labels_N[:, None]
    z_N = loss + capped_NV.gather(1, labels_N1)[:, 0]
    if not with_gradient:
        return loss, z_N, None
    p_NV = log_p_NV.exp_()
    if z_weight:
        p_NV.mul_(1 + 2 * z_weight * z_N[:, None])
    # The comparison fuses into one pass when compiled. In eager mode it would be another [N, V] tensor.
    if torch.compiler.is_compiling():
        is_label_NV = torch.arange(logits_NV.shape[1], device=labels_N.device) == labels_N1
        gradient_NV = p_NV - is_label_NV.to(p_NV.dtype)
    else:
        gradient_NV = p_NV.scatter_add_(1, labels_N1, p_NV.new_full(labels_N1.shape, -1))
    if cap is not None:
        gradient_NV.addcmul_(gradient_NV, capped_NV.square_(), value=-(cap**-2))
    return loss, z_N, gradient_NV.to(logits_NV.dtype)


def compiled_chunk_loss(backend: str) -> ChunkLoss:
    """Compiles `chunk_loss` for one shape. A short chunk is padded, so no number of targets compiles it again."""
    compiled = compat.compile_for_each_shape(chunk_loss, backend=backend, fullgraph=True)

    def padded(logits_NV: Tensor, labels_N: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        count = len(labels_N)
        if missing := -count % CHUNK_TOKENS:
            logits_NV = F.pad(logits_NV, (0, 0, 0, missing))
        loss, z_N, gradient_NV = compiled(logits_NV, F.pad(labels_N, (0, missing)), *options)
        return loss[:count], z_N[:count], None if gradient_NV is None else gradient_NV[:count]

    return padded


def chunked_cross_entropy(
    hidden: Tensor,
    weight_VC: Tensor,
    labels: Tensor,
    *,
    loss_weights: Tensor | None = None,
    bias: Tensor | None = None,
    cap: float | None = None,
    chunk_tokens: int = CHUNK_TOKENS,
    loss_of_chunk: ChunkLoss = chunk_loss,
    token_losses: Tensor | None = None,
    z_weight: float = 0.0,
    z_total: Tensor | None = None,
) -> Tensor:
    """Returns the float32 sum of the targets' losses under the logits `hidden @ weight_VC.T + bias`.

    Pass `labels` on the host: the targets are found there, so labels on a GPU cost a host sync.
    `loss_weights` have their shape and lie beside them. They multiply each target's loss and z-loss.
    With a `cap`, the logits become `cap * tanh(logits / cap)`.
    Each target's unweighted loss is written to its place in `token_losses`, which has the shape of `labels`.
    The z-loss, which is the sum of the targets' squared log-sum-exps, is added to `z_total`. It is not in the
    returned value, but `z_weight` times it is in the gradient.
    """
    labels = labels.cpu().flatten().long()
    places_N = (labels != IGNORE_INDEX).nonzero().flatten()
    factors_N = None
    if loss_weights is not None:
        factors_N = upload(loss_weights.cpu().flatten()[places_N].float(), hidden.device)
    inputs = (hidden, weight_VC, bias)
    with_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    return _ChunkedCrossEntropy.apply(
        hidden.flatten(0, -2),
        weight_VC,
        bias,
        cap,
        upload(places_N, hidden.device),
        upload(labels[places_N], hidden.device),
        factors_N,
        chunk_tokens,
        loss_of_chunk,
        with_gradient,
        token_losses,
        z_weight,
        z_total,
    )


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total`, whose dtype may be wider than theirs."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(total.device)[0] >= 8:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)  # no temporary, and no rounding
    else:
        total += left @ right


def _weighted(x: Tensor, factors_N: Tensor | None) -> Tensor:
    """Multiplies each target's entries by its float32 factor. Only the product is rounded."""
    if factors_N is None:
        return x
    return (x * (factors_N if x.ndim == 1 else factors_N[:, None])).to(x.dtype)


def _weighted_sum(x_NV: Tensor, factors_N: Tensor | None) -> Tensor:
    """Sums over the targets, and makes no other [N, V] tensor."""
    if factors_N is None:
        return x_NV.sum(0)
    # A product needs one dtype, so what rounding takes from the factors goes into a second row.
    rounded_N = factors_N.to(x_NV.dtype)
    rest_N = (factors_N - rounded_N).to(x_NV.dtype)
    return (torch.stack([rounded_N, rest_N]) @ x_NV).sum(
        0, dtype=torch.promote_types(x_NV.dtype, torch.float32)
    )


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes the gradients while a chunk's logits exist, so nothing is computed twice.

    Of the T tokens, the N at `places_N` are targets. Their loss weights, `factors_N`, are applied to [N, C]
    tensors, which are far smaller than the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden_TC: Tensor,
        weight_VC: Tensor,
        bias_V: Tensor | None,
        cap: float | None,
        places_N: Tensor,
        labels_N: Tensor,
        factors_N: Tensor | None,
        chunk_tokens: int,
        loss_of_chunk: ChunkLoss,
        with_gradient: bool,
        token_losses: Tensor | None,
        z_weight: float,
        z_total: Tensor | None,
    ) -> Tensor:
        wide = torch.promote_types(weight_VC.dtype, torch.float32)
        total = hidden_TC.new_zeros((), dtype=wide)
        if with_gradient:
            grad_hidden_TC = torch.zeros_like(hidden_TC)
            # Chunks add up in float32: in bfloat16 each would round the sum again.
            grad_weight_VC = torch.zeros_like(weight_VC, dtype=wide) if ctx.needs_input_grad[1] else None
            grad_bias_V = weight_VC.new_zeros(len(weight_VC), dtype=wide) if ctx.needs_input_grad[2] else None
            ctx.save_for_backward(grad_hidden_TC, grad_weight_VC, grad_bias_V)
        for start in range(0, len(labels_N), chunk_tokens):
            places = places_N[start : start + chunk_tokens]
            labels = labels_N[start : start + chunk_tokens]
            factors = None if factors_N is None else factors_N[start : start + chunk_tokens]
            hidden = hidden_TC.index_select(0, places)
            loss, z, grad_logits = loss_of_chunk(
                F.linear(hidden, weight_VC, bias_V), labels, with_gradient, cap, z_weight
            )
            total += _weighted(loss, factors).sum()
            if z_total is not None:
                z_total += _weighted(z.square(), factors).sum()
            if token_losses is not None:
                token_losses.view(-1).index_copy_(0, places, loss.to(token_losses.dtype))
            if grad_logits is None:
                continue
            grad_hidden_TC.index_copy_(0, places, _weighted(grad_logits @ weight_VC, factors))
            if grad_weight_VC is not None:
                _add_product(grad_weight_VC, grad_logits.T, _weighted(hidden, factors))
            if grad_bias_V is not None:
                grad_bias_V += _weighted_sum(grad_logits, factors)
            del grad_logits
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden_TC, grad_weight_VC, grad_bias_V = ctx.saved_tensors
        scaled_VC = None
        if grad_weight_VC is not None:
            dtype = grad_hidden_TC.dtype
            in_place = grad_weight_VC.dtype == dtype
            scaled_VC = grad_weight_VC if in_place else torch.empty_like(grad_weight_VC, dtype=dtype)
            torch.mul(grad_weight_VC, grad, out=scaled_VC)
        scaled_V = None if grad_bias_V is None else (grad_bias_V * grad).to(grad_hidden_TC.dtype)
        # A 0-dim factor would be rounded to bfloat16 first, which biases every gradient alike.
        return (grad_hidden_TC * grad[None]).to(grad_hidden_TC.dtype), scaled_VC, scaled_V, *[None] * 10
