"""Make a transformers model keep packed documents apart in every layer."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention import backends
from torchtitan_packing.model.transformers import anatomy
from torchtitan_packing.model.transformers.attention import register_stand_in
from torchtitan_packing.model.transformers.layout import (
    BOUNDARIES,
    LAYOUT,
    RUNNING,
    Layout,
    as_one_row,
    layout_of,
    once_a_segment,
)
from torchtitan_packing.segments import seq_lens_to

_HANDLE = "_packed_isolation"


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


class Isolation:
    """Owns the changes that `isolate` made to one model.

    A call's boundaries are its `seq_lens` [B, S], its `cu_seq_lens_q`, or else `position_ids` that restart.
    """

    def __init__(self, model: Any, attn_type: str) -> None:
        from transformers import PreTrainedModel

        self.attn_type = attn_type
        self.attend: Callable[..., Tensor] = backends.attend
        """Plain attention, as `attend(q_BTHD, k_BTHD, v_BTHD, mask)`. Context parallelism replaces it."""
        self._originals: list[tuple[Any, str, Any]] = []
        stack = model.get_decoder()
        self.head_size = anatomy.widest_head(stack)
        self.beyond_plain_attention = anatomy.beyond_plain_attention(stack)
        """None if the model has only plain attention, or else what more it has, in words."""
        self.whole_model_per_segment = not anatomy.takes_boundaries(stack)
        """If so, ranks call their blocks unequally often, so the blocks cannot be sharded."""

        own = stack.config._attn_implementation
        self._keeps_attention = "flash" in own or any(map(anatomy.is_sparse, stack.modules()))
        if self.whole_model_per_segment:
            self._wrap(stack, partial(_run, once_a_segment))
        else:
            for mixer in anatomy.mixers(stack):
                outside_blocks = anatomy.follows_longest_position(mixer)
                self._wrap(
                    mixer, partial(_run, once_a_segment) if outside_blocks else partial(_run_mixer, mixer)
                )
            if self._keeps_attention:
                self._wrap(stack, partial(_run, as_one_row))
            elif any(map(anatomy.is_attention, stack.modules())):
                self._set(stack.config, "_attn_implementation_internal", register_stand_in(own))
        self._has_mixers = any(anatomy.mixers(stack))
        # Trainers enter at any of these: some skip the head, to compute the loss in chunks.
        for module in model.modules():
            if module is stack or (isinstance(module, PreTrainedModel) and stack in module.modules()):
                self._wrap(module, self._enter)
        self._set(model, _HANDLE, self)

    def remove(self) -> None:
        """Gives the model back as it was."""
        while self._originals:
            owner, name, value = self._originals.pop()
            delattr(owner, name) if value is None else setattr(owner, name, value)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._originals.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, value)

    def _wrap(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        # Not a hook, which PEFT would bypass. Trainers read the signature, so it is kept.
        self._set(module, "forward", update_wrapper(partial(wrapper, module.forward), module.forward))

    def _enter(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Turns the boundaries of a call into a layout, and puts that where the layers will find it."""
        given = dict(zip(inspect.signature(forward).parameters, args)) | kwargs if args else kwargs
        tokens = given["input_ids"] if given.get("input_ids") is not None else given.get("inputs_embeds")
        seq_lens = None if tokens is None or RUNNING.get() else _seq_lens(given, tokens.shape[:2])
        if tokens is None or seq_lens is None:
            return forward(*args, **kwargs)
        layout = Layout(seq_lens_to(seq_lens, tokens.device), self.attn_type, self.head_size, self.attend)
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        replaced = ("seq_lens", "position_ids", "attention_mask", *BOUNDARIES)
        call = {key: value for key, value in given.items() if key not in replaced}
        call["use_cache"] = False
        if not self.whole_model_per_segment:
            call["position_ids"] = layout.segments.positions() if positions is None else positions
            call |= {LAYOUT: layout} if self._has_mixers else {}
            if not self._keeps_attention:
                # Given a 2-D mask, transformers looks for no documents itself, and leaves that to ours.
                real = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
                call["attention_mask"] = real if mask is None else mask
        outer = RUNNING.set(layout)
        try:
            return forward(**call)
        finally:
            RUNNING.reset(outer)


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


def _run(way: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    layout = RUNNING.get()
    return forward(*args, **kwargs) if layout is None else way(forward, layout, *args, **kwargs)


def _run_mixer(mixer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    layout = layout_of(args, kwargs)
    if layout is None:
        return forward(*args, **kwargs)
    way = as_one_row if anatomy.has_fused_kernels(mixer, layout.segments.device.type) else once_a_segment
    return way(forward, layout, *args, **kwargs)
