"""A transformers model in the form in which the trainer calls any model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_packing.model.transformers import anatomy
from torchtitan_packing.model.transformers.head import Head, replacing_forward
from torchtitan_packing.model.transformers.isolate import Isolation
from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.segments.lengths import Segments


class PackedLM(nn.Module):
    """Runs the model's own forward pass, but hands the output matrix and its input to the trainer's head.

    With no `isolation`, a row must hold one document, whose padding follows it.
    """

    def __init__(self, lm: Any, isolation: Isolation | None, logits: Head, with_router_loss: bool) -> None:
        super().__init__()
        self.lm, self.isolation, self.logits, self.with_router_loss = lm, isolation, logits, with_router_loss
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

    def get_attention_masks(self, seq_lens: Tensor) -> Tensor:
        """The model makes its masks from these itself."""
        return seq_lens

    def forward(
        self,
        tokens: Tensor,
        attention_masks: Tensor,
        positions: Tensor,
        head: Callable[..., Any],
        labels: Tensor | None = None,
    ) -> Any:
        seq_lens, tokens = attention_masks, self.cut(tokens)
        self._shape = tokens.shape
        call: dict[str, Any] = {"input_ids": tokens, "use_cache": False}
        if self.isolation is not None:
            call |= {"seq_lens": seq_lens, "position_ids": self.cut(positions)}
        if self.with_router_loss and labels is not None:
            real_BT = self.cut(_before_padding(seq_lens, labels))
            real_BT[0, 0] |= ~real_BT.any()  # The router's loss is a mean, which needs one token.
            call |= {"output_router_logits": True, "attention_mask": real_BT}

        matrix, parts = self.lm.get_output_embeddings(), []

        def keep_input(hidden: Tensor) -> Tensor:
            parts.append(hidden.flatten(0, -2))
            return hidden[..., :1].detach()

        with replacing_forward(matrix, keep_input):
            result = self.lm(**call)
        aux_loss = result.get("aux_loss") if "output_router_logits" in call else None
        return self._finish(head, torch.cat(parts).unflatten(0, tokens.shape), matrix, aux_loss)

    def _finish(self, head: Callable[..., Any], hidden: Tensor, matrix: Any, aux_loss: Tensor | None) -> Any:
        weight, bias, logits = matrix.weight, matrix.bias, self.logits
        if logits.width < len(weight):
            weight, bias = weight[: logits.width], None if bias is None else bias[: logits.width]
        hidden, bias = hidden * logits.scale, None if bias is None else bias * logits.scale
        return head(hidden.to(weight.dtype), weight, aux_loss=aux_loss, bias=bias, cap=logits.cap)


def _before_padding(seq_lens: Tensor, labels_BT: Tensor) -> Tensor:
    """[B, T]: the tokens up to the end of each row's last segment with a target."""
    columns_T = torch.arange(labels_BT.shape[1], device=labels_BT.device)
    last_B1 = torch.where(labels_BT != IGNORE_INDEX, columns_T, -1).amax(1, keepdim=True)
    return Segments.of(seq_lens).starts() <= last_B1
