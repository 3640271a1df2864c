"""Rotary position embedding over neighbouring pairs of channels, as in Meta's and torchtitan's Llama."""

import math

import torch
from torch import Tensor, nn

from torchtitan_packing.model.decoder.config import DecoderConfig


def frequencies(config: DecoderConfig) -> Tensor:
    """The angle that each pair of channels turns by from one position to the next."""
    exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32, device="cpu") / config.head_size
    plain = 1.0 / config.rope_theta**exponents
    scaling = config.rope_scaling_args
    if scaling is None:
        return plain
    turns = scaling.original_max_position_embeddings / (2 * math.pi / plain)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    kept = kept.clamp(0, 1)
    return (1 - kept) * plain / scaling.scaling_factor + kept * plain


class RotaryEmbedding(nn.Module):
    """Turns positions into the rotation that all layers of one forward pass share."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        # Not a buffer: `.to(bfloat16)` would round one, and `to_empty` would lose it.
        self.frequencies = frequencies(config)

    def forward(self, positions_BT: Tensor) -> Tensor:
        """Cosines and sines in float32, as [B, T, 1, D / 2, 2]."""
        if positions_BT.is_meta:
            per_position = self.frequencies.to("meta")
        else:
            per_position = self.frequencies = self.frequencies.to(positions_BT.device)
        angles = positions_BT[:, :, None, None] * per_position
        return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rotate(x_BTHD: Tensor, rotation: Tensor) -> Tensor:
    pairs = x_BTHD.to(torch.promote_types(x_BTHD.dtype, rotation.dtype)).unflatten(-1, (-1, 2))
    # The complex product is one kernel in eager mode, but the compiler can only fuse the real form.
    if torch.compiler.is_compiling():
        (x, y), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
        turned = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
    return turned.flatten(-2).type_as(x_BTHD)
