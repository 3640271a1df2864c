"""What a checkpoint records of a transformers model, and the modules that training and export build from it."""

from typing import Any

import torch
from torch import Tensor

from torchtitan_packing.model.hf_files import CONFIG, StoredTensors
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.model.transformers import lora, parts
from torchtitan_packing.model.transformers.config import language_model, on_meta, parse, read_files
from torchtitan_packing.model.transformers.experts import make_biases_buffers
from torchtitan_packing.model.transformers.lora import Adapters
from torchtitan_packing.model.transformers.weights import sources


class Described(ModelSpec):
    fields: dict[str, Any]
    """Those of a config.json."""

    config: Any
    """The fields as transformers reads them."""

    processors: dict[str, Any]
    """More JSON files that an export keeps."""

    lora: Adapters | None

    def describe(self) -> dict[str, Any]:
        return {
            "config": self.fields,
            "processors": self.processors,
            "pretrained": self.pretrained,
            "lora": self.lora and self.lora.describe(),
        }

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
