"""RMSNorm and SwiGLU with backward passes of their own, for eager mode on CPU.

There torch runs each as a chain of small operators, which all allocate and mostly keep their results.
These forms keep only their inputs and work in place. Elsewhere torch's own forms are used.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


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
