"""Mixtures of experts: finding a transformers model's routers, and keeping their experts evenly loaded.

Both methods use only sums over a step's tokens, so neither depends on the ranks or the micro-batches.

- A router's bias moves after each step, by the sign of each expert's shortfall of tokens.
- The balancing loss of a layer is `sum(load * mean score)` over its experts. A step's load is not known
  until the step ends, so the gradient uses the load of the step before.
"""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.settings import MoESettings
from torchtitan_packing.model.transformers import anatomy
from torchtitan_packing.segments.lengths import upload

logger = logging.getLogger(__name__)

ExpertCounts = tuple[tuple[int, ...], ...]
"""Each router's tokens by expert."""

_BIAS = re.compile(r"e_score_correction_bias|expert_bias|balancing_biases")
# torch's grouped product takes rows that are a multiple of 16 bytes.
_ALIGNED_WIDTH = 8


def make_biases_buffers(lm: nn.Module) -> None:
    """Some families hold the balancing bias as a frozen weight, which would be sharded and rounded."""
    for module in lm.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if _BIAS.fullmatch(name):
                delattr(module, name)
                module.register_buffer(name, weight.detach().float())


def allow_any_width(lm: nn.Module) -> None:
    """Where torch's grouped product cannot run, makes stacked experts take transformers' loop over experts."""
    for module in lm.modules():
        stacks = [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]
        if stacks and hasattr(module, "has_gate"):
            is_aligned = not any(width % _ALIGNED_WIDTH for stack in stacks for width in stack.shape[1:])
            # Layers share a compiled graph if each has a method of one function, and not if each has a partial.
            module.forward = MethodType(_run_grouped if is_aligned else _run_in_a_loop, module)


def _run_grouped(experts: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    if hidden_states.is_meta and hidden_states.dtype != torch.bfloat16:
        return _run_in_a_loop(experts, hidden_states, *args, **kwargs)  # There, it knows only bfloat16.
    return type(experts).forward(experts, hidden_states, *args, **kwargs)


@torch.compiler.disable
def _run_in_a_loop(experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _LoopOverExperts():
        return type(experts).forward(experts, *args, **kwargs)


class _LoopOverExperts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.is_grouped_mm(func):
            return torch.ops.transformers.grouped_mm_fallback(*args[:2], kwargs["offs"])
        return func(*args, **(kwargs or {}))


class Routers:
    """Owns the hooks that record what a model's routers choose."""

    def __init__(self, lm: Any, loss_weight: float | None) -> None:
        """`loss_weight` is the model config's weight of the balancing loss, if it has one."""
        self._lm = lm
        self._stack = anatomy.stack_of(lm)
        self.loss_weight = loss_weight
        modules = list(self._stack.modules())
        found = list(filter(anatomy.is_router, modules))
        found = found or [m.gate for m in modules if hasattr(m, "experts") and hasattr(m, "gate")]
        self.learned = [m for m in found if all(buffer.is_floating_point() for buffer in m.buffers())]
        """The routers that choose by score. The others look their experts up in a table."""
        unknown = [m for m in modules if not found and re.search(r"(Experts|MoE)$", type(m).__name__)]
        self.unbalanced = [module for module in found if module not in self.learned] + unknown
        self._outputs: dict[nn.Module, list[Any]] | None = None
        for router in self.learned:
            router.register_forward_hook(torch.compiler.disable(self._record))

    def _record(self, router: nn.Module, _: Any, output: Any) -> None:
        # This computes nothing, so a block runs the same operators when activation checkpointing repeats it.
        if self._outputs is not None:
            self._outputs[router].append(output if isinstance(output, tuple) else (output,))

    def biases(self) -> list[Tensor]:
        """Each router's balancing bias, or an empty list if they have none."""
        found = [b for name, b in self._stack.named_buffers() if _BIAS.fullmatch(name.rpartition(".")[2])]
        return found if len(found) == len(self.learned) else []

    @contextmanager
    def summing(self, real_BT: Tensor) -> Iterator[dict[str, Tensor]]:
        """Yields a dict that, once the block ends, holds each router's `counts` and `scores` by expert."""
        sums: dict[str, Tensor] = {}
        self._outputs = {router: [] for router in self.learned}
        try:
            yield sums
            for layer, (router, calls) in enumerate(self._outputs.items()):
                read = [self._read(router, call) for call in calls]
                # A looped model calls a router several times on each row, or on each segment in turn.
                loops = sum(len(scores) for scores, _ in read) // real_BT.numel()
                scores_NE, chosen_NK = map(torch.cat, zip(*(x for i in range(loops) for x in read[i::loops])))
                real_N1 = real_BT.flatten().repeat(loops).float()[:, None]
                counts_E = scores_NE.new_zeros(scores_NE.shape[1])
                counts_E.index_add_(0, chosen_NK.flatten(), real_N1.expand_as(chosen_NK).flatten())
                # LongCat and Zaya list further choices, which compute nothing, after their experts.
                experts = slice(getattr(router, "num_experts", None))
                sums[f"counts.{layer}"] = counts_E[experts]
                sums[f"scores.{layer}"] = chosen_NK.shape[1] * (scores_NE * real_N1).sum(0)[experts]
        finally:
            self._outputs = None

    def _read(self, router: Any, output: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Returns each token's probabilities `[N, E]` and its chosen experts `[N, K]`.

        A router that returns its choice has its logits first. One that does not has them last.
        """
        choices = [x for x in output if isinstance(x, Tensor) and x.ndim > 1 and not x.is_floating_point()]
        logits_NE = output[0 if choices else -1].flatten(0, -2).float()
        if not choices:
            choices = [logits_NE.topk(getattr(router, "top_k", 0) or self._lm.num_experts_per_tok).indices]
        # Gemma 4 returns probabilities in place of logits.
        are_probabilities = (logits_NE >= 0).all() & ((logits_NE.sum(1) - 1).abs() < 1e-4).all()
        return logits_NE.where(are_probabilities, logits_NE.softmax(1)), choices[0].flatten(0, -2)


class Balancer:
    """Owns a run's balancing: its two strengths, and each expert's tokens in the step before."""

    def __init__(self, routers: Routers, settings: MoESettings, is_fresh: bool, counts: ExpertCounts) -> None:
        self.routers = routers
        has_bias = bool(routers.biases())
        rate = settings.bias_update_rate
        weight = settings.aux_loss_weight
        if rate and not has_bias:
            raise UserError(
                f"moe.bias_update_rate is {rate:g}, but this model's routers have no balancing bias. "
                "Use moe.aux_loss_weight."
            )
        if rate is None:
            rate = 1e-3 if is_fresh and has_bias else 0.0
        if weight is None:
            weight = routers.loss_weight
        if weight is None:
            weight = 0.01 if is_fresh and not has_bias else 0.0
        self.rate = rate
        self.weight = weight
        self.counts = counts
        self._loads = [_load(torch.tensor(layer)) for layer in counts]
        logger.info("Experts: moe.bias_update_rate = %g, moe.aux_loss_weight = %g.", self.rate, self.weight)

    def loss(self, sums: Mapping[str, Tensor]) -> Tensor | float:
        """The weighted balancing loss of one micro-batch, summed over its tokens. A first step has none."""
        if not (self.weight and self._loads):
            return 0.0
        scores = torch.cat([sums[f"scores.{layer}"] for layer in range(len(self._loads))])
        loads = upload(torch.cat(self._loads), scores.device)
        return self.weight * (scores * loads).sum() / len(self._loads)

    def update(self, totals: Mapping[str, Tensor], tokens: int) -> dict[str, Any]:
        """Takes a step's sums over all ranks, moves the biases, and returns the figures to log."""
        layers = range(len(self.routers.learned))
        counts = [totals[f"counts.{layer}"] for layer in layers]
        self.counts = tuple(tuple(layer.long().tolist()) for layer in counts)
        self._loads = [_load(layer) for layer in counts]
        for bias, own in zip(self.routers.biases() if self.rate else (), counts):
            bias[..., : len(own)] += upload(self.rate * (own.mean() - own).sign().float(), bias.device)
        loads = torch.cat(self._loads)
        scores = torch.cat([totals[f"scores.{layer}"] for layer in layers])
        loss = (scores * loads).sum().item() / len(layers) / max(tokens, 1)
        figures = {"experts": {"max_load": loads.max().item(), "idle": (loads == 0).double().mean().item()}}
        return figures | {"aux_loss": loss} if self.weight else figures


def build_balancer(
    model: nn.Module, settings: MoESettings, is_fresh: bool, step: int, counts: ExpertCounts
) -> Balancer | None:
    """Returns None for a model with no routers. `step` and `counts` are those that the run starts from."""
    routers = getattr(model, "routers", None)
    if isinstance(routers, Routers):
        if routers.unbalanced and is_fresh and step == 0:
            raise UserError(
                f"{type(routers.unbalanced[0]).__name__} has no learned router that can be balanced, so fresh "
                "weights would leave most experts idle. Start from pretrained weights, or choose another kind "
                "of layer in model.overrides, such as with mlp_layer_types."
            )
        if routers.learned:
            return Balancer(routers, settings, is_fresh, counts)
    if settings.bias_update_rate or settings.aux_loss_weight:
        raise UserError("[moe] needs a mixture of experts of transformers, and this model has no routers.")
    return None


def _load(counts_E: Tensor) -> Tensor:
    """Each expert's tokens over the mean."""
    return (counts_E.double() * len(counts_E) / counts_E.sum().clamp(min=1)).float()
