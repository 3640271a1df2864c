"""The segments of one call of a transformers model, and the ways to run a module on them."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.segments import Mask, mask_from_seq_lens, seq_lens_to
from torchtitan_packing.segments.lengths import Segments, upload

BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
"""The keywords under which transformers hands boundaries to fused kernels."""


class TreesRefused(UserError):
    """A batch has `shared_lens`, but this model, on this backend, would run its segments apart."""


@dataclass(eq=False)
class CallSegments:
    """A batch's `seq_lens`, and the backend that its plain attention runs on."""

    seq_lens: Tensor
    attn_type: str
    head_size: int | None
    attend: Callable[..., Tensor]
    shared_lens: Tensor | None = None
    """None if no segment shares a token."""

    def __post_init__(self) -> None:
        self.segments = Segments.of(self.seq_lens, self.shared_lens)
        self.lengths: list[int] = self.segments.lengths.tolist()
        if self.segments.shared is None:
            self.shared_lens = None

    def refuse_trees(self, reason: str | None) -> None:
        if reason and self.shared_lens is not None:
            raise TreesRefused(
                f"This batch has shared_lens, which the model cannot take: {reason}. "
                'Set packing.share_prefixes = "merge".'
            )

    @cached_property
    def boundaries(self) -> dict[str, Any]:
        """`BOUNDARIES`, for the batch as one row."""
        varlen: Any = mask_from_seq_lens(self.seq_lens, "varlen")
        lengths = self.segments.lengths
        seq_idx = upload(torch.repeat_interleave(lengths).int()[None], self.segments.device)
        return dict(zip(BOUNDARIES, (*varlen[:4], seq_idx)))

    def rows_of(self, value: Any) -> tuple[int, int] | None:
        """The first two dimensions of a tensor that has an entry for each token."""
        rows, width = self.segments.shape
        if isinstance(value, Tensor) and value.shape[:2] in ((rows, width), (1, rows * width)):
            return value.shape[0], value.shape[1]
        return None


RUNNING: ContextVar[CallSegments | None] = ContextVar("layout", default=None)
"""The layout of the forward pass that is under way, for the mask function."""


@dataclass(eq=False)
class PackedMask:
    """Takes the place of transformers' dense mask in a packed call."""

    layout: CallSegments
    ours: Mask | None
    """The mask for our backend. It is None if the model needs more than causality, a window or chunks."""
    alone: Callable[[int], Any]
    """Returns transformers' own mask for one document of the given length."""
    on_device: Callable[[torch.device], "PackedMask"]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedMask":
        """accelerate calls this for layers that a `device_map` has put elsewhere."""
        return self.on_device(torch.device(device))


def seq_lens_of(given: dict[str, Any], shape: torch.Size) -> Tensor | None:
    """The boundaries of a call, in whichever form it has them."""
    if given.get("seq_lens") is not None:
        return given["seq_lens"]
    if given.get("shared_lens") is not None:
        raise UserError("This batch has shared_lens, but no seq_lens. Pass both.")
    rows, width = shape
    row_edges = torch.arange(rows + 1) * width
    if given.get("cu_seq_lens_q") is not None:
        edges = given["cu_seq_lens_q"].cpu().long().unique()
    elif (starts := _restarts(given, shape)) is not None:
        edges = torch.cat([starts, row_edges]).unique()
    else:
        return None
    if edges[-1] != rows * width or not torch.isin(row_edges, edges).all():
        raise UserError(
            f"cu_seq_lens_q ends at {int(edges[-1])}, and does not fit this batch of {rows} rows of {width} "
            "tokens. It must cover every token, and have a boundary where each row starts."
        )
    counts = torch.searchsorted(edges, row_edges).diff().tolist()
    return nn.utils.rnn.pad_sequence(list(edges.diff().split(counts)), batch_first=True)


def _restarts(given: dict[str, Any], shape: torch.Size) -> Tensor | None:
    """Returns the indices at which positions are 0, if transformers itself would treat the call as packed."""
    positions = given.get("position_ids")
    if any(given.get(name) is not None for name in ("attention_mask", "cache", "past_key_values")):
        return None
    if given.get("use_cache") or positions is None or positions.shape != shape:
        return None
    starts = positions.cpu() == 0
    return starts.flatten().nonzero()[:, 0] if starts[:, 1:].any() else None


@torch.compiler.disable
def once_a_segment(function: Callable[..., Any], layout: CallSegments, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` on each segment as on a batch of one document, and joins the results."""
    layout.refuse_trees("one of its layers runs each segment alone")
    kwargs = {name: value for name, value in kwargs.items() if name not in BOUNDARIES}
    rows = _rows(layout, args, kwargs)
    calls = zip(_split(args, layout), _split(tuple(kwargs.values()), layout))
    results = [function(*part, **dict(zip(kwargs, values))) for part, values in calls]
    return _join(results, layout.lengths, rows)


def as_one_row(function: Callable[..., Any], layout: CallSegments, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` as fused kernels want it: on the rows joined into one, with `BOUNDARIES`."""
    layout.refuse_trees("one of its kernels takes only the boundaries of segments")

    def flat(value: Any) -> Any:
        return value.flatten(0, 1)[None] if layout.rows_of(value) else value

    keywords = {name: flat(value) for name, value in kwargs.items()} | layout.boundaries
    return _join([function(*map(flat, args), **keywords)], [sum(layout.lengths)], _rows(layout, args, kwargs))


def on_chunk_edges(
    mixer: Callable[..., Tensor], layout: CallSegments, chunk_size: int, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Calls `mixer` on one row in which each segment repeats its last token up to a multiple of `chunk_size`."""
    lengths = layout.segments.lengths
    device = layout.segments.device
    repeats = torch.ones(sum(layout.lengths), dtype=torch.long)
    repeats[lengths.cumsum(0) - 1] += -lengths % chunk_size
    sources = upload(torch.repeat_interleave(repeats), device)
    padded = replace(layout, seq_lens=seq_lens_to((lengths + -lengths % chunk_size)[None], device))

    def spread(value: Any) -> Any:
        return value[:, sources] if layout.rows_of(value) else value

    keywords = {name: spread(value) for name, value in kwargs.items()} | padded.boundaries
    return mixer(*map(spread, args), **keywords)[:, upload(repeats.cumsum(0) - repeats, device)]


def _rows(layout: CallSegments, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, int]:
    return next(filter(None, map(layout.rows_of, (*args, *kwargs.values()))), layout.segments.shape)


def _split(value: Any, layout: CallSegments) -> Sequence[Any]:
    """Splits an argument into one value for each segment."""
    if isinstance(value, tuple) and value:
        return list(zip(*(_split(item, layout) for item in value)))
    if isinstance(value, PackedMask):
        return [value.alone(length) for length in layout.lengths]
    if layout.rows_of(value):
        return value.flatten(0, 1)[None].split(layout.lengths, dim=1)
    return [value] * len(layout.lengths)


def _join(parts: Sequence[Any], lengths: list[int], rows: tuple[int, int]) -> Any:
    """Joins the segments' results into tensors whose first dimensions are `rows`.

    A result that all segments share, such as a bias, is kept. Others without an entry per token become None.
    """
    first = parts[0]
    if isinstance(first, nn.Parameter) or (len(parts) > 1 and all(part is first for part in parts)):
        return first
    if isinstance(first, Mapping):
        kind: Any = type(first)
        return kind(**{name: _join([part[name] for part in parts], lengths, rows) for name in first})
    if isinstance(first, tuple):
        return tuple(_join(items, lengths, rows) for items in zip(*parts))
    shapes = [getattr(part, "shape", ()) for part in parts]
    if all(shape[:2] == (1, n) and shape[2:] == shapes[0][2:] for shape, n in zip(shapes, lengths)):
        # Compiled code would take a lone segment's own strides for a reason to compile again.
        joined = torch.cat(list(parts), dim=1) if len(parts) > 1 else first
        return joined[0].unflatten(0, rows).contiguous()
    if all(shape[:1] == (n,) for shape, n in zip(shapes, lengths)):  # a router's logits
        return torch.cat(list(parts))
    return None
