"""`verify`'s checks of the model, on a row of the user's data. Each returns what it saw, or raises."""

import torch
from torch import nn

from torchtitan_packing import isolation
from torchtitan_packing.cli.verify_data import Failure
from torchtitan_packing.data.packing.pieces import Row
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.packing.rows import batch_tensors
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.distributed.mesh import Mesh
from torchtitan_packing.training.probe import observe, observing, probe_isolation, subject_of


def check_isolation(spec: ModelSpec, model: nn.Module, mesh: Mesh, row: Row, recipe: Recipe) -> str:
    """The trainer's probe, and then the same question of a row as the dataset really gives it."""
    error = probe_isolation(spec, model, mesh, recipe.seq_len)
    if len(row) > 1:
        batch, _ = batch_tensors([row], recipe)
        tokens, layouts = batch["input"], batch["seq_lens"].tolist()
        subject = subject_of(
            spec, model, mesh, lambda x, _: observe(spec, model, mesh, batch | {"input": x})[0]
        )
        watched = torch.arange(recipe.seq_len)[None] >= row[0].length
        with observing(model):
            leak = isolation.leak(subject, tokens, layouts, watched, subject.packed(tokens, layouts))
        if leak > isolation.LEAK:
            cause = "" if recipe.packing.mask_documents else " (packing.mask_documents is off)"
            raise Failure(f"changing a row's first document moves the logits of the others{cause}")
    return f"relative error {error:.1e}"


def check_positions(spec: ModelSpec, model: nn.Module, mesh: Mesh, row: Row, recipe: Recipe) -> str:
    expected = [position for piece in row for position in range(piece.length)]
    with observing(model):
        seen = observe(spec, model, mesh, batch_tensors([row], recipe)[0])[1]
    if seen is None or seen[0, : len(expected)].tolist() != expected:
        cause = "" if recipe.packing.reset_positions else " (packing.reset_positions is off)"
        raise Failure(f"they do not count from 0 in each document{cause}")
    return f"from 0 in each of {len(row)} segments"
