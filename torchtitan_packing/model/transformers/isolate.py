"""Make a transformers model keep packed documents apart in every layer."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention import backends
from torchtitan_packing.model.transformers import anatomy
from torchtitan_packing.model.transformers.attention import register_stand_in
from torchtitan_packing.model.transformers.layout import (
    BOUNDARIES,
    RUNNING,
    Layout,
    as_one_row,
    once_a_segment,
)
from torchtitan_packing.model.transformers.patches import Patches
from torchtitan_packing.segments import seq_lens_to

_HANDLE = "_packed_isolation"
_MEDIA = ("pixel_values", "input_features")


def isolate(model: nn.Module, attn_type: str = "auto") -> "Isolation":
    """Make `model(**collator(rows))` give each document what it gives alone. `handle.remove()` undoes it.

    Plain attention runs on the back end `attn_type`. Calls without boundaries, `generate` and the state dict
    are unchanged. `model` may be wrapped, as by PEFT, or on the meta device. Follow this with
    `check_isolation`, which refuses a model that still leaks.
    """
    from transformers import PreTrainedModel

    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or inner.config.is_encoder_decoder:
        raise UserError(f"isolate takes a causal language model of transformers, not {type(model).__name__}.")
    if hasattr(inner, _HANDLE):
        getattr(inner, _HANDLE).remove()
    return Isolation(inner, attn_type)


def is_isolated(model: nn.Module) -> bool:
    return any(_HANDLE in vars(module) for module in model.modules())


class Isolation:
    """Owns the changes that `isolate` made to one model.

    A call's boundaries are its `seq_lens` [B, S], its `cu_seq_lens_q`, or else `position_ids` that restart.
    """

    def __init__(self, model: Any, attn_type: str) -> None:
        from transformers import PreTrainedModel

        stack = anatomy.stack_of(model)
        self.attn_type, self.head_size = attn_type, anatomy.widest_head(stack)
        self.attend: Callable[..., Tensor] = backends.attend
        """Plain attention, as `attend(q_BTHD, k_BTHD, v_BTHD, mask)`. Context parallelism replaces it."""
        self.beyond_plain_attention = anatomy.beyond_plain_attention(stack)
        """None if the model has only plain attention, or else what more it has, in words."""
        self.whole_model_per_segment = not anatomy.takes_boundaries(stack)
        """If so, ranks call their blocks unequally often, so the blocks cannot be sharded."""

        self._layout: Layout | None = None
        self._patches = patches = Patches()
        own = stack.config._attn_implementation
        self._keeps_attention = "flash" in own or any(map(anatomy.is_sparse, stack.modules()))
        if self.whole_model_per_segment:
            patches.wrap_forward(stack, partial(self._run_stack, once_a_segment))
        else:
            for mixer in anatomy.mixers(stack):
                patches.wrap_forward(mixer, partial(self._run, partial(_mix, mixer)))
            if self._keeps_attention:
                patches.wrap_forward(stack, partial(self._run_stack, as_one_row))
            else:
                patches.set(stack.config, "_attn_implementation_internal", register_stand_in(own))
            if any(anatomy.mixers(stack)):
                patches.wrap_forward(stack, self._remember_for_backward)
        # Trainers enter at any of these: some skip the head, to compute the loss in chunks.
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and stack in module.modules():
                patches.wrap_forward(module, self._enter)
        patches.set(model, _HANDLE, self)

    def remove(self) -> None:
        """Gives the model back as it was."""
        self._patches.undo()

    def _enter(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Turns the boundaries of a call into its layout."""
        given = dict(zip(inspect.signature(forward).parameters, args)) | kwargs if args else kwargs
        tokens = given["input_ids"] if given.get("input_ids") is not None else given.get("inputs_embeds")
        seq_lens = None if tokens is None or RUNNING.get() else _seq_lens(given, tokens.shape[:2])
        if tokens is None or seq_lens is None:
            self._layout = RUNNING.get()  # a backward pass that failed may have left its own
            return forward(*args, **kwargs)
        if any(name.startswith(_MEDIA) and value is not None for name, value in given.items()):
            raise UserError("isolate keeps packed text apart, but this packed batch has images or audio.")
        layout = Layout(seq_lens_to(seq_lens, tokens.device), self.attn_type, self.head_size, self.attend)
        positions, replaced = given.get("position_ids"), ("seq_lens", "position_ids", *BOUNDARIES)
        call = {name: value for name, value in given.items() if name not in replaced} | {"use_cache": False}
        if not self.whole_model_per_segment:
            call["position_ids"] = layout.segments.positions() if positions is None else positions
            if not self._keeps_attention and call.get("attention_mask") is None:
                # Given a 2-D mask, transformers looks for no documents itself, and leaves that to ours.
                call["attention_mask"] = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
        self._layout, outer = layout, RUNNING.set(layout)
        try:
            return forward(**call)
        finally:
            self._layout = None
            RUNNING.reset(outer)

    def _run(self, way: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return (
            forward(*args, **kwargs) if self._layout is None else way(forward, self._layout, *args, **kwargs)
        )

    def _run_stack(self, way: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._layout is not None:
            kwargs.pop(
                "attention_mask", None
            )  # It marks padding for a router's loss, and would hide boundaries.
        return self._run(way, *args, **kwargs)

    def _remember_for_backward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Activation checkpointing runs mixers again, and they must get the layout of their own batch.

        Many blocks pass no argument on to their mixer. So the layout comes back when the backward pass
        reaches this call's output: autograd ends a later call's graph before it begins an earlier one's.
        """
        output, layout = forward(*args, **kwargs), self._layout

        def restore(_: Tensor) -> None:
            self._layout = layout
            compat.after_backward(partial(setattr, self, "_layout", None))

        if output[0].requires_grad:
            output[0].register_hook(restore)
        return output


def _mix(mixer: nn.Module, forward: Callable[..., Any], layout: Layout, /, *args: Any, **kwargs: Any) -> Any:
    way = as_one_row if anatomy.has_fused_kernels(mixer, layout.segments.device.type) else once_a_segment
    return way(forward, layout, *args, **kwargs)


def _seq_lens(given: dict[str, Any], shape: torch.Size) -> Tensor | None:
    """The boundaries of a call, in whichever form it has them."""
    if given.get("seq_lens") is not None:
        return given["seq_lens"]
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
    """Where positions are 0, in a call that transformers itself would take for packed."""
    positions = given.get("position_ids")
    if any(given.get(name) is not None for name in ("attention_mask", "cache", "past_key_values")):
        return None
    if given.get("use_cache") or positions is None or positions.shape != shape:
        return None
    starts = positions.cpu() == 0
    return starts.flatten().nonzero()[:, 0] if starts[:, 1:].any() else None
