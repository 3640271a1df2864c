"""Turns a batch of rows into the arguments of a model."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.segments.lengths import (
    Segments,
    positions_from_attention_mask,
    seq_lens_from_attention_mask,
    seq_lens_to,
    upload,
)


def post_dataloading_process(
    input_dict: Mapping[str, Any], labels: Tensor, model: Any, *, device: torch.device | None = None
) -> tuple[Tensor, Tensor, dict[str, Any], dict[str, Any]]:
    """Returns `(inputs, labels, extra_inputs, extra_kwargs)` for `model(inputs, **extra_inputs, **extra_kwargs)`.

    `input_dict` holds "input" [B, T] with "seq_lens", or with a 2-D "attention_mask" (padded on the left
    or right), or alone. Other keys go into `extra_inputs`. Positions are computed unless the batch has
    "positions". The masks come from `model.get_attention_masks(seq_lens)`, which also gets the batch's
    "shared_lens", if it has them. "loss_weights" are for the loss: take them out of `extra_inputs`.

    Everything is returned on `device`, by default that of the model's parameters. A batch that is still
    on the host is checked there, and costs no device-to-host sync.
    """
    if "input" not in input_dict:
        raise UserError(f"A batch needs its tokens under the key 'input', but has {list(input_dict)}.")
    extra_inputs = dict(input_dict)
    tokens_BT = extra_inputs.pop("input")
    seq_lens = extra_inputs.pop("seq_lens", None)
    shared_lens = extra_inputs.pop("shared_lens", None)
    attention_mask = extra_inputs.pop("attention_mask", None)
    if tokens_BT.ndim != 2:
        raise UserError(f"A batch's 'input' must be [rows, tokens], not {list(tokens_BT.shape)}.")
    if device is None:
        parameters = model.parameters() if isinstance(model, nn.Module) else iter(())
        device = next(parameters, tokens_BT).device

    sharing = {}
    if shared_lens is not None:
        if seq_lens is None:
            raise UserError("A batch that has 'shared_lens' needs the 'seq_lens' that they belong to.")
        if reason := why_no_shared_lens(model):
            raise UserError(
                f"This batch has documents that share prefixes, but {reason}. Add it, and pass it to "
                "mask_from_seq_lens, or set packing.share_prefixes = 'merge'."
            )
        sharing["shared_lens"] = seq_lens_to(shared_lens.cpu(), device)

    source = "seq_lens"
    if seq_lens is None and attention_mask is None:
        seq_lens = torch.full((len(tokens_BT), 1), tokens_BT.shape[1])
    elif seq_lens is None:
        source = "attention_mask"
        seq_lens = seq_lens_from_attention_mask(attention_mask)
    seq_lens = seq_lens_to(seq_lens.cpu(), device)
    segments = Segments.of(seq_lens, **sharing)
    if segments.shape != tokens_BT.shape:
        raise UserError(
            f"The batch's {source} describes {list(segments.shape)} tokens, but its 'input' is "
            f"{list(tokens_BT.shape)}. Every token, padding included, must be covered."
        )

    if extra_inputs.get("positions") is None:
        padded = source == "attention_mask"
        extra_inputs["positions"] = (
            positions_from_attention_mask(attention_mask) if padded else segments.positions()
        )
    extra_inputs = {k: upload(v, device) if isinstance(v, Tensor) else v for k, v in extra_inputs.items()}
    extra_kwargs = {"attention_masks": model.get_attention_masks(seq_lens, **sharing)}
    return (
        upload(tokens_BT, device),
        labels if labels is None else upload(labels, device),
        extra_inputs,
        extra_kwargs,
    )


def why_no_shared_lens(model: Any) -> str | None:
    """Says so if the model's masks cannot follow `shared_lens`. A `**kwargs` might drop them unnoticed."""
    if "shared_lens" in inspect.signature(model.get_attention_masks).parameters:
        return None
    return f"{type(model).__name__}.get_attention_masks has no parameter shared_lens"
