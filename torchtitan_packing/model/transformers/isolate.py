"""Make a transformers model keep packed documents apart in every layer."""

import inspect
import itertools
from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention import backends
from torchtitan_packing.model.transformers import anatomy
from torchtitan_packing.model.transformers.attention import own_attention, use_stand_in
from torchtitan_packing.model.transformers.layout import (
    BOUNDARIES,
    RUNNING,
    CallSegments,
    as_one_row,
    on_chunk_edges,
    once_a_segment,
    seq_lens_of,
)
from torchtitan_packing.segments import seq_lens_to

_numbers = itertools.count()


def _wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Makes `module.forward(...)` call `wrapper(its old forward, ...)`. Returns a function that undoes it.

    PEFT would bypass a hook. accelerate and TRL need a bound method with the old signature. And the
    method finds the wrapper on its own module, so that a deep copy runs the copy's weights.
    """
    name = f"_wrapped_forward_{next(_numbers)}"

    @wraps(type(module).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    undo = partial(_unwrap, module, name, forward, vars(module).get("forward"))
    setattr(module, name, partial(wrapper, module.forward))
    module.forward = MethodType(forward, module)
    return undo


def _unwrap(module: nn.Module, name: str, ours: Callable[..., Any], before: Any) -> None:
    if getattr(module.forward, "__func__", None) is ours:
        del module.forward
        delattr(module, name)
        if before is not None:
            module.forward = before
    else:  # Another library has wrapped our wrapper, so ours becomes a pass-through.
        setattr(module, name, getattr(module, name).args[0])


_HANDLE = "_packed_isolation"
_MEDIA = ("pixel_values", "input_features")


def isolate(model: nn.Module, attn_type: str = "auto") -> "Isolation":
    """Make `model(**collator(rows))` give each document what it gives alone. `handle.remove()` undoes it.

    Plain attention runs on the backend `attn_type`. Calls without boundaries, `generate` and the state dict
    are unchanged. `model` may be wrapped, as by PEFT, or on the meta device. Follow this with
    `check_isolation`, which refuses a model that still leaks.
    """
    from transformers import PreTrainedModel

    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or inner.config.is_encoder_decoder:
        raise UserError(f"isolate takes a causal language model of transformers, not {type(model).__name__}.")
    if earlier := handle_of(inner):
        earlier.remove()
    return Isolation(inner, attn_type)


def handle_of(model: nn.Module) -> "Isolation | None":
    return next((vars(module)[_HANDLE] for module in model.modules() if _HANDLE in vars(module)), None)


class Isolation:
    """Owns the changes that `isolate` made to one model.

    A call's boundaries are its `seq_lens` [B, S], its `cu_seq_lens_q`, or else `position_ids` that restart.
    Beside `seq_lens`, it may have `shared_lens`.
    """

    def __init__(self, model: Any, attn_type: str) -> None:
        from transformers import PreTrainedModel

        stack = anatomy.stack_of(model)
        self.attn_type = attn_type
        self.head_size = anatomy.widest_head(stack)
        self.attend: Callable[..., Tensor] = backends.attend
        """Plain attention, as `attend(q_BTHD, k_BTHD, v_BTHD, mask)`. Context parallelism replaces it."""
        self.beyond_plain_attention = anatomy.beyond_plain_attention(stack)
        """None if the model has only plain attention, or else what more it has, in words."""
        self.whole_model_per_segment = not anatomy.takes_boundaries(stack)
        """If so, ranks call their blocks unequally often, so the blocks cannot be sharded."""

        self._model = model
        self._stack = stack
        self._mixers = [] if self.whole_model_per_segment else list(anatomy.mixers(stack))
        self._is_sparse = any(map(anatomy.is_sparse, stack.modules()))
        self._changes_scores = anatomy.changes_scores(stack)
        self._why_no_trees: dict[str, str | None] = {}
        self._layout: CallSegments | None = None
        self._undo = [_wrap_forward(mixer, partial(self._run_mixer, mixer)) for mixer in self._mixers]
        self._undo.append(_wrap_forward(stack, self._run_stack))
        # Trainers enter at any of these: some skip the head, to compute the loss in chunks.
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and stack in module.modules():
                self._undo.append(_wrap_forward(module, self._enter))
        setattr(stack, _HANDLE, self)

    def remove(self) -> None:
        """Gives the model back as it was."""
        if vars(self._stack).get(_HANDLE) is self:
            delattr(self._stack, _HANDLE)
            while self._undo:
                self._undo.pop()()
            use_stand_in(self._stack.config, False)

    @property
    def keeps_attention(self) -> bool:
        """Whether the model's own attention reads `cu_seq_lens`, so that ours is not needed."""
        return self._is_sparse or "flash" in self._stack.config._attn_implementation

    @property
    def why_no_trees(self) -> str | None:
        """Why a call cannot have `shared_lens`, or None if it can."""
        own = own_attention(self._stack.config)  # The user may choose another at any time.
        if own not in self._why_no_trees:
            self._why_no_trees[own] = anatomy.why_no_trees(self._model, self.attn_type)
        return self._why_no_trees[own]

    def _enter(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Turns the boundaries of a call into its layout."""
        given = dict(zip(inspect.signature(forward).parameters, args)) | kwargs if args else kwargs
        tokens = given["input_ids"] if given.get("input_ids") is not None else given.get("inputs_embeds")
        seq_lens = None if tokens is None or RUNNING.get() else seq_lens_of(given, tokens.shape[:2])
        if tokens is None or seq_lens is None:
            self._layout = RUNNING.get()  # a backward pass that failed may have left its own
            return forward(*args, **kwargs)
        if any(name.startswith(_MEDIA) and value is not None for name, value in given.items()):
            raise UserError("isolate keeps packed text apart, but this packed batch has images or audio.")
        seq_lens = seq_lens_to(seq_lens, tokens.device)
        attn_type = self.attn_type
        if self._changes_scores:
            attn_type = backends.for_changed_scores(attn_type, tokens.device.type)
        layout = CallSegments(seq_lens, attn_type, self.head_size, self.attend, given.get("shared_lens"))
        if layout.shared_lens is not None:
            layout.refuse_trees(self.why_no_trees)
            _refuse_labels(given)
        positions = given.get("position_ids")
        replaced = ("seq_lens", "shared_lens", "position_ids", *BOUNDARIES)
        call = {name: value for name, value in given.items() if name not in replaced} | {"use_cache": False}
        if not self.whole_model_per_segment:
            call["position_ids"] = layout.segments.positions() if positions is None else positions
        if not self.whole_model_per_segment and not self.keeps_attention:
            # The user, or another model with this config, may have reset the attention since the last call.
            use_stand_in(self._stack.config, True)
            if call.get("attention_mask") is None:
                # Given a 2-D mask, transformers looks for no documents itself, and leaves that to ours.
                call["attention_mask"] = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
        self._layout = layout
        outer = RUNNING.set(layout)
        try:
            return forward(**call)
        finally:
            self._layout = None
            RUNNING.reset(outer)

    def _run_stack(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        layout = self._layout
        # A 2-D mask marks padding for a router's loss. The model's own attention would lose boundaries to it.
        unmasked = {name: value for name, value in kwargs.items() if name != "attention_mask"}
        if layout is not None and self.whole_model_per_segment:
            _refuse_sharded_blocks(self._stack)
            output = once_a_segment(forward, layout, *args, **unmasked)
        elif layout is not None and self.keeps_attention:
            output = as_one_row(forward, layout, *args, **unmasked)
        else:
            output = forward(*args, **kwargs)
        if self._mixers and output[0].requires_grad:
            output[0].register_hook(partial(self._restore, layout))
        return output

    def _restore(self, layout: CallSegments | None, _: Tensor) -> None:
        """Restores a call's layout when the backward pass reaches that call's output.

        Activation checkpointing runs the mixers again, and many blocks pass no arguments on to their mixer.
        One layout at a time is enough, as autograd finishes a later call before it starts an earlier one.
        """
        self._layout = layout
        compat.after_backward(partial(setattr, self, "_layout", None))

    def _run_mixer(self, mixer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._layout is None:
            return forward(*args, **kwargs)
        if not anatomy.has_fused_kernels(mixer, self._layout.segments.device.type):
            return once_a_segment(forward, self._layout, *args, **kwargs)
        if not mixer.training and (chunk_size := anatomy.scan_chunk_size(mixer)):
            # Documents that share a chunk affect each other's rounding, which the probe would take for a leak.
            forward = partial(on_chunk_edges, forward, self._layout, chunk_size)
        return as_one_row(forward, self._layout, *args, **kwargs)


def _refuse_labels(given: dict[str, Any]) -> None:
    if given.get("labels") is not None:
        raise UserError(
            "This batch has shared_lens and labels. transformers would predict a branch's first token from "
            "the column before it, and weigh a shared token once. Leave labels out, and take the loss from "
            "the logits."
        )


def _refuse_sharded_blocks(stack: nn.Module) -> None:
    inner = (module for module in stack.modules() if module is not stack)
    sharded = any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in inner)
    if sharded and dist.get_world_size() > 1:
        raise UserError(
            f"{type(stack).__name__} runs once for each document, so ranks would wait for ever for the weights "
            'of its sharded blocks. Shard it as one unit, or train without packing (packing.strategy = "none").'
        )
