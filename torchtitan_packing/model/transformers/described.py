"""What a checkpoint records of a transformers model, and the modules that training and export build from it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_packing.model.hf_files import CONFIG, StoredTensors, model_folder, read_json
from torchtitan_packing.model.quantized import quantization_of
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.model.transformers import lora, parts
from torchtitan_packing.model.transformers.config import language_model, on_meta, parse, read_files
from torchtitan_packing.model.transformers.experts import make_biases_buffers
from torchtitan_packing.model.transformers.lora import Adapters
from torchtitan_packing.model.transformers.weights import exact_dtypes, sources

_SIXTEEN_BITS = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_OTHERS = "*"


def declared_dtypes(base: str) -> dict[str, str]:
    """The `frozen_dtypes` that a base model's config.json suggests, for use before its weights are read."""
    fields = read_json(model_folder(base) / CONFIG)
    if quantization := quantization_of(fields, base):
        return {_OTHERS: "bfloat16"} if quantization["quant_method"] == "mxfp4" else {}
    tables = (fields, fields.get("text_config") or {})
    declared = next(
        (table[key] for table in tables for key in ("dtype", "torch_dtype") if table.get(key)), None
    )
    return {_OTHERS: declared} if declared in _SIXTEEN_BITS else {}


class Described(ModelSpec):
    fields: dict[str, Any]
    """Those of a config.json."""

    config: Any
    """The fields as transformers reads them."""

    processors: dict[str, Any]
    """More JSON files that an export keeps."""

    lora: Adapters | None

    frozen_dtypes: Mapping[str, str] = {}
    """The dtypes of the frozen weights' pretrained values: the usual one under "*", and the others by name."""

    def describe(self) -> dict[str, Any]:
        description = {
            "config": self.fields,
            "processors": self.processors,
            "pretrained": self.pretrained,
            "lora": self.lora and self.lora.describe(),
        }
        return description | {"frozen_dtypes": self.frozen_dtypes} if self.frozen_dtypes else description

    def stored_dtypes(self, model: Any) -> dict[nn.Parameter, torch.dtype]:
        usual = self.frozen_dtypes.get(_OTHERS)
        named = {weight: self.frozen_dtypes.get(name, usual) for name, weight in model.lm.named_parameters()}
        return {weight: _SIXTEEN_BITS[name] for weight, name in named.items() if name in _SIXTEEN_BITS}

    def read_frozen_dtypes(self, path: str) -> dict[str, str]:
        """The `frozen_dtypes` of the files that the run starts from. A config.json can be wrong about them."""
        lm, _ = self.adapted()
        frozen = {name: weight for name, weight in lm.named_parameters() if not weight.requires_grad}
        if not frozen:
            return {}
        stored = exact_dtypes(*self.base_model())
        stored |= {
            name: torch.promote_types(v.dtype, stored.get(name, v.dtype)) for name, v in self.adapter(path)
        }
        given: dict[Tensor, list[torch.dtype]] = {}
        for name, weight in lm.named_parameters(remove_duplicate=False):  # Any name can fill a tied weight.
            if dtype := stored.get(lora.plain_name(name)):
                given.setdefault(weight, []).append(dtype)
        found = {
            name: str(reduce(torch.promote_types, given.get(weight, [torch.float32]))).removeprefix("torch.")
            for name, weight in frozen.items()
        }
        if _SIXTEEN_BITS.keys().isdisjoint(found.values()):
            return {}
        [(usual, _)] = Counter(found.values()).most_common(1)
        return {_OTHERS: usual} | {name: dtype for name, dtype in found.items() if dtype != usual}

    def adapter(self, path: str) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights of the adapter at `path`, if the run goes on from one."""
        if self.lora and self.lora.peft:
            with torch.device("meta"):
                adapted = lora.add_adapters(language_model(self.config), replace(self.lora, tokens=()))
            yield from lora.read_adapter(adapted, path)

    def base_model(self) -> tuple[Any, StoredTensors]:
        """The base model on the meta device, with no overrides, and its stored tensors."""
        assert self.pretrained
        return on_meta(parse(read_files(self.pretrained)[CONFIG])), StoredTensors(self.pretrained)

    def stored_tables(self) -> list[Tensor]:
        """Those of the base model's embeddings and LM head that its files hold."""
        plain, stored = self.base_model()
        found = {source.name: source for source in sources(plain, stored)}
        return [found[name].read(plain, stored)[name] for name in parts.token_tables(plain) if name in found]

    def adapted(self, device: str = "meta") -> tuple[Any, Any]:
        """The model as it is trained, and peft's wrapper of it if it has adapters."""
        with torch.device(device):
            lm = language_model(self.config)
            make_biases_buffers(lm)
            parts.freeze_what_text_does_not_train(lm)
            return lm, self.lora and lora.add_adapters(lm, self.lora)
