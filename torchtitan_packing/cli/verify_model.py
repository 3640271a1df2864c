"""`verify`'s checks of the model, on a row of the user's data. Each returns what it saw, or raises."""

import torch
from torch import Tensor, nn

from torchtitan_packing.cli.verify_data import Failure
from torchtitan_packing.data.packing.pieces import Row
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.packing.rows import batch_tensors
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.distributed.mesh import Mesh
from torchtitan_packing.training.distributed.parallelize import reshard
from torchtitan_packing.training.forward import evaluating
from torchtitan_packing.training.probe import observe, probe_isolation


def check_isolation(spec: ModelSpec, model: nn.Module, mesh: Mesh, row: Row, recipe: Recipe) -> str:
    """The trainer's probe, and then the same question of a row as the dataset really gives it."""
    error = probe_isolation(spec, model, mesh, recipe.seq_len)
    if len(row) > 1:
        batch, _ = batch_tensors([row], recipe)
        first, changed = row[0].length, batch["input"].clone()
        changed[:, :first] = (changed[:, :first] + 1) % spec.vocab_size
        before, after = (
            _run(spec, model, mesh, batch | {"input": x})[0][:, first:] for x in (batch["input"], changed)
        )
        if not torch.allclose(before, after, rtol=0, atol=1e-6):
            cause = "" if recipe.packing.mask_documents else " (packing.mask_documents is off)"
            raise Failure(f"changing a row's first document moves the logits of the others{cause}")
    return f"relative error {error:.1e}"


def check_positions(spec: ModelSpec, model: nn.Module, mesh: Mesh, row: Row, recipe: Recipe) -> str:
    expected = [position for piece in row for position in range(piece.length)]
    seen = _run(spec, model, mesh, batch_tensors([row], recipe)[0])[1]
    if seen is None or seen[0, : len(expected)].tolist() != expected:
        cause = "" if recipe.packing.reset_positions else " (packing.reset_positions is off)"
        raise Failure(f"they do not count from 0 in each document{cause}")
    return f"from 0 in each of {len(row)} segments"


@torch.no_grad()
def _run(
    spec: ModelSpec, model: nn.Module, mesh: Mesh, batch: dict[str, Tensor]
) -> tuple[Tensor, Tensor | None]:
    with evaluating(model):
        observed = observe(spec, model, mesh, batch)
    reshard(model)
    return observed
