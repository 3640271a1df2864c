"""A transformers model in the form in which the trainer calls any model."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import refusing
from torchtitan_packing.model.transformers import anatomy
from torchtitan_packing.model.transformers.experts import Routers
from torchtitan_packing.model.transformers.isolate import Isolation
from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.segments.lengths import Segments

Lengths = tuple[Tensor, Tensor | None]
"""A batch's `seq_lens` and `shared_lens`."""

# What a model does between its LM head and its loss, measured by running its own code.
#
# The layers are stubbed out, and the matrix gives logits that we choose, so no weight is needed.


# So small that no cap bends it, and so large that every cap does.
_SMALL = 2.0**-20
_LARGE = 2.0**40


@dataclass(frozen=True)
class Head:
    """The logits are the first `width` outputs of the matrix, times `scale`, and softly capped at `cap`."""

    width: int
    scale: float
    cap: float | None

    def logits(self, outputs: Tensor) -> Tensor:
        scaled = outputs[..., : self.width] * self.scale
        return scaled if self.cap is None else self.cap * torch.tanh(scaled / self.cap)


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if own is None:
            del module.forward
        else:
            module.forward = own


def router_loss_weight(lm: Any) -> float:
    owners = (lm, lm.config.get_text_config())
    names = ("router_aux_loss_coef", "aux_loss_coef")
    weights = (getattr(owner, name, 0) for owner in owners for name in names)
    return next(filter(None, weights), 0.0)


def measure_head(lm: Any) -> Head:
    """Refuses a model whose loss is not the cross-entropy of such logits. `lm` is on the meta device."""
    name = type(lm).__name__
    matrix = lm.get_output_embeddings()
    if not isinstance(matrix, nn.Linear):
        raise UserError(f"{name} does not end in one LM head, which the chunked loss needs.")
    if more := matrix.state_dict().keys() - {"weight", "bias"}:
        raise UserError(f"{name} has {min(more)} beside its LM head, so its loss cannot be chunked.")
    outputs_V = torch.linspace(-20, 20, matrix.out_features, dtype=torch.float64)
    outputs_V[:2] = torch.tensor([_SMALL, -_LARGE])
    with refusing(f"The loss of {name} cannot be taken in chunks, as its head does not run on its own"):
        logits_V, loss = _run_head(lm, outputs_V)
    scale = logits_V[0].item() / _SMALL
    floor = -logits_V[1].item()
    head = Head(len(logits_V), scale, None if math.isclose(floor, scale * _LARGE, rel_tol=1e-5) else floor)
    ours_V = head.logits(outputs_V)
    if not torch.allclose(ours_V, logits_V, rtol=1e-5, atol=1e-5):
        raise UserError(
            f"{name} does more to its logits than scale and cap them, so its loss cannot be chunked."
        )
    if not math.isclose(loss, ours := F.cross_entropy(ours_V, torch.tensor(0)).item(), rel_tol=1e-5):
        raise UserError(
            f"The loss of {name} is {loss:.6g} where the cross-entropy of its logits is {ours:.6g}. If its "
            "config adds a term, such as a z-loss, set that to 0 in model.overrides."
        )
    return head


def _run_head(lm: Any, outputs_V: Tensor) -> tuple[Tensor, float]:
    """The model's logits, and its loss for label 0, where its matrix gives `outputs_V` for every token."""
    from transformers import PreTrainedModel
    from transformers.modeling_outputs import BaseModelOutput

    class OnlyHidden(BaseModelOutput):
        def __getattr__(self, name: str) -> None:
            return None

    tokens = torch.zeros(1, 2, dtype=torch.long)
    width = getattr(lm.config.get_text_config(), "hidden_size", 1)
    hidden = OnlyHidden(last_hidden_state=torch.empty(1, 2, width, device="meta"))
    matrix = lm.get_output_embeddings()
    with replacing_forward(matrix, lambda _: outputs_V.repeat(1, 2, 1)), ExitStack() as stubs:
        for module in lm.modules():
            if isinstance(module, PreTrainedModel) and module.get_output_embeddings() is None:
                stubs.enter_context(replacing_forward(module, lambda *_, **__: hidden))
        result = lm(input_ids=tokens, labels=tokens, output_router_logits=False)
    return result.logits[0, 0].double(), result.loss.item()


class PackedLM(nn.Module):
    """Runs the model's own forward pass, but hands the LM head and its input to the trainer's head.

    With no `isolation`, a row must hold one document, whose padding follows it.
    """

    def __init__(
        self, lm: Any, isolation: Isolation | None, logits: Head, router_weight: float | None
    ) -> None:
        super().__init__()
        self.lm = lm
        self.isolation = isolation
        self.logits = logits
        self.routers = Routers(lm, router_weight)
        self.cut: Callable[[Tensor], Tensor] = lambda x_BT: x_BT
        """This rank's part of each row."""
        self.rope_positions: Any = None
        """Called with the positions that reach the model's rotary embedding, for the probe to read."""
        rotaries = anatomy.rotary_embeddings(anatomy.stack_of(lm))
        if isolation and not isolation.whole_model_per_segment and rotaries:
            self.rope_positions = nn.Identity()
            for rotary in rotaries:
                rotary.register_forward_pre_hook(self._show_positions, with_kwargs=True)

    def _show_positions(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        # Multimodal models repeat them for each axis of an image, and some join the rows into one.
        self.rope_positions(positions.reshape(-1, *self._shape)[0])

    def get_attention_masks(self, seq_lens: Tensor, shared_lens: Tensor | None = None) -> Lengths:
        """The model makes its masks from these itself."""
        if shared_lens is not None and self.isolation is None:
            raise UserError("This batch has shared_lens, but the model was built for one document a row.")
        return seq_lens, shared_lens

    def forward(
        self,
        tokens: Tensor,
        attention_masks: Lengths,
        positions: Tensor,
        head: Callable[..., Any],
        labels: Tensor | None = None,
    ) -> Any:
        seq_lens, shared_lens = attention_masks
        tokens = self.cut(tokens)
        self._shape = tokens.shape
        call: dict[str, Any] = {"input_ids": tokens, "use_cache": False}
        if self.isolation is not None:
            call |= {"seq_lens": seq_lens, "shared_lens": shared_lens, "position_ids": self.cut(positions)}
        summing: Any = nullcontext({})
        if self.routers.learned:
            call["output_router_logits"] = False  # The model's own balancing loss pools its layers.
            if labels is not None and torch.is_grad_enabled():
                summing = self.routers.summing(self.cut(_before_padding(seq_lens, labels)))

        matrix = self.lm.get_output_embeddings()
        parts = []

        def keep_input(hidden: Tensor) -> Tensor:
            parts.append(hidden.flatten(0, -2))
            return hidden[..., :1].detach()

        with replacing_forward(matrix, keep_input), summing as sums:
            self.lm(**call)
        hidden = torch.cat(parts).unflatten(0, tokens.shape)
        # peft's wrapper of a head with trainable token rows shows only the weight.
        weight = matrix.weight
        bias = getattr(matrix, "token_adapter", matrix).bias
        logits = self.logits
        if logits.width < len(weight):
            weight = weight[: logits.width]
            bias = None if bias is None else bias[: logits.width]
        hidden = hidden * logits.scale
        bias = None if bias is None else bias * logits.scale
        return head(hidden.to(weight.dtype), weight, sums=sums, bias=bias, cap=logits.cap)


def _before_padding(seq_lens: Tensor, labels_BT: Tensor) -> Tensor:
    """[B, T]: the tokens up to the end of each row's last segment with a target."""
    columns_T = torch.arange(labels_BT.shape[1], device=labels_BT.device)
    last_B1 = torch.where(labels_BT != IGNORE_INDEX, columns_T, -1).amax(1, keepdim=True)
    return Segments.of(seq_lens).starts() <= last_B1
