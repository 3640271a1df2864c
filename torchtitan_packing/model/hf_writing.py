"""Writing a model's config.json and safetensors files, a tensor at a time."""

import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtitan_packing.model.hf_files import CONFIG, INDEX, StoredTensors, write_json
from torchtitan_packing.model.rounding import rounded

SHARD_BYTES = 5 * 10**9
_FLOAT_CODES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_OTHER_CODES = {torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"}


def write_model(
    folder: Path,
    config: dict[str, Any],
    dtype: torch.dtype,
    layout: dict[str, Tensor],
    values: Iterable[tuple[str, Tensor]],
    base: StoredTensors | None,
    untrained: Iterable[str],
    computed_in: torch.dtype | None,
) -> None:
    """Writes config.json and the safetensors files, holding one tensor at a time.

    `layout` has the shape and dtype of each tensor, and `values` yields them in any order. The `untrained`
    tensors are copied from the `base` model, which also decides the file of each tensor. A tensor keeps its
    dtype there if the model's does not change, or if the two differ, as a float32 router's does.

    The run computed with the weights in `computed_in`, except with those that are float32 in `layout`.
    """
    computed = {key: None if t.dtype == torch.float32 else computed_in for key, t in layout.items()}
    if base is not None:
        kept = {key: base.on_meta[key] for key in untrained}
        values = chain(values, ((key, base[key]) for key in kept))
        for key in layout.keys() & base.on_meta.keys():
            if base.dtype == dtype or base.dtype != base.on_meta[key].dtype:
                layout[key] = layout[key].to(base.on_meta[key].dtype)
        layout |= kept
    write_json(folder / CONFIG, config if base and base.dtype == dtype else _with_dtype(config, dtype))
    files = _assign_files(layout, base)
    offsets = dict[str, int]()
    for file in set(files.values()):
        offsets |= _write_header(folder / file, {key: layout[key] for key in layout if files[key] == file})
    for key, value in values:
        with (folder / files[key]).open("r+b") as stream:
            stream.seek(offsets[key])
            for part in value.detach().reshape(-1).split(1 << 22):
                part = rounded(part, layout[key].dtype, computed.get(key))
                stream.write(part.view(torch.uint8).numpy().data)
        del value, part
    if set(files.values()) != {"model.safetensors"}:
        total_size = sum(tensor.nbytes for tensor in layout.values())
        write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": files})


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    def restated(table: dict[str, Any]) -> dict[str, Any]:
        inner = {key: restated(value) for key, value in table.items() if isinstance(value, dict)}
        return table | inner | {key: name for key in ("dtype", "torch_dtype") if key in table}

    name = str(dtype).removeprefix("torch.")
    return restated(config if "dtype" in config else config | {"torch_dtype": name})


def _assign_files(layout: dict[str, Tensor], base: StoredTensors | None) -> dict[str, str]:
    """The file of each tensor: the base model's, or else shards of about `SHARD_BYTES`."""
    if base is not None:
        stems = {key: Path(file).stem.removeprefix("pytorch_") for key, file in base.files.items()}
        last = max(stems.values())
        return {key: f"{stems.get(key, last)}.safetensors" for key in layout}
    numbers = {}
    count = 0
    room = 0
    for key, tensor in layout.items():
        if tensor.nbytes > room:
            count = count + 1
            room = SHARD_BYTES
        numbers[key] = count
        room = room - tensor.nbytes
    name = "model-{:05d}-of-{:05d}.safetensors" if count > 1 else "model.safetensors"
    return {key: name.format(number, count) for key, number in numbers.items()}


def _write_header(file: Path, layout: dict[str, Tensor]) -> dict[str, int]:
    """Starts a safetensors file, and returns each tensor's offset. The library cannot write one in parts."""
    entries = dict[str, Any]()
    end = 0
    codes = _FLOAT_CODES | _OTHER_CODES
    for key, tensor in sorted(layout.items(), key=lambda item: -item[1].itemsize):  # This aligns them all.
        start = end
        end = end + tensor.nbytes
        entries[key] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    header += b" " * (-len(header) % 8)
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    return {key: 8 + len(header) + entry["data_offsets"][0] for key, entry in entries.items()}
