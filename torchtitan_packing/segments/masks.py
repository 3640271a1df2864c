"""Builds the document mask in the form that each of the three attention backends takes.

Every mask here is one inequality: query q sees the keys `first[q] <= kv < end[q]`. The range includes
q itself, and neither bound decreases as q grows.

Where documents share prefixes, the range may hold other branches, and `first` may decrease. The inequality
is then `first[q] <= kv <= q < hidden_from[kv]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from torchtitan_packing import compat
from torchtitan_packing.segments.lengths import Segments, upload
from torchtitan_packing.segments.trees import gathered_keys, visible_ranges

BLOCK = 128


class GatheredKeys:
    """Which keys and values the kernel takes, where documents share prefixes.

    This is no tuple or dataclass, because FSDP would move the tensors of one to the device.
    """

    def __init__(self, tokens: Tensor, cu_seq: Tensor, bounds_on_host: Tensor) -> None:
        self.tokens = tokens
        """int32 indices into the B * T tokens. `cu_seq_k` divides them among the segments."""
        self.cu_seq = cu_seq
        """`cu_seq_k` again. A graph that read it from the mask would trip torch's guards on a plain one."""
        self.bounds_on_host = bounds_on_host
        """`cu_seq_q` and `cu_seq_k`, stacked."""


class VarlenMetadata(NamedTuple):
    """The segments of a batch as a variable-length attention kernel takes them."""

    cu_seq_q: Tensor
    """int32 boundaries over the B * T tokens, from 0. With `chunk`, each chunk is a segment."""
    cu_seq_k: Tensor
    max_q: int
    """The length of the longest segment."""
    max_k: int
    causal: bool = True
    window: int | None = None
    shape: tuple[int, int] | None = None
    """(B, T), so that a mask for another batch is noticed without reading the device."""
    gathered: GatheredKeys | None = None
    """If set, the kernel must take `k[gathered.tokens]` and `v[gathered.tokens]`, and be causal from the end."""

    @property
    def window_size(self) -> tuple[int, int]:
        """How many keys a token sees before and after itself, -1 for all: `varlen_attn`'s argument."""
        reach = -1 if self.window is None else self.window - 1
        return reach, 0 if self.causal else reach


Mask = Tensor | BlockMask | VarlenMetadata


def mask_from_seq_lens(
    seq_lens: Tensor,
    attn_type: str = "flex",
    *,
    shared_lens: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
) -> Mask:
    """Returns the mask that keeps attention inside each document.

    Args:
        attn_type: "sdpa" gives a bool [B, 1, T, T] (True = may attend), "flex" a `BlockMask`, and
            "varlen" a `VarlenMetadata`.
        shared_lens: how many leading tokens of the document before it each segment also sees.
        causal: whether a token is kept from seeing later ones.
        window: a token sees itself and the `window - 1` before it (and after it, if not causal).
        chunk: attention stays inside chunks of this many tokens, counted from the document's start.
    """
    if attn_type not in ("sdpa", "flex", "varlen"):
        raise ValueError(f"attn_type must be 'sdpa', 'flex' or 'varlen', not {attn_type!r}.")
    for name, size in (("window", window), ("chunk", chunk)):
        if size is not None and size < 1:
            raise ValueError(f"{name} must be at least 1, or None, not {size}.")
    if shared_lens is not None and not causal:
        raise ValueError(
            "shared_lens needs causal=True: a shared token cannot see the rest of each document."
        )
    segments = Segments.of(seq_lens, shared_lens)
    if segments.shared is not None:
        return _tree_mask(segments, attn_type, window, chunk)
    if chunk is not None:
        segments = segments.in_chunks(chunk)
    if attn_type == "varlen":
        return _varlen_metadata(segments, causal, window)

    columns = torch.arange(segments.shape[1], device=segments.device)
    first_BT = segments.starts()
    end_BT = (columns + 1).expand(segments.shape) if causal else segments.ends()
    if window is not None:
        first_BT = torch.maximum(first_BT, columns - (window - 1))
        end_BT = torch.minimum(end_BT, columns + window)
    if attn_type == "sdpa":
        return (first_BT[:, None, :, None] <= columns).logical_and_(columns < end_BT[:, None, :, None])
    return _block_mask(first_BT, end_BT, causal)


def _tree_mask(segments: Segments, attn_type: str, window: int | None, chunk: int | None) -> Mask:
    if attn_type == "varlen":
        return _tree_varlen_metadata(segments, window, chunk)
    first_BT, hidden_from_BT = upload(visible_ranges(segments, window, chunk), segments.device)
    if attn_type == "flex":
        return _tree_block_mask(first_BT, hidden_from_BT)
    keys = torch.arange(segments.shape[1], device=segments.device)
    queries = keys[:, None]
    sees_B1QK = (first_BT[:, None, :, None] <= keys).logical_and_(keys <= queries)
    return sees_B1QK.logical_and_(queries < hidden_from_BT[:, None, None, :])


def _tree_varlen_metadata(segments: Segments, window: int | None, chunk: int | None) -> VarlenMetadata:
    tokens, counts = gathered_keys(segments, window, chunk)
    bounds = F.pad(counts, (1, 0)).cumsum(1, dtype=torch.int32)
    cu_seq_q, cu_seq_k, tokens = (upload(x.clone(), segments.device) for x in (*bounds, tokens))
    if not torch.compiler.is_compiling():
        for varying in (cu_seq_q, cu_seq_k, tokens, bounds):
            compat.mark_dynamic(varying, varying.ndim - 1)
    max_q, max_k = counts.amax(1).tolist()
    gathered = GatheredKeys(tokens, cu_seq_k, bounds)
    return VarlenMetadata(cu_seq_q, cu_seq_k, max_q, max_k, True, window, segments.shape, gathered)


def _varlen_metadata(segments: Segments, causal: bool, window: int | None) -> VarlenMetadata:
    lengths = F.pad(segments.lengths, (1, 0))
    cu_seq = upload(lengths.cumsum(0, dtype=torch.int32), segments.device)
    if not torch.compiler.is_compiling():
        # The number of segments varies from batch to batch, and must not be compiled in.
        compat.mark_dynamic(cu_seq, 0)
    longest = int(lengths.max())
    return VarlenMetadata(cu_seq, cu_seq, longest, longest, causal, window, segments.shape)


def _block_mask(first_BT: Tensor, end_BT: Tensor, causal: bool) -> BlockMask:
    """Classifies blocks from the bounds of their top and bottom queries: (T / BLOCK)² work per row."""
    length = first_BT.shape[1]
    # Kernels may evaluate the mask over the whole of a last, short block. Its spare queries see nothing,
    # which also keeps that block from counting as full.
    spare = -length % BLOCK
    first = F.pad(first_BT.int(), (0, spare), value=length)
    end = F.pad(end_BT.int(), (0, spare), value=length)

    key_start = torch.arange(0, length, BLOCK, dtype=torch.int32, device=first.device)
    key_end = key_start + BLOCK
    top = slice(0, None, BLOCK)
    bottom = slice(BLOCK - 1, None, BLOCK)
    seen_B1QK = (first[:, None, top, None] < key_end) & (key_start < end[:, None, bottom, None])
    full_B1QK = (first[:, None, bottom, None] <= key_start) & (key_end <= end[:, None, top, None])

    def causal_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (first[b, q] <= kv) & (kv <= q)

    def bidirectional_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (first[b, q] <= kv) & (kv < end[b, q])

    return _listed(seen_B1QK, full_B1QK, length, causal_mod if causal else bidirectional_mod)


def _tree_block_mask(first_BT: Tensor, hidden_from_BT: Tensor) -> BlockMask:
    """Classifies blocks from the extremes of each bound. With a window or chunks, a few seen ones are empty."""
    length = first_BT.shape[1]
    spare = -length % BLOCK
    first = F.pad(first_BT.int(), (0, spare), value=length)
    hidden_from = F.pad(hidden_from_BT.int(), (0, spare), value=0)
    least_first, most_first = first.unflatten(1, (1, -1, 1, BLOCK)).aminmax(dim=-1)
    least_hidden, most_hidden = hidden_from.unflatten(1, (1, 1, -1, BLOCK)).aminmax(dim=-1)

    key_start = torch.arange(0, length, BLOCK, dtype=torch.int32, device=first.device)
    top = key_start[:, None]
    seen_B1QK = (least_first < key_start + BLOCK) & (key_start <= top) & (top < most_hidden)
    full_B1QK = (most_first <= key_start) & (key_start < top) & (top + BLOCK <= least_hidden)

    def tree_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (first[b, q] <= kv) & (kv <= q) & (q < hidden_from[b, kv])

    return _listed(seen_B1QK, full_B1QK, length, tree_mod)


def _listed(seen_B1QK: Tensor, full_B1QK: Tensor, length: int, mask_mod: Callable[..., Tensor]) -> BlockMask:
    partial_B1QK = seen_B1QK ^ full_B1QK
    return BlockMask(
        (length, length),
        *_block_list(partial_B1QK),
        *_block_list(full_B1QK),
        *_block_list(partial_B1QK.mT),
        *_block_list(full_B1QK.mT),
        BLOCK_SIZE=(BLOCK, BLOCK),
        mask_mod=mask_mod,
    )


def _block_list(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Returns, for each row of blocks, the number of chosen blocks and all indices, the chosen ones first."""
    chosen = chosen.to(torch.int8, memory_format=torch.contiguous_format)
    order = chosen.argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1, dtype=torch.int32), order.to(torch.int32, memory_format=torch.contiguous_format)
