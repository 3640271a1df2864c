"""Writing a transformers model from a checkpoint's weights: whole, with LoRA merged in, or the adapter alone."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtitan_packing.errors import UserError
from torchtitan_packing.model import hf_files
from torchtitan_packing.model.hf_writing import write_model
from torchtitan_packing.model.rounding import rounded
from torchtitan_packing.model.transformers import lora, parts
from torchtitan_packing.model.transformers.config import on_meta, overridden, parse
from torchtitan_packing.model.transformers.described import Described
from torchtitan_packing.model.transformers.weights import sources, stored_form


def write_merged(spec: Described, weights: Mapping[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
    lm, _ = spec.adapted()
    read = partial(lora.merged_weight, lm, value_of=_reader(lm, weights))
    fields = spec.fields
    plain = on_meta(spec.config)
    may_untie = spec.lora and spec.lora.peft and parts.is_tied(plain)
    if may_untie and not torch.equal(*map(read, parts.token_tables(plain))):
        fields = overridden(fields, {"tie_word_embeddings": False})  # The adapter changed one of the two.
        plain = on_meta(parse(fields))
    for name, weight in plain.named_parameters():  # Buffers, such as a balancing bias, keep their dtype.
        weight.data = weight.data.to(torch.float32 if parts.stays_float32(plain, name, dtype) else dtype)
    base = None
    untrained = set()
    if spec.pretrained:
        base_plain, base = spec.base_model()
        untrained = set(base) - {key for source in sources(base_plain, base) for key in source.patterns}
    else:
        fields = _completed(fields, plain)
    layout, values = stored_form(plain, base.on_meta if base else {}, read)
    write_model(folder, fields, dtype, layout, values, base, untrained, spec.computed_in)
    for name, content in spec.processors.items():
        hf_files.write_json(folder / name, content)


def write_adapter(spec: Described, weights: Mapping[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
    lm, adapted = spec.adapted()
    value_of = _reader(lm, weights)
    adapted.peft_config["default"].base_model_name_or_path = spec.pretrained
    trained = {
        name: rounded(value_of(weight), dtype, spec.computed_in)
        for name, weight in adapted.named_parameters(remove_duplicate=False)
        if weight.requires_grad
    }
    tables = _own_tables(spec, adapted, value_of)
    adapted.save_pretrained(folder, state_dict=trained | tables, save_embedding_layers=bool(tables))
    (folder / "README.md").unlink(missing_ok=True)  # an empty form of a model card
    shutil.copymode(folder / hf_files.ADAPTER_CONFIG, folder / "adapter_model.safetensors")


def _own_tables(spec: Described, adapted: Any, value_of: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """The frozen embeddings and LM head, if the run took other ones from an adapter than the base model has."""
    if not (spec.lora and spec.lora.peft):
        return {}
    names = parts.token_tables(on_meta(spec.config))
    tables = {
        name: value_of(weight)
        for name, weight in adapted.named_parameters(remove_duplicate=False)
        if lora.plain_name(name.removeprefix("base_model.model.")) in names
    }
    with suppress(UserError):  # If the base model is gone, they may differ.
        stored = spec.stored_tables()
        if all(any(table.float().equal(other.float()) for other in stored) for table in tables.values()):
            return {}
    return tables


def _reader(lm: Any, weights: Mapping[str, Tensor]) -> Callable[[Tensor], Tensor]:
    """Returns a function from a tensor of the meta model `lm` to its values in a checkpoint's `weights`."""
    names = {tensor: f"lm.{name}" for name, tensor in reversed(lm.state_dict(keep_vars=True).items())}
    if unfit := set(names.values()) ^ set(weights):
        raise UserError(f"The checkpoint's weights do not fit the model: only one of them has {min(unfit)}.")
    return lambda tensor: weights[names[tensor]]


def _completed(fields: dict[str, Any], plain: Any) -> dict[str, Any]:
    """A config.json for an export with no base model: with its defaults, and with no layers that it lacks."""
    complete = json.loads(plain.config.to_json_string()) | fields | {"architectures": [type(plain).__name__]}
    text = plain.config.get_text_config().to_dict()
    multi_token = [key for key in text if re.fullmatch(r"num_(nextn_predict|mtp)_\w+|mtp_num_\w+", key)]
    return overridden(complete, dict.fromkeys(multi_token, 0))
