"""From a batch of rows to this rank's loss."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtitan_packing import compat
from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.training.distributed.context_parallel import cut
from torchtitan_packing.training.distributed.mesh import Mesh
from torchtitan_packing.training.distributed.parallelize import reshard
from torchtitan_packing.training.loss import chunk_loss, chunked_cross_entropy


class Loss(NamedTuple):
    """Of this rank's targets in one micro-batch. Each is a float32 sum, so that ranks simply add up."""

    total: Tensor
    """The cross-entropy."""

    by_token: Tensor | None = None
    """Its terms `[B, T]`, with no gradient."""

    aux: Tensor | None = None
    """The model's own further loss, such as a router's, counted once for each target."""


LossFunction = Callable[[Mapping[str, Any], Tensor], Loss]


def make_loss(model: nn.Module, mesh: Mesh, compile_backend: str | None = None) -> LossFunction:
    """The ranks of a context-parallel group pass the same rows, and each gets the loss of its part."""
    takes_labels = "labels" in inspect.signature(model.forward).parameters
    loss_of_chunk = chunk_loss
    if compile_backend is not None:
        loss_of_chunk = compat.compile_for_each_shape(chunk_loss, backend=compile_backend, fullgraph=True)

    def head(
        labels: Tensor, hidden: Tensor, weight: Tensor, aux_loss: Tensor | None = None, **more: Any
    ) -> Loss:
        by_token = torch.empty(labels.shape, dtype=torch.float32, device=labels.device)
        total = chunked_cross_entropy(
            hidden, weight, labels, loss_of_chunk=loss_of_chunk, token_losses=by_token, **more
        )
        aux = None if aux_loss is None else aux_loss.float() * (labels != IGNORE_INDEX).sum()
        return Loss(total, by_token, aux)

    def loss(input_dict: Mapping[str, Any], labels: Tensor) -> Loss:
        inputs, labels, extra_inputs, extra_kwargs = post_dataloading_process(
            input_dict, labels, model, device=mesh.device
        )
        if takes_labels:
            extra_inputs["labels"] = labels
        result = model(inputs, **extra_inputs, **extra_kwargs, head=partial(head, cut(labels, mesh)))
        if not result.total.requires_grad:
            reshard(model)
        return result

    return loss
