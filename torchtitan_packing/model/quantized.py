"""The weights of releases in MXFP4 (gpt-oss) and in FP8 (DeepSeek-V3, Qwen 3), which transformers' code unpacks.

stored                                          stands for
down_proj_blocks [E, out, in / 32, 16]          down_proj [E, in, out]
down_proj_scales [E, out, in / 32]

weight           [out, in]                      weight [out, in]
weight_scale_inv [out / 128, in / 128]
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_packing.errors import UserError

EXPORTED_AS = torch.bfloat16
# These scale activations, which are not quantized here.
ACTIVATION_SCALES = re.compile(r"(activation_scale|\.qscale_act|\.input_scale|\.(q|k|v|kv|prob)_scale)$")


def quantization_of(config: dict[str, Any], source: object) -> dict[str, Any] | None:
    """The quantization_config among the fields of a config.json. A method that cannot be unpacked is refused."""
    text = config.get("text_config") or {}
    settings = config.get("quantization_config") or text.get("quantization_config")
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in ("fp8", "mxfp4"):
        raise UserError(
            f"{source} has a quantization_config for {method or settings!r}, and only 'fp8' and 'mxfp4' are "
            "unpacked on loading. Give unquantized weights: the release that it was made from, which its "
            "model card names as the base model, or a copy that the quantizing library has dequantized. For "
            "bitsandbytes, that is from_pretrained(...).dequantize().save_pretrained(...)."
        )
    return settings


def unquantized(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of a quantized model's config.json, as they are for its unpacked weights."""
    fields: dict[str, Any] = {}
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            fields[key] = str(EXPORTED_AS).removeprefix("torch.")
        elif key != "quantization_config":
            fields[key] = unquantized(value) if isinstance(value, dict) else value
    return fields


@dataclass(frozen=True)
class Mxfp4Weight:
    dtype: ClassVar = torch.bfloat16
    codes: str
    scales: str
    shape: tuple[int, ...]

    def unpack(self, codes: Tensor, scales: Tensor, rows: slice) -> Tensor:
        """The experts `rows`, in bfloat16, which holds them exactly."""
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(codes[rows], scales[rows], dtype=self.dtype)


@dataclass(frozen=True)
class Fp8Weight:
    dtype: ClassVar = torch.float32
    codes: str
    scales: str
    shape: tuple[int, ...]
    block: tuple[int, int]
    """The rows and columns that share a scale."""

    def unpack(self, codes: Tensor, scales: Tensor, rows: slice) -> Tensor:
        """The `rows` of the first dimension, with no rounding to bfloat16."""
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        *stack, height, width = self.shape
        grid = scales.reshape(_grid(scales, codes))
        grid = grid.float() if grid.is_floating_point() else grid  # Bytes are exponents.
        # transformers takes only whole blocks, and DeepSeek-V3 has matrices of 4.5. So each row gets its own
        # scales, and the columns are padded.
        grid = grid.expand(*stack, -1, -1)[rows] if stack else grid
        block_of_row = torch.arange(height, device="cpu") // self.block[0]
        grid = grid[..., block_of_row if stack else block_of_row[rows], :]
        codes = codes[rows]
        if padding := -width % self.block[1]:
            codes = F.pad(codes.view(torch.uint8), (0, padding)).view(codes.dtype)
        unpacked: Any = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": grid})
        return unpacked["weight"][..., :width]


PackedWeight = Mxfp4Weight | Fp8Weight


def packed_weights(
    settings: dict[str, Any], stored: Mapping[str, Tensor], source: object
) -> dict[str, PackedWeight]:
    """The weights that the `stored` tensors hold in packed form, by the names that they have unpacked."""
    found: dict[str, PackedWeight] = {}
    for key, tensor in stored.items():
        if settings["quant_method"] == "mxfp4" and key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            found[name] = _mxfp4_weight(name, stored, source)
        elif settings["quant_method"] == "fp8" and (scales := _scales_of(key, stored)):
            found[key] = _fp8_weight(key, scales, stored, settings.get("weight_block_size"), source)
        elif tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise UserError(
                f"{key} in {source} is {tensor.dtype} and has no {key}_scale_inv, so transformers cannot "
                "unpack it. Give the release that it was made from."
            )
    return found


def _mxfp4_weight(name: str, stored: Mapping[str, Tensor], source: object) -> Mxfp4Weight:
    codes = f"{name}_blocks"
    scales = f"{name}_scales"
    shape = stored[codes].shape
    if len(shape) != 4 or scales not in stored or stored[scales].shape != shape[:-1]:
        raise UserError(
            f"{codes} in {source} is {list(shape)}, and is no stack of experts with {scales} of "
            f"{list(shape[:-1])}, as MXFP4 has them. Fetch the model again."
        )
    experts, outputs, blocks, block_bytes = shape
    return Mxfp4Weight(codes, scales, (experts, 2 * blocks * block_bytes, outputs))


def _scales_of(key: str, stored: Mapping[str, Tensor]) -> str | None:
    names = [f"{key}_scale_inv"]
    if stored[key].itemsize == 1 and key.endswith(".weight"):  # the spellings of DeepSeek-V4 and of Mistral
        names += [key.removesuffix("weight") + leaf for leaf in ("scale", "qscale_weight")]
    return next((name for name in names if name in stored), None)


def _fp8_weight(
    key: str, scales: str, stored: Mapping[str, Tensor], declared: list[int] | None, source: object
) -> Fp8Weight:
    """Blocks have the `declared` size if the scales fit that, and otherwise divide the matrix evenly."""
    shape = list(stored[key].shape)
    if stored[key].dtype == torch.int8:  # two values of FP4 in each byte
        shape[-1] *= 2
    sizes = list(zip(shape[-2:], _grid(stored[scales], stored[key])[-2:]))
    block = [size // count for size, count in sizes]
    if declared and all(-(-size // edge) == count for (size, count), edge in zip(sizes, declared)):
        block = declared
    elif len(sizes) < 2 or any(size % count for size, count in sizes):
        raise UserError(
            f"{key} in {source} is {shape}, which {scales} of {list(stored[scales].shape)} does not divide "
            f"into blocks of weight_block_size = {declared}. Fetch the model again."
        )
    return Fp8Weight(key, scales, tuple(shape), (block[0], block[1]))


def _grid(scales: Tensor, codes: Tensor) -> tuple[int, ...]:
    """The shape of `scales` with a dimension for each of the weight's. One scale may serve a whole matrix."""
    return (*scales.shape, *[1] * (codes.ndim - scales.ndim))
