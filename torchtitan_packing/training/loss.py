"""Cross-entropy from hidden states, a chunk of tokens at a time, so that all logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_packing.segments import IGNORE_INDEX

CHUNK_TOKENS = 1024

ChunkLoss = Callable[[Tensor, Tensor, bool, float | None], tuple[Tensor, Tensor | None]]


def chunk_loss(
    logits_NV: Tensor, labels_N: Tensor, with_gradient: bool, cap: float | None = None
) -> tuple[Tensor, Tensor | None]:
    """Each token's loss in float32, and the sum's gradient by the logits, which is junk off the targets."""
    wide = torch.promote_types(logits_NV.dtype, torch.float32)
    capped_NV = logits_NV if cap is None else (logits_NV.to(wide) / cap).tanh_().mul_(cap)
    log_p_NV = capped_NV.log_softmax(-1, dtype=wide)
    loss = F.nll_loss(log_p_NV, labels_N, ignore_index=IGNORE_INDEX, reduction="none")
    if not with_gradient:
        return loss, None
    labels_N1 = labels_N.clamp(min=0)[:, None]
    # The comparison fuses into one pass when compiled. In eager mode it would be another [N, V] tensor.
    if torch.compiler.is_compiling():
        is_label_NV = torch.arange(logits_NV.shape[1], device=labels_N.device) == labels_N1
        gradient_NV = log_p_NV.exp() - is_label_NV.to(log_p_NV.dtype)
    else:
        gradient_NV = log_p_NV.exp_().scatter_add_(1, labels_N1, log_p_NV.new_full(labels_N1.shape, -1))
    if cap is not None:
        gradient_NV.addcmul_(gradient_NV, capped_NV.square_(), value=-(cap**-2))
    return loss, gradient_NV.to(logits_NV.dtype)


def chunked_cross_entropy(
    hidden: Tensor,
    weight_VC: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    cap: float | None = None,
    chunk_tokens: int = CHUNK_TOKENS,
    loss_of_chunk: ChunkLoss = chunk_loss,
    token_losses: Tensor | None = None,
) -> Tensor:
    """The float32 sum of the targets' losses, maybe of none, under the logits `hidden @ weight_VC.T + bias`.

    With a `cap`, they become `cap * tanh(logits / cap)`.
    `token_losses`, of the shape of `labels`, is filled with the terms of that sum.
    """
    inputs = (hidden, weight_VC, bias)
    with_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    return _ChunkedCrossEntropy.apply(
        hidden.flatten(0, -2),
        weight_VC,
        bias,
        cap,
        labels.flatten().long(),
        chunk_tokens,
        loss_of_chunk,
        with_gradient,
        token_losses,
    )


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes the gradients while a chunk's logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_NC: Tensor,
        weight_VC: Tensor,
        bias_V: Tensor | None,
        cap: float | None,
        labels_N: Tensor,
        chunk_tokens: int,
        loss_of_chunk: ChunkLoss,
        with_gradient: bool,
        token_losses: Tensor | None,
    ) -> Tensor:
        wide = torch.promote_types(weight_VC.dtype, torch.float32)
        total = hidden_NC.new_zeros((), dtype=wide)
        if with_gradient:
            grad_hidden_NC = torch.empty_like(hidden_NC)
            # Chunks add up in float32: in bfloat16 each would round the sum again.
            grad_weight_VC = torch.zeros_like(weight_VC, dtype=wide) if ctx.needs_input_grad[1] else None
            grad_bias_V = weight_VC.new_zeros(len(weight_VC), dtype=wide) if ctx.needs_input_grad[2] else None
            ctx.save_for_backward(grad_hidden_NC, grad_weight_VC, grad_bias_V)
        for start in range(0, len(labels_N), chunk_tokens):
            chunk = slice(start, start + chunk_tokens)
            loss, grad_logits = loss_of_chunk(
                F.linear(hidden_NC[chunk], weight_VC, bias_V), labels_N[chunk], with_gradient, cap
            )
            total += loss.sum()
            if token_losses is not None:
                token_losses.view(-1)[chunk] = loss
            if grad_logits is None:
                continue
            is_target = (labels_N[chunk] != IGNORE_INDEX)[:, None]
            grad_hidden_NC[chunk] = (grad_logits @ weight_VC) * is_target
            if grad_weight_VC is not None and grad_logits.dtype == wide:
                grad_weight_VC.addmm_(grad_logits.T, hidden_NC[chunk] * is_target)
            elif grad_weight_VC is not None:
                grad_weight_VC += grad_logits.T @ (hidden_NC[chunk] * is_target)
            if grad_bias_V is not None:
                grad_bias_V += is_target[:, 0].to(grad_logits.dtype) @ grad_logits
            del grad_logits
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden_NC, grad_weight_VC, grad_bias_V = ctx.saved_tensors
        scaled_VC = None
        if grad_weight_VC is not None:
            scaled_VC = torch.empty_like(grad_weight_VC, dtype=grad_hidden_NC.dtype)
            torch.mul(grad_weight_VC, grad, out=scaled_VC)
        scaled_V = None if grad_bias_V is None else (grad_bias_V * grad).to(grad_hidden_NC.dtype)
        # A 0-dim factor would be rounded to bfloat16 first, which biases every gradient alike.
        return (grad_hidden_NC * grad[None]).to(grad_hidden_NC.dtype), scaled_VC, scaled_V, *[None] * 6
