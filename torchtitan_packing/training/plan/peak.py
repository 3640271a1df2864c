"""Predicts one GPU's peak of live tensors. It needs no GPU, no process group and no weights.

The activations come from a trace of the model. The weights, their gradients and FSDP2's buffers are counted:

    all the time   the shards of the weights and of the optimizer's state, and the gathered weights outside blocks
    forward        a block's gathered weights, and the buffer in which they arrived
    backward       those, the next block's buffer, and the last block's gradients on their way to be reduced
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchtitan_packing.config.sections import Optimizer
from torchtitan_packing.model.hf_files import refusing
from torchtitan_packing.model.shards import shard_numel
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.model.transformers.module import replacing_forward
from torchtitan_packing.training.checkpoint.save import saved_once
from torchtitan_packing.training.distributed.blocks import wrap_blocks
from torchtitan_packing.training.distributed.parallelize import meta_model
from torchtitan_packing.training.optimizer import build_optimizer
from torchtitan_packing.training.plan.trace import Trace, trace
from torchtitan_packing.training.plan.values import BatchShape, Execution


@dataclass(frozen=True)
class Workload:
    """Everything besides the model and the optimizer that decides a rank's memory in one stage."""

    execution: Execution
    batch: BatchShape
    seq_len: int
    has_trees: bool = False

    @property
    def shard_ranks(self) -> int:
        degrees = self.execution.parallelism
        return self.batch.dp_size * degrees.context_parallel_degree // degrees.data_parallel_replicate_degree


class _Unit(NamedTuple):
    """The bytes of some weights that FSDP gathers together."""

    gathered: int = 0
    gradients: int = 0
    reduced: int = 0
    """The gradients in the precision in which they are summed."""

    own_gradients: int = 0
    """This rank's shard of those."""


class Footprint:
    """Owns a model on the meta device and its traces. It takes CUDA's defaults for the precision."""

    def __init__(self, spec: ModelSpec, execution: Execution, optimizer: Optimizer) -> None:
        self._spec = spec
        compute_dtype = getattr(torch, execution.compute_dtype("cuda"))
        self.model = meta_model(spec, getattr(torch, execution.dtype), compute_dtype)
        self._optimizer = optimizer
        self.state = build_optimizer(
            self.model, replace(optimizer, implementation="for-loop"), spec.blocks(self.model)
        ).state
        """The optimizer's tensors for each weight that trains."""

        self.stored_sizes = {weight: weight.itemsize for weight in self.model.parameters()}
        """The bytes of one element of each weight's shard."""

        _, in_float32 = spec.float32_weights(self.model)
        for weight in set(self.model.parameters()) - in_float32:
            weight.data = weight.data.to(compute_dtype)
        self._traces: dict[tuple[object, ...], Trace] = {}

    def peak(self, workload: Workload) -> int:
        """In bytes."""
        ranks = workload.shard_ranks
        resident = sum(buffer.nbytes for buffer in self.model.buffers())
        if not workload.execution.cpu_offload:
            resident += sum(shard_numel(w.shape, ranks) * size for w, size in self.stored_sizes.items())
            resident += sum(_shard_bytes(t, ranks) for state in self.state.values() for t in state.values())
        return resident + max(self._phases(workload))

    def checkpoint_bytes(self) -> int:
        """The size of each checkpoint, without the frozen weights that a run saves once."""
        once = saved_once(self.model)
        saved = [weight for name, weight in self.model.named_parameters() if name not in once]
        weights = sum(weight.numel() * self.stored_sizes[weight] for weight in saved)
        return weights + sum(tensor.nbytes for state in self.state.values() for tensor in state.values())

    def _phases(self, workload: Workload) -> Iterator[int]:
        """Yields the bytes beyond the resident ones at each moment of a step that may be its peak."""
        traced = self._trace(workload)
        groups = self._spec.shard_groups(self.model)
        units = {group: self._unit(group.parameters(), workload) for group in groups}
        root = self._unit(set(self.model.parameters()) - set(nn.ModuleList(groups).parameters()), workload)
        all_gradients = root.own_gradients + sum(unit.own_gradients for unit in units.values())
        accumulates = workload.batch.micro_batches > 1
        has_buffers = workload.shard_ranks > 1
        stay_gathered = workload.execution.parallelism.fsdp_reshard_after_forward == "never"

        held = root.gathered + (all_gradients if accumulates else 0)
        order = [units.get(call.block, _Unit()) for call in traced.calls]
        buffer = 0
        for call, unit in zip(traced.calls, order):
            buffer = unit.gathered if has_buffers else 0
            yield held + call.forward_peak + unit.gathered + buffer
            held += unit.gathered if stay_gathered else 0
        yield held + traced.head_peak + buffer

        reducing = 0
        for number, call in reversed(list(enumerate(traced.calls))):
            unit = order[number]
            held -= unit.gathered if stay_gathered else 0
            prefetched = order[number - 1].gathered if number and has_buffers and not stay_gathered else 0
            yield held + call.backward_peak + unit.gathered + prefetched + reducing
            reducing = unit.reduced
            yield held + call.after_backward + prefetched + reducing + max(unit.gradients, unit.own_gradients)
            held += 0 if accumulates else unit.own_gradients
            if call.block not in units:  # Its gradients wait for those of the root.
                held += self._unit(call.block.parameters(), workload).gradients
        yield held + traced.end_peak + reducing
        for unit in root, *(units[group] for group in units.keys() - {call.block for call in traced.calls}):
            gradients = all_gradients if accumulates else all_gradients - unit.own_gradients
            yield gradients + unit.reduced + max(unit.gradients, unit.own_gradients)
        # The foreach implementation of Adam takes the root of all second moments at once.
        yield all_gradients * (2 if self._optimizer.implementation == "foreach" else 1)

    def _unit(self, weights: Iterable[nn.Parameter], workload: Workload) -> _Unit:
        ranks = workload.shard_ranks
        sizes = [(weight, shard_numel(weight.shape, ranks)) for weight in weights]
        trained = [(weight, numel) for weight, numel in sizes if weight.requires_grad]
        reduce_size = getattr(torch, workload.execution.reduce_dtype).itemsize
        own = sum(numel * self.stored_sizes[weight] for weight, numel in trained)
        return _Unit(
            gathered=sum(numel * ranks * weight.itemsize for weight, numel in sizes),
            gradients=sum(weight.nbytes for weight, _ in trained),
            reduced=sum(numel * ranks * reduce_size for _, numel in trained),
            own_gradients=0 if workload.execution.cpu_offload else own,
        )

    def _trace(self, workload: Workload) -> Trace:
        recomputing = workload.execution.activation_checkpoint
        rows = workload.batch.rows
        tokens = workload.seq_len // workload.execution.parallelism.context_parallel_degree
        key = recomputing, rows, tokens, workload.has_trees
        if key not in self._traces:
            blocks = self._spec.blocks(self.model)
            with ExitStack() as stack, refusing("The model's memory cannot be counted on the meta device"):
                for block in blocks:  # This takes the wrappers off again.
                    stack.enter_context(replacing_forward(block, block.forward))
                wrap_blocks(self._spec, self.model, recomputing.mode, recomputing.selective_ac_option, None)
                self._traces[key] = trace(self.model, blocks, rows, tokens, workload.has_trees)
        return self._traces[key]


def _shard_bytes(tensor: Tensor, ranks: int) -> int:
    return shard_numel(tensor.shape, ranks) * tensor.itemsize if tensor.ndim else 0
