"""From a batch of rows to this rank's loss, and from those losses to a step's figures."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.loss import chunk_loss, chunked_cross_entropy, compiled_chunk_loss
from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.segments.lengths import upload
from torchtitan_packing.training.distributed.batch_stats import BatchStats, reduce_by_name
from torchtitan_packing.training.distributed.mesh import Mesh, cut
from torchtitan_packing.training.distributed.parallelize import reshard


class Loss(NamedTuple):
    """The loss of this rank's targets in one micro-batch, as float32 sums, which add up over ranks."""

    total: Tensor
    """The cross-entropy of each target times its weight."""

    by_token: Tensor | None = None
    """Each token's unweighted cross-entropy `[B, T]`, with no gradient. It is zero where there is no target."""

    sums: Mapping[str, Tensor] = {}
    """Further sums by name, which all ranks must have: `aux_loss`, `z_loss`, and those of the routers."""


LossFunction = Callable[[Mapping[str, Any], Tensor], Loss]


def make_loss(
    model: nn.Module, mesh: Mesh, compile_backend: str | None = None, z_loss: float = 0.0
) -> LossFunction:
    """Returns a function from a batch on the host to its loss.

    The ranks of a context-parallel group pass the same rows, and each gets the loss of its part.
    `z_loss` weights a term that is in the gradient of `Loss.total`, but not in its value.
    """
    parameters = inspect.signature(model.forward).parameters
    takes_labels = "labels" in parameters
    takes_weights = "loss_weights" in parameters
    loss_of_chunk = chunk_loss if compile_backend is None else compiled_chunk_loss(compile_backend)

    def head(
        labels: Tensor,
        loss_weights: Tensor | None,
        hidden: Tensor,
        weight: Tensor,
        aux_loss: Tensor | None = None,
        **more: Any,
    ) -> Loss:
        if loss_weights is not None and aux_loss is not None and takes_labels and not takes_weights:
            raise UserError(
                f"The batch has loss_weights, and {type(model).__name__}.forward makes an aux_loss from the "
                "labels without them. Give it a parameter `loss_weights=None`, or train on data without "
                "weights and with packing.share_prefixes = 'off'."
            )
        sums = more.pop("sums", {})
        by_token = torch.zeros(labels.shape, dtype=torch.float32, device=hidden.device)
        if z_loss:
            sums["z_loss"] = by_token.new_zeros(())
            more |= {"z_weight": z_loss, "z_total": sums["z_loss"]}
        total = chunked_cross_entropy(
            hidden,
            weight,
            labels,
            loss_weights=loss_weights,
            loss_of_chunk=loss_of_chunk,
            token_losses=by_token,
            **more,
        )
        if aux_loss is not None:  # It is a mean, so it counts as much as the targets do.
            sums["aux_loss"] = aux_loss.float() * float(_weights(labels, loss_weights).sum())
        return Loss(total, by_token, sums)

    def loss(input_dict: Mapping[str, Any], labels: Tensor) -> Loss:
        input_dict = dict(input_dict)
        loss_weights = input_dict.get("loss_weights")
        if not takes_weights:
            input_dict.pop("loss_weights", None)
        inputs, device_labels, extra_inputs, extra_kwargs = post_dataloading_process(
            input_dict, labels, model, device=mesh.device
        )
        if takes_labels:
            extra_inputs["labels"] = device_labels
        own_weights = None if loss_weights is None else cut(loss_weights, mesh)
        own_head = partial(head, cut(labels, mesh), own_weights)
        result = model(inputs, **extra_inputs, **extra_kwargs, head=own_head)
        if not result.total.requires_grad:
            reshard(model)
        return result

    return loss


def _weights(labels: Tensor, loss_weights: Tensor | None) -> Tensor:
    """Each token's weight in the loss, in float64. In a batch without weights, a target has 1."""
    return (labels != IGNORE_INDEX if loss_weights is None else loss_weights).double()


class LossSums:
    """Owns the named sums of one step: the losses, the routers' sums, and each source's loss and weight."""

    def __init__(self, mesh: Mesh, sources: int) -> None:
        zeros = partial(torch.zeros, dtype=torch.float64, device=mesh.device)
        self._mesh = mesh
        self._sources = sources
        self.by_token: list[Tensor] = []
        """That of each micro-batch. It stays on the device, and only a spike reads it."""

        # A model may give an auxiliary loss on some ranks only, and all must reduce the same names.
        self._sums = {"aux_loss": zeros(()), "losses": zeros(sources), "weights": zeros(sources)}

    def add(
        self, loss: Loss, labels_BT: Tensor, loss_weights_BT: Tensor | None, sources_BT: Tensor | None
    ) -> None:
        """The labels, and each token's weight and source, lie on the host."""
        sums = self._sums
        device = self._mesh.device
        for name, value in {"loss": loss.total, **loss.sums}.items():
            sums[name] = sums.get(name, 0) + value.detach().double()
        if loss.by_token is not None:
            self.by_token.append(loss.by_token)
        if sources_BT is not None and loss.by_token is not None:
            sources_N = cut(sources_BT, self._mesh).flatten()
            weights_N = cut(_weights(labels_BT, loss_weights_BT), self._mesh).flatten()
            losses_N = loss.by_token.flatten().double()
            if loss_weights_BT is not None:
                losses_N = losses_N * upload(weights_N, device)
            sums["losses"].index_add_(0, upload(sources_N, device), losses_N)
            sums["weights"] += upload(sources_N.bincount(weights_N, minlength=self._sources), device)

    def reduce(self, stats: BatchStats) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns the step's figures, and its sums over all ranks. A source with no target has no loss."""
        [totals] = reduce_by_name(self._sums)
        losses = ["loss", *(name for name in ("aux_loss", "z_loss") if totals.get(name))]
        figures: dict[str, Any] = {name: totals[name].item() / stats.divisor for name in losses}
        sources = list(zip(totals["losses"].tolist(), totals["weights"].tolist()))
        if self._sources == 1:
            sources = [(totals["loss"].item(), stats.weight)]
        figures["sources"] = [
            {"loss": loss / weight if weight else None, "targets": targets}
            for (loss, weight), targets in zip(sources, stats.source_targets)
        ]
        return figures, totals
