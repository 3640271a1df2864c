"""Counts the bytes of activations in a forward and backward pass, on the meta device, where they cost nothing.

Only the first block of each kind runs. Each later one is replaced by a stand-in that holds as many bytes, so
the time does not grow with the model's depth.
"""

import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchtitan_packing import compat
from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.model.attention.varlen_gathered import scratch_bytes
from torchtitan_packing.model.loss import chunked_cross_entropy
from torchtitan_packing.model.transformers.module import replacing_forward

MOST_OPERATORS = 100_000
"""This bounds the time of a trace. Blocks of attention and experts need a few thousand."""


@dataclass
class BlockCall:
    """The live bytes of all activations around one call of a block."""

    block: nn.Module
    forward_peak: int = 0
    backward_peak: int = 0
    """With the gradients of the block's weights."""

    after_backward: int = 0
    """Without them."""


@dataclass(frozen=True)
class Trace:
    calls: list[BlockCall]
    head_peak: int
    """From the last block's forward pass to its backward pass."""

    end_peak: int
    """After the first block's backward pass. It has the gradients of all weights outside the blocks."""


def trace(model: nn.Module, blocks: list[nn.Module], rows: int, seq_len: int, has_trees: bool) -> Trace:
    """Each row is one document whose tokens are all targets, which takes the most memory, or two that branch."""
    tokens_BT = torch.zeros(rows, seq_len, dtype=torch.long)
    batch = {"input": tokens_BT, "seq_lens": torch.full((rows, 1), seq_len)}
    if has_trees and (trunk := seq_len // 2) > 1:
        batch["seq_lens"] = torch.tensor([[trunk, seq_len - trunk]] * rows)
        batch["shared_lens"] = torch.tensor([[0, trunk - 1]] * rows)
    tracer = _Tracer(model)

    def head(hidden: Tensor, weight: Tensor, bias: Any = None, cap: Any = None, **_: Any) -> Tensor:
        return chunked_cross_entropy(hidden, weight, tokens_BT, bias=bias, cap=cap)

    with ExitStack() as stack:
        for block in blocks:
            call = partial(tracer.call, block, _kind_of(block), block.forward)
            stack.enter_context(replacing_forward(block, call))
        # A compiled function that meets the interception would stay uncompiled for the rest of the process.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(patch.object(Tensor, "data_ptr", _data_ptr))
        stack.enter_context(compat.intercepting(tracer.memory.run))
        stack.enter_context(patch.object(torch, "autocast", _autocast))
        stack.callback(model.zero_grad)
        inputs, _, extra_inputs, extra_kwargs = post_dataloading_process(batch, tokens_BT, model)
        model(inputs, **extra_inputs, **extra_kwargs, head=head).backward()
        return tracer.finish()


def _autocast(device_type: str, *args: Any, **kwargs: Any) -> Any:
    """peft and some models switch autocast off for their tensors' device, which torch refuses for this one."""
    return torch.amp.autocast("cpu" if device_type == "meta" else device_type, *args, **kwargs)


def _data_ptr(tensor: Tensor) -> int:
    """Triton would launch its kernel on a meta tensor's null pointer, after which every call of CUDA fails."""
    if tensor.is_meta:
        raise RuntimeError("It takes a tensor's address, as a Triton kernel does.")
    return super(Tensor, tensor).data_ptr()


def _kind_of(block: nn.Module) -> tuple[Any, ...]:
    """What decides a block's memory: its modules, their switches, its weights, and whether it is recomputed."""
    modules = [
        (type(module), *(value for value in vars(module).values() if isinstance(value, bool | str)))
        for module in block.modules()
    ]
    weights = [(weight.shape, weight.requires_grad) for weight in block.parameters()]
    return getattr(block.forward, "__name__", None), *modules, *weights


class _Memory:
    """The bytes of the storages that operators have returned on the meta device, and that are still alive."""

    def __init__(self, model: nn.Module) -> None:
        self.live = 0
        self._peak = 0
        self._operators = 0
        self._seen = WeakIdKeyDictionary()
        for tensor in chain(model.parameters(), model.buffers()):  # A view of one is no activation.
            self._seen[tensor.untyped_storage()] = True

    def run(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs an operator, and counts its results. Where the host reads a tensor, it gets zeros."""
        self._operators += 1
        if self._operators > MOST_OPERATORS:
            raise RuntimeError(
                f"its blocks run over {MOST_OPERATORS:,} operators on a row of this length, as a recurrent "
                "layer does that steps through its tokens. Try shorter rows."
            )
        if compat.reads_on_host(op, kwargs) and args[0].is_meta:
            args = torch.zeros_like(args[0], device="cpu"), *args[1:]
        result = op(*args, **kwargs)
        for value in result if isinstance(result, tuple | list) else [result]:
            if isinstance(value, Tensor):
                self._count(value)
        self._peak = max(self._peak, self.live + scratch_bytes(op, args))
        return result

    def _count(self, tensor: Tensor) -> None:
        if tensor.is_meta and (storage := tensor.untyped_storage()) not in self._seen:
            self._seen[storage] = True
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def take_peak(self) -> int:
        """The peak since the last call."""
        peak = self._peak
        self._peak = self.live
        return peak

    def _add(self, size: int) -> None:
        self.live += size
        self._peak = max(self._peak, self.live)


@dataclass
class _Cost:
    """What one kind of block adds to the live bytes. Its first call measures that."""

    result: Any
    """The block's result, with a `_Like` for each tensor."""

    kept: int
    forward: int
    backward: int = 0


@dataclass(frozen=True)
class _Like:
    shape: torch.Size
    dtype: torch.dtype


class _StandIn(torch.autograd.Function):
    """Holds a block's input, and `kept` bytes with its result, until its backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, like: _Like, kept: int) -> Tensor:
        result = hidden.new_empty(like.shape, dtype=like.dtype)
        ctx.save_for_backward(hidden, hidden.new_empty(max(kept - result.nbytes, 0), dtype=torch.uint8))
        return result

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return torch.empty_like(ctx.saved_tensors[0]), None, None


class _Tracer:
    def __init__(self, model: nn.Module) -> None:
        self.memory = _Memory(model)
        self._costs: dict[Hashable, _Cost] = {}
        self._calls: list[BlockCall] = []
        self._head_peak = 0
        self._backward: list[tuple[BlockCall, _Cost, int]] = []
        """The calls whose backward pass has begun, each with the live bytes at that time."""

    def call(
        self, block: nn.Module, kind: Hashable, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if (
            hidden := _first_tensor((args, kwargs))
        ) is None:  # Some models count their embeddings as a block.
            return forward(*args, **kwargs)
        key = kind, hidden.shape, hidden.requires_grad
        before = self.memory.live
        if cost := self._costs.get(key):
            result = _stand_in(cost, hidden)
        else:
            self.memory.take_peak()
            result = forward(*args, **kwargs)
            likes = compat.map_leaves(Tensor, lambda tensor: _Like(tensor.shape, tensor.dtype), result)
            cost = _Cost(likes, kept=self.memory.live - before, forward=self.memory.take_peak() - before)
            self._costs[key] = cost
        call = BlockCall(block, forward_peak=before + cost.forward)
        self._calls.append(call)
        output = _first_tensor(result)
        if output is not None and output.requires_grad:
            output.register_hook(lambda _: self._begin_backward(call, cost))
        if hidden.requires_grad and len(self._calls) == 1:
            hidden.register_hook(lambda _: self._end_backward())
        return result

    def finish(self) -> Trace:
        self._end_backward()
        for call, cost, before in self._backward:
            call.backward_peak = before + cost.backward
        return Trace(self._calls, self._head_peak, self.memory.take_peak())

    def _begin_backward(self, call: BlockCall, cost: _Cost) -> None:
        self._end_backward()
        self._backward.append((call, cost, self.memory.live))

    def _end_backward(self) -> None:
        """Ends the phase that is under way: the head's, or a block's. FSDP then frees the block's gradients."""
        if not self._backward:
            self._head_peak = self.memory.take_peak()
            return
        call, cost, before = self._backward[-1]
        if not call.after_backward:
            call.block.zero_grad()
            cost.backward = max(cost.backward, self.memory.take_peak() - before)
            call.after_backward = self.memory.live


def _stand_in(cost: _Cost, hidden: Tensor) -> Any:
    kept = [cost.kept]  # The first of the results holds it.

    def result(like: _Like) -> Tensor:
        return (
            _StandIn.apply(hidden, like, kept.pop())
            if kept
            else hidden.new_empty(like.shape, dtype=like.dtype)
        )

    return compat.map_leaves(_Like, result, cost.result)


def _first_tensor(tree: Any) -> Tensor | None:
    tensors: list[Tensor] = []
    compat.map_leaves(Tensor, tensors.append, tree)
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)
