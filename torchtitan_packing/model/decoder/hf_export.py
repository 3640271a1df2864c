"""Writing a Decoder's weights and config as transformers stores them."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.config import DecoderConfig
from torchtitan_packing.model.decoder.hf_config import to_hf_config
from torchtitan_packing.model.decoder.hf_weights import hf_name, is_rotated
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.model.hf_files import INDEX, SHARD_BYTES, write_json


def write_hf_model(
    weights: Mapping[str, Tensor],
    config: DecoderConfig,
    folder: Path,
    context_length: int,
    dtype: torch.dtype,
) -> None:
    """Beyond `weights`, it takes the memory of one file of at most `SHARD_BYTES`."""
    hf_config = to_hf_config(config, context_length) | {"dtype": str(dtype).removeprefix("torch.")}
    write_json(folder / "config.json", hf_config)
    _write_weights(folder, _plan_shards(weights, config, dtype), weights, config, dtype)


def _plan_shards(weights: Mapping[str, Tensor], config: DecoderConfig, dtype: torch.dtype) -> list[list[str]]:
    """Checks the weights against `config`, and deals their names into files."""
    with torch.device("meta"):
        model = Decoder(config)
    unknown = weights.keys() - model.state_dict().keys()
    if unknown:
        raise UserError(
            f"The weights to export hold {min(unknown)!r}, which the model's config does not have."
        )
    shards: list[list[str]] = []
    room = 0
    for name, parameter in model.named_parameters():
        found = list(weights[name].shape) if name in weights else "missing"
        if found != list(parameter.shape):
            raise UserError(f"The weight {name} is {found}, but the config needs {list(parameter.shape)}.")
        size = parameter.numel() * dtype.itemsize
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards


def _write_weights(
    folder: Path,
    shards: list[list[str]],
    weights: Mapping[str, Tensor],
    config: DecoderConfig,
    dtype: torch.dtype,
) -> None:
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, names in enumerate(shards, start=1):
        suffix = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        file = folder / f"model{suffix}.safetensors"
        tensors = {}
        for name in names:
            tensor = weights[name].detach().to("cpu", dtype, copy=True)
            if is_rotated(name):
                tensor = tensor.unflatten(0, (-1, config.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
            tensors[hf_name(name)] = tensor.contiguous()
            total_size += tensor.nbytes
        save_file(tensors, file, metadata={"format": "pt"})
        # safetensors makes its files readable by their owner alone.
        shutil.copymode(folder / "config.json", file)
        weight_map.update(dict.fromkeys(tensors, file.name))
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
