"""The three attention backends behind one call on [B, T, heads, dim] tensors, and the choice among them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention.varlen_cpu import varlen_cpu
from torchtitan_packing.model.attention.varlen_gathered import varlen_gathered
from torchtitan_packing.model.settings import BACKENDS
from torchtitan_packing.segments import Mask, VarlenMetadata

_WIDEST_FLASH_HEAD = 256


def default_attn_type(attn_type: str, device_type: str, dtype: torch.dtype, head_size: int | None) -> str:
    """`attn_type`, with "auto" replaced by the fastest backend that can run.

    `dtype` is the one that attention computes in, and `head_size` that of the widest head, if it is known.
    """
    if attn_type != "auto":
        return attn_type
    if device_type == "cuda":
        return "flex" if _varlen_needs(dtype, head_size) else "varlen"
    return "varlen" if device_type in ("cpu", "meta") else "sdpa"


def for_changed_scores(attn_type: str, device_type: str) -> str:
    """The `attn_type` of a model with a soft cap or sinks. On CUDA, "auto" takes the backend that fuses them."""
    return "flex" if attn_type == "auto" and device_type == "cuda" else attn_type


def resolve_attn_type(
    attn_type: str, device_type: str, dtype: torch.dtype, training: bool, head_size: int | None = None
) -> str:
    """The backend that `attn_type` stands for, or a `UserError` if it cannot run like this."""
    attn_type = default_attn_type(attn_type, device_type, dtype, head_size)
    if attn_type not in BACKENDS:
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
    """The dtype of `model`'s forward pass. Under FSDP or autocast, it differs from that of the weights."""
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
    """Describes the requirement of FlashAttention that this run does not meet, if there is one."""
    if dtype not in (torch.bfloat16, torch.float16):
        return f"bfloat16 or float16 on CUDA (see training.mixed_precision_param), not {dtype}"
    if head_size is not None and head_size > _WIDEST_FLASH_HEAD:
        return f"heads of at most {_WIDEST_FLASH_HEAD} on CUDA, not {head_size}"
    if card_generation() in range(8):
        return "a GPU of compute capability 8.0 or later, such as an A100"
    return None


_MASK_TYPES = {"sdpa": Tensor, "flex": BlockMask, "varlen": VarlenMetadata}

_NARROWEST_FLEX_HEAD = 16
_FLASH_HEAD_MULTIPLE = 8

# Releases without this keyword hand grouped heads straight to the kernel, which takes them.
_VARLEN_GQA = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def prepare_mask(mask: Mask, attn_type: str, shape: torch.Size, activations: Tensor) -> Mask:
    """Checks `mask` against the backend and the batch's `shape`, once for all layers that share it.

    Under "auto", any of the three forms is taken, and chooses the backend.
    """
    form = next((name for name, cls in _MASK_TYPES.items() if isinstance(mask, cls)), None)
    if form is None or attn_type not in ("auto", form):
        raise UserError(
            f"attn_type = {attn_type!r} cannot use a {type(mask).__name__} as its mask. "
            "Pass the result of model.get_attention_masks(seq_lens)."
        )
    device_type = activations.device.type
    dtype = under_autocast(activations.dtype, device_type)
    resolve_attn_type(form, device_type, dtype, training=activations.requires_grad)

    rows, length = shape
    if isinstance(mask, VarlenMetadata):
        found: tuple[int, ...] = mask.shape or (rows, length)
        fits = found == (rows, length)
    else:
        found = tuple(mask.shape)
        fits = len(found) == 4 and found[0] in (1, rows) and found[2:] == (length, length)
    if not fits:
        raise UserError(
            f"A mask of shape {found} does not fit a batch of {rows} rows of {length} tokens. "
            "Build it from this batch's seq_lens with model.get_attention_masks."
        )

    if isinstance(mask, VarlenMetadata):
        if torch.compiler.is_compiling():
            return mask
        # Compiled blocks would take a plain int, or a length of 1, for a constant.
        longest = compat.dynamic_int(max(mask.max_q, 2))
        most_keys = longest if mask.gathered is None else compat.dynamic_int(max(mask.max_k, 2))
        return mask._replace(max_q=longest, max_k=most_keys)
    if isinstance(mask, BlockMask):
        return mask
    if mask.dtype == torch.bool:
        # Given a bool mask, each layer would make and keep an additive copy of its own.
        return torch.full_like(mask, -torch.inf, dtype=dtype).masked_fill_(mask, 0)
    if not mask.is_floating_point():
        raise UserError(f"A dense mask must be bool (True = may attend) or additive, not {mask.dtype}.")
    return mask.to(dtype)


def can_change_scores(mask: Mask | None, query: Tensor, has_sinks: bool) -> bool:
    """Whether `attend` takes a soft cap or sinks with this mask."""
    if isinstance(mask, BlockMask):
        # FlexAttention's CPU kernel gives no log-sum-exp.
        return not (has_sinks and query.is_cpu and not torch.is_grad_enabled())
    return isinstance(mask, VarlenMetadata) and not query.is_cuda


def attend(
    q_BTHD: Tensor,
    k_BTHD: Tensor,
    v_BTHD: Tensor,
    mask: Mask | None,
    soft_cap: float | None = None,
    sinks_H: Tensor | None = None,
) -> Tensor:
    """Attention on the backend that `mask` is for. With no mask it is plain causal.

    With `soft_cap`, a score `s` becomes `soft_cap * tanh(s / soft_cap)`. A head's sink is the score of one more
    key, whose value is zero. Both need a mask that `can_change_scores`.
    """
    if isinstance(mask, BlockMask) and q_BTHD.is_meta:
        # FlexAttention refuses this device, on which only sizes matter. Our operator keeps the same tensors.
        q, k, v = (x.flatten(0, 1) for x in (q_BTHD, k_BTHD, v_BTHD))
        out, _ = varlen_cpu(
            q, k, v, q.new_empty(2, dtype=torch.int32), True, None, soft_cap, sinks_H, None, None
        )
        return out.view_as(q_BTHD)
    if isinstance(mask, BlockMask):
        return _flex(q_BTHD, k_BTHD, v_BTHD, mask, soft_cap, sinks_H)
    if isinstance(mask, VarlenMetadata):
        q, k, v = (x.flatten(0, 1) for x in (q_BTHD, k_BTHD, v_BTHD))
        if not q.is_cpu and soft_cap is None and sinks_H is None:
            return _flash(q, k, v, mask).view_as(q_BTHD)
        keys = (None, None) if mask.gathered is None else (mask.gathered.cu_seq, mask.gathered.tokens)
        out, _ = varlen_cpu(q, k, v, mask.cu_seq_q, mask.causal, mask.window, soft_cap, sinks_H, *keys)
        return out.view_as(q_BTHD)
    q, k, v = (x.transpose(1, 2) for x in (q_BTHD, k_BTHD, v_BTHD))
    group = q.shape[1] // k.shape[1]
    if group > 1 and q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # CUDA's memory-efficient kernel, which these cases need, takes no grouped heads.
        k = k.repeat_interleave(group, dim=1)
        v = v.repeat_interleave(group, dim=1)
        group = 1
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=group > 1)
    return out.transpose(1, 2)


def _flex(
    q_BTHD: Tensor,
    k_BTHD: Tensor,
    v_BTHD: Tensor,
    mask: BlockMask,
    soft_cap: float | None,
    sinks_H: Tensor | None,
) -> Tensor:
    flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex()

    def kernel(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        options |= {"block_mask": mask, "enable_gqa": q.shape[1] > k.shape[1]}
        if soft_cap is not None:
            options["score_mod"] = _capping(soft_cap)
        if sinks_H is None:
            return flex(q, k, v, **options)
        # This needs the gradient of the log-sum-exp, which FlexAttention has and the flash kernels lack.
        out_BHTD, aux = flex(q, k, v, return_aux=AuxRequest(lse=True), **options)
        share_of_keys_BHT = torch.sigmoid(aux.lse - sinks_H[:, None])
        return out_BHTD * share_of_keys_BHT[..., None].to(out_BHTD.dtype)

    q, k, v = (x.transpose(1, 2) for x in (q_BTHD, k_BTHD, v_BTHD))
    return _on_heads_of(max(q.shape[-1], _NARROWEST_FLEX_HEAD), kernel, q, k, v).transpose(1, 2)


def _capping(cap: float) -> Callable[..., Tensor]:
    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    return capped


def _flash(q: Tensor, k: Tensor, v: Tensor, mask: VarlenMetadata) -> Tensor:
    cu_seq = mask.cu_seq_q
    longest = mask.max_q
    size = q.shape[-1]

    def kernel(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if mask.gathered is not None:
            layout = cu_seq, mask.gathered.cu_seq, mask.gathered.tokens, mask.gathered.bounds_on_host
            reach, _ = mask.window_size
            return varlen_gathered(q, k, v, *layout, reach, options.get("scale"))[0]
        options |= {"window_size": mask.window_size, **_VARLEN_GQA}
        # From torch 2.15, varlen would try cuDNN first, and that choice recompiles as `longest` changes.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            # The compiler expects an output with q's strides, but FlashAttention 3 writes a contiguous one.
            return varlen_attn(q.contiguous(), k, v, cu_seq, cu_seq, longest, longest, **options)

    return _on_heads_of(size + -size % _FLASH_HEAD_MULTIPLE, kernel, q, k, v)


def _on_heads_of(size: int, kernel: Callable[..., Any], *qkv: Tensor) -> Tensor:
    """Calls `kernel` on heads that zeros have widened to `size`, which changes no score."""
    own = qkv[0].shape[-1]
    if size == own:
        return kernel(*qkv)
    return kernel(*(F.pad(x, (0, size - own)) for x in qkv), scale=own**-0.5)[..., :own]


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    # Only the compiled kernel skips blocks. Wrapping makes it one operator, whose output per-op
    # activation checkpointing can keep.
    return compat.compile_for_each_shape(flex_attention, options={"wrap_inductor_compiled_regions": True})
