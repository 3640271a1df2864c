"""Settings of the models that stand apart from them, so that reading a config needs no torch."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat

BACKENDS = ("sdpa", "varlen", "flex")


@dataclass(frozen=True, kw_only=True)
class LoRASettings:
    """Low-rank adapters, through peft. They alone are trained, and `export` merges them into the weights."""

    rank: NonNegativeInt = 0
    """The adapters' rank. 0 is off."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha / rank`. Unset means twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The dropout of an adapter's input."""
    targets: tuple[str, ...] = ()
    """The layers that get an adapter, such as `q_proj`. Empty means all linear layers and experts."""


@dataclass(frozen=True, kw_only=True)
class MoESettings:
    """How the experts of a mixture-of-experts model are kept evenly loaded. See docs/experts.md."""

    bias_update_rate: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """How far a router's balancing bias moves after each step. Unset: 1e-3, or 0 for pretrained weights."""
    aux_loss_weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """The weight of the balancing loss. Unset: the model config's, or 0.01 if fresh weights have no method."""
