"""Builds the optimizer, and names its state for checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_packing.config.sections import Optimizer
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.optimizer.muon import Muon


def _kinds(model: nn.Module) -> dict[nn.Parameter, str]:
    """What `optimizer.no_weight_decay` calls each weight that trains. Any vector but a bias counts as a norm."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}

    def kind(name: str, weight: Tensor) -> str:
        if weight in embeddings:
            return "embeddings"
        return "biases" if name.endswith("bias") else "norms" if weight.ndim < 2 else "matrices"

    return {weight: kind(name, weight) for name, weight in model.named_parameters() if weight.requires_grad}


def _linear_maps(blocks: Sequence[nn.Module]) -> set[nn.Parameter]:
    """The blocks' matrices and stacks of matrices, without convolutions, per-head norms and Mamba's decays."""
    return {
        weight
        for module in nn.ModuleList(blocks).modules()
        if not isinstance(module, nn.Conv1d) and "Norm" not in type(module).__name__
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim in (2, 3) and min(weight.shape[-2:]) > 1 and name != "A_log"
    }


def build_optimizer(
    model: nn.Module, settings: Optimizer, blocks: Sequence[nn.Module] = ()
) -> torch.optim.Optimizer:
    """An optimizer whose state exists from the start, so that a checkpoint can load into it in place."""
    fused = settings.implementation == "fused"
    kinds = _kinds(model)
    if not kinds:
        raise UserError("Every weight of the model is frozen, so there is nothing to train.")
    linear_maps = _linear_maps(blocks) if settings.name == "Muon" else set()
    decaying: dict[str, Any] = {"params": []}
    spared: dict[str, Any] = {"params": [], "weight_decay": 0}
    muon: dict[str, Any] = {"params": [], "muon": True}
    state: dict[Tensor, dict[str, Tensor]] = {}
    for weight, kind in kinds.items():
        if kind == "matrices" and weight in linear_maps:
            muon["params"].append(weight)
            state[weight] = {"momentum_buffer": torch.zeros_like(weight)}
        else:
            (spared if kind in settings.no_weight_decay else decaying)["params"].append(weight)
            state[weight] = {
                "step": torch.zeros((), dtype=torch.float32, device=weight.device if fused else "cpu"),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
    optimizer = (Muon if settings.name == "Muon" else getattr(torch.optim, settings.name))(
        [group for group in (decaying, spared, muon) if group["params"]],
        lr=settings.lr,
        betas=(settings.beta1, settings.beta2),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        fused=fused,
        foreach=settings.implementation == "foreach",
    )
    optimizer.state.update(state)
    return optimizer


def optimizer_tensors(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """The live state, under the keys that torchtitan's checkpoints give it."""
    return {
        f"optimizer.state.{name}.{part}": tensor
        for name, parameter in model.named_parameters()
        for part, tensor in optimizer.state.get(parameter, {}).items()
    }
