"""Seeded weights in the published forms of gpt-oss and DeepSeek-V3, and the values that they stand for."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def quantize(folder: Path, settings: dict[str, Any]) -> dict[str, Tensor]:
    """Rewrites the model in `folder` for the quantization_config `settings`. Returns its tensors, unpacked."""
    torch.manual_seed(0)
    stored = {}
    unpacked = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, tensor in unpacked.items():
        if settings["quant_method"] == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
            stored[f"{name}_blocks"], stored[f"{name}_scales"], unpacked[name] = _mxfp4(tensor.shape)
        elif settings["quant_method"] == "fp8" and re.search(r"_proj\w*\.weight$", name):
            stored[name], stored[f"{name}_scale_inv"], unpacked[name] = _fp8(tensor.shape, settings)
            if settings["activation_scheme"] == "static":
                stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
        else:
            stored[name] = tensor
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}, indent=2))
    return unpacked


def _mxfp4(shape: torch.Size) -> tuple[Tensor, Tensor, Tensor]:
    """Each run of 32 inputs has one exponent. A byte holds two codes, the first in its low half."""
    experts, inputs, outputs = shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-6, -3, codes.shape[:-1])
    values = _FP4[codes] * 2.0 ** exponents[..., None]
    blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
    return blocks.byte(), (exponents + 127).byte(), values.flatten(2).mT.contiguous()


def _fp8(shape: torch.Size, settings: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Each block has one scale, and the last blocks may be cut off. With no block size, there is one scale."""
    height, width = settings["weight_block_size"] or shape
    codes = (64 * torch.randn(shape)).to(torch.float8_e4m3fn)
    exponents = -11 + 2 * torch.rand(-(-shape[0] // height), -(-shape[1] // width))
    scales = 2 ** (exponents.round() if settings.get("scale_fmt") == "ue8m0" else exponents)
    spread = torch.kron(scales, torch.ones(height, width))[: shape[0], : shape[1]]
    return codes, scales if settings["weight_block_size"] else scales.squeeze(), codes.float() * spread
