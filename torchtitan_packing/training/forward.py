"""From a batch of rows to this rank's loss."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.training.distributed.context_parallel import cut
from torchtitan_packing.training.distributed.mesh import Mesh
from torchtitan_packing.training.distributed.parallelize import reshard
from torchtitan_packing.training.loss import chunk_loss, chunked_cross_entropy

LossFunction = Callable[[Mapping[str, Any], Tensor], Tensor]


def make_loss(model: Decoder, mesh: Mesh, compile_backend: str | None = None) -> LossFunction:
    """`loss(input_dict, labels)`: the float32 sum of the losses of this rank's targets.

    The ranks of a context-parallel group pass the same rows, and each gets the loss of its part.
    """
    loss_of_chunk = chunk_loss
    if compile_backend is not None:
        loss_of_chunk = torch.compile(chunk_loss, backend=compile_backend, fullgraph=True)

    def loss(input_dict: Mapping[str, Any], labels: Tensor) -> Tensor:
        inputs, labels, extra_inputs, extra_kwargs = post_dataloading_process(
            input_dict, labels, model, device=mesh.device
        )
        head = partial(chunked_cross_entropy, labels=cut(labels, mesh), loss_of_chunk=loss_of_chunk)
        total = model(inputs, **extra_inputs, **extra_kwargs, head=head)
        if not total.requires_grad:
            reshard(model)
        return total

    return loss
