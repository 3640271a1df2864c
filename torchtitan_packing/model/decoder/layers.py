"""The layers of the Decoder, under torchtitan's parameter names: RoPE, RMSNorm, SwiGLU and attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from torchtitan_packing.model.attention.backends import attend
from torchtitan_packing.model.decoder.config import DecoderConfig
from torchtitan_packing.segments import Mask


def frequencies(config: DecoderConfig) -> Tensor:
    """The angle that each pair of channels turns by from one position to the next."""
    exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32, device="cpu") / config.head_size
    plain = 1.0 / config.rope_theta**exponents
    scaling = config.rope_scaling_args
    if scaling is None:
        return plain
    turns = scaling.original_max_position_embeddings / (2 * math.pi / plain)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    kept = kept.clamp(0, 1)
    return (1 - kept) * plain / scaling.scaling_factor + kept * plain


class RotaryEmbedding(nn.Module):
    """Turns positions into the rotation that all layers of one forward pass share."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        # Not a buffer: `.to(bfloat16)` would round one, and `to_empty` would lose it.
        self.frequencies = frequencies(config)

    def forward(self, positions_BT: Tensor) -> Tensor:
        """Cosines and sines in float32, as [B, T, 1, D / 2, 2]."""
        if positions_BT.is_meta:
            per_position = self.frequencies.to("meta")
        else:
            per_position = self.frequencies = self.frequencies.to(positions_BT.device)
        angles = positions_BT[:, :, None, None] * per_position
        return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rotate(x_BTHD: Tensor, rotation: Tensor) -> Tensor:
    pairs = x_BTHD.to(torch.promote_types(x_BTHD.dtype, rotation.dtype)).unflatten(-1, (-1, 2))
    # The complex product is one kernel in eager mode, but the compiler can only fuse the real form.
    if torch.compiler.is_compiling():
        (x, y) = pairs.unbind(-1)
        (cos, sin) = rotation.unbind(-1)
        turned = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
    return turned.flatten(-2).type_as(x_BTHD)


# RMSNorm and SwiGLU with backward passes of their own, for eager mode on CPU.
#
# There torch runs each as a chain of small operators, which all allocate and mostly keep their results.
# These forms keep only their inputs and work in place. Elsewhere torch's own forms are used.


def _eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # In lower precision, torch's form does its sums in float32.
        if _eager_on_cpu(x) and x.dtype == self.weight.dtype == torch.float32:
            return _RMSNorm.apply(x, self.weight, self.eps)
        return super().forward(x)


def swiglu(gate: Tensor, value: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, value) if _eager_on_cpu(gate) else F.silu(gate) * value


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = x * x
        scale = out.mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return torch.mul(x, scale, out=out).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        product = grad * x
        grad_weight = scale.flatten() @ product.flatten(0, -2)
        along_x = (product @ weight)[..., None] * scale.square() / len(weight)
        grad_x = torch.mul(grad, weight, out=product).addcmul_(x, along_x, value=-1).mul_(scale)
        return grad_x, grad_weight, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(gate, value)
        return F.silu(gate).mul_(value)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, value = ctx.saved_tensors
        grad_gate = grad * value
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, F.silu(gate).mul_(grad)


class InnerAttention(nn.Module):
    """Attention proper. It is a module so that context parallelism can wrap it from outside."""

    def forward(self, q_BTHD: Tensor, k_BTHD: Tensor, v_BTHD: Tensor, mask: Mask | None) -> Tensor:
        return attend(q_BTHD, k_BTHD, v_BTHD, mask)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.wq = nn.Linear(config.dim, config.n_heads * config.head_size, bias=False)
        self.wk = nn.Linear(config.dim, config.kv_heads * config.head_size, bias=False)
        self.wv = nn.Linear(config.dim, config.kv_heads * config.head_size, bias=False)
        self.wo = nn.Linear(config.n_heads * config.head_size, config.dim, bias=False)
        self.inner_attention = InnerAttention()

    def forward(self, x_BTC: Tensor, rotation: Tensor, mask: Mask | None) -> Tensor:
        heads = (-1, self.head_size)
        q_BTHD = rotate(self.wq(x_BTC).unflatten(-1, heads), rotation)
        k_BTHD = rotate(self.wk(x_BTC).unflatten(-1, heads), rotation)
        v_BTHD = self.wv(x_BTC).unflatten(-1, heads)
        return self.wo(self.inner_attention(q_BTHD, k_BTHD, v_BTHD, mask).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.dim, config.ffn_dim, bias=False)
        self.w2 = nn.Linear(config.ffn_dim, config.dim, bias=False)
        self.w3 = nn.Linear(config.dim, config.ffn_dim, bias=False)

    def forward(self, x_BTC: Tensor) -> Tensor:
        return self.w2(swiglu(self.w1(x_BTC), self.w3(x_BTC)))


class TransformerBlock(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feed_forward = FeedForward(config)
        self.attention_norm = RMSNorm(config.dim, eps=config.norm_eps)
        self.ffn_norm = RMSNorm(config.dim, eps=config.norm_eps)

    def forward(self, x_BTC: Tensor, rotation: Tensor, mask: Mask | None) -> Tensor:
        x_BTC = x_BTC + self.attention(self.attention_norm(x_BTC), rotation, mask)
        return x_BTC + self.feed_forward(self.ffn_norm(x_BTC))
