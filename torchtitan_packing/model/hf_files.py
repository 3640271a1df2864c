"""Finding and reading the files of a Hugging Face model, in a folder, a bucket or on the hub."""

import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from torchtitan_packing.errors import UserError
from torchtitan_packing.model import quantized
from torchtitan_packing.storage import PathLike, as_path, downloaded, from_hub, is_url

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
INDEX = "model.safetensors.index.json"
SIDE_FILES = "*.json *.txt *.jinja *.model *.tiktoken *.py *.md tokenizer* LICENSE* NOTICE*".split()  # noqa: SIM905
"""What a model's folder holds besides weights."""

# In the order in which `from_pretrained` looks for them.
_WEIGHT_FILES = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# Opening a file parses a header that lists every expert, and an open file keeps all that was read in memory.
_BYTES_PER_OPENING = 1 << 24


def is_hf_model(path: PathLike) -> bool:
    """Whether `path` is the folder of a model or of a peft adapter, or has the form of a hub id."""
    hub_id = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", os.fspath(path))
    if hub_id and not Path(hub_id[1]).exists():  # A mistyped `outputs/step-7` is no hub id.
        return True
    return any((as_path(path) / name).exists() for name in (CONFIG, ADAPTER_CONFIG))


def model_folder(path: PathLike, *weight_files: str) -> Path:
    """The local folder of a model. For a URL or a hub id, this fetches the side files and `weight_files`."""
    if is_url(path):
        return downloaded(str(path), *SIDE_FILES, *weight_files)
    if Path(path).is_dir():
        return Path(path)
    if Path(path).exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", os.fspath(path)):
        raise UserError(f"{path} is neither a folder nor a hub id. Give the folder that holds config.json.")
    return _download(os.fspath(path), *weight_files)


@cache
def _download(hub_id: str, *weight_files: str) -> Path:
    try:
        return from_hub(hub_id, [*SIDE_FILES, *weight_files], is_hf_model)
    except (OSError, ValueError) as error:
        raise UserError(f"{hub_id} is not a folder, and fetching it from the hub failed: {error}") from None


def adapter_config(path: PathLike) -> dict[str, Any] | None:
    """The adapter_config.json at `path`, if that is a peft adapter."""
    file = model_folder(path) / ADAPTER_CONFIG
    return read_json(file) if file.is_file() else None


def base_model(path: str) -> str:
    """The model at `path`, or the one that an adapter there names, as an absolute path or a hub id."""
    adapter = adapter_config(path)
    if adapter is not None and not (model_folder(path) / CONFIG).is_file():
        if not is_hf_model(base := adapter.get("base_model_name_or_path") or "?") and "/" in base:
            raise UserError(
                f"{path} is an adapter of {base}, where there is no model. Edit its {ADAPTER_CONFIG}."
            )
        path = base
    return os.path.abspath(path) if Path(path).is_dir() else path


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns any error into a `UserError`: transformers, peft and pickle raise all types for bad input."""
    try:
        yield
    except UserError:
        raise
    except ModuleNotFoundError as error:
        raise UserError(
            f"{what}: {error}. The project's `hf` extra installs transformers and peft."
        ) from None
    except Exception as error:
        raise UserError(f"{what}: {' '.join(str(error).split())[:400]}") from None


def read_json(file: Path) -> dict[str, Any]:
    with refusing(f"Cannot read {file}"):
        content = json.loads(file.read_bytes())
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold a JSON object.")
    return content


def write_json(file: Path, content: Any) -> None:
    """Writes `content`, unless the file already holds it."""
    if not file.is_file() or read_json(file) != content:
        file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class StoredTensors(Mapping[str, Tensor]):
    """A model's tensors by name. They are memory-mapped, so only the rows that are used are read.

    Those of a quantized release appear unpacked, and `on_meta` describes that model in bfloat16.
    """

    def __init__(self, path: PathLike, candidates: tuple[str, ...] = _WEIGHT_FILES) -> None:
        entry = next((name for name in candidates if (model_folder(path, name) / name).is_file()), None)
        if entry is None:
            raise UserError(f"{path} holds no weights: it has none of {', '.join(candidates)}.")
        names = [entry]
        if entry.endswith(".json"):
            names = sorted(set(read_json(model_folder(path) / entry).get("weight_map", {}).values()))
        self.folder = model_folder(path, *names)
        self._unpickle = lru_cache(1)(_unpickle)
        self._open = lru_cache(1)(partial(safe_open, framework="pt"))
        self._bytes_read = 0
        self.files: dict[str, str] = {}
        self.on_meta: dict[str, Tensor] = {}
        for name in names:
            listed = self._list(self.folder / name)
            self.files |= dict.fromkeys(listed, name)
            self.on_meta |= listed
        self._stored_in = dict(self.files)
        self.exact_dtypes = {key: tensor.dtype for key, tensor in self.on_meta.items()}
        """For each tensor, a dtype that holds its values without rounding."""
        self.packed: dict[str, quantized.PackedWeight] = {}
        config = read_json(self.folder / CONFIG) if (self.folder / CONFIG).is_file() else {}
        if settings := quantized.quantization_of(config, path):
            self._show_unpacked(quantized.packed_weights(settings, self.on_meta, path))

    def _show_unpacked(self, packed: dict[str, quantized.PackedWeight]) -> None:
        self.packed = packed
        parts = {key for weight in packed.values() for key in (weight.codes, weight.scales)}
        for key in parts.union(filter(quantized.ACTIVATION_SCALES.search, self.files)):
            del self.files[key], self.on_meta[key]
        main_dtype = _main_dtype(self.on_meta)
        for key, tensor in self.on_meta.items():
            if tensor.dtype == main_dtype:
                self.on_meta[key] = tensor.to(quantized.EXPORTED_AS)
        for key, weight in packed.items():
            self.files[key] = self._stored_in[weight.codes]
            self.exact_dtypes[key] = weight.dtype
            self.on_meta[key] = torch.empty(weight.shape, dtype=quantized.EXPORTED_AS, device="meta")

    def _list(self, file: Path) -> dict[str, Tensor]:
        """A file's tensors on the meta device. One of each kind is mapped, since mapping reads some pages."""
        with refusing(f"Cannot read {file}"):
            if file.suffix == ".bin":
                return {key: tensor.to("meta") for key, tensor in self._unpickle(file).items()}
            opened = safe_open(file, "pt")
            examples: dict[tuple[Any, ...], Tensor] = {}
            listed = {}
            for key in opened.keys():  # noqa: SIM118 (it is no dict)
                entry = opened.get_slice(key)
                kind = (entry.get_dtype(), *entry.get_shape())
                if kind not in examples:
                    examples[kind] = opened.get_tensor(key)
                listed[key] = examples[kind].to("meta")
            return listed

    def _as_stored(self, key: str) -> Tensor:
        file = self.folder / self._stored_in[key]
        with refusing(f"Cannot read {file}"):
            if file.suffix == ".bin":
                return self._unpickle(file)[key]
            tensor = self._open(file).get_tensor(key)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _BYTES_PER_OPENING:
            self._open.cache_clear()
            self._bytes_read = 0
        return tensor

    def unpack(self, key: str, rows: slice) -> Tensor:
        """Some rows of one of the `packed` weights. The others are not read."""
        weight = self.packed[key]
        with refusing(f"Cannot unpack {key} in {self.folder}"):
            return weight.unpack(self._as_stored(weight.codes), self._as_stored(weight.scales), rows)

    def __getitem__(self, key: str) -> Tensor:
        return self.unpack(key, slice(None)) if key in self.packed else self._as_stored(key)

    def __contains__(self, key: object) -> bool:
        return key in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)

    @cached_property
    def dtype(self) -> torch.dtype:
        return _main_dtype(self.on_meta)


def _main_dtype(tensors: dict[str, Tensor]) -> torch.dtype:
    """The dtype of the largest weight, which stands for the model's."""
    weights = (t for t in tensors.values() if t.is_floating_point() and t.itemsize > 1)
    return max(weights, key=Tensor.numel).dtype


def _unpickle(file: Path) -> dict[str, Tensor]:
    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
