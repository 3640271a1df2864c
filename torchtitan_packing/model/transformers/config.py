"""From a config.json and `model.overrides` to a transformers config, and to the model that it describes."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import model_folder, read_json, write_json

CONFIG = "config.json"
_PROCESSORS = "*processor_config.json"
# Arguments of every config, which none has as attributes.
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def read_files(path: str) -> dict[str, dict[str, Any]]:
    """The config.json at a hub id, folder or file. Also the settings of any image or audio processor."""
    if Path(path).is_file():
        return {CONFIG: read_json(Path(path))}
    folder = model_folder(path, [CONFIG, _PROCESSORS])
    return {file.name: read_json(file) for file in [folder / CONFIG, *sorted(folder.glob(_PROCESSORS))]}


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """transformers and peft answer a bad setting with errors of any type."""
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


def parse(fields: dict[str, Any]) -> Any:
    """The config that transformers reads from a config.json of these fields. No code from the hub runs."""
    if fields.get("quantization_config"):
        raise UserError("The model's config.json has a quantization_config. Give unquantized weights.")
    with refusing("transformers cannot read the model's config"), tempfile.TemporaryDirectory() as folder:
        from transformers import CONFIG_MAPPING, AutoConfig

        if fields.get("model_type") not in CONFIG_MAPPING:
            raise UserError(
                f"The model's config.json has model_type = {fields.get('model_type')!r}, which this release "
                "of transformers lacks. Upgrade it, or register the model in experimental.custom_import."
            )
        write_json(Path(folder, CONFIG), fields)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def overridden(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A table changes only the keys that it has. A field of the language model needs no `text_config`."""
    config, fields = parse(fields), copy.deepcopy(fields)
    text = config.get_text_config()
    places = [(config, fields)]
    for name in config.sub_configs:
        if getattr(config, name) is text:
            places.insert(0, (text, fields.setdefault(name, {})))
    for key, value in overrides.items():
        found = [
            (table, owner.attribute_map.get(key, key))
            for owner, table in places
            if key in table or hasattr(owner, key) or key in _IMPLEMENTATIONS
        ]
        if not found:
            raise UserError(
                f"{key} is set under [model] or in model.overrides, but {type(config).__name__} has no such "
                "field. Use the names of the model's config.json."
            )
        for table, name in found:
            table[name] = _merged(table.get(name), value)
    return fields


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def is_multimodal(config: Any) -> bool:
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def language_model(config: Any) -> Any:
    """The model with its head and with every modality, in float32 on the default device."""
    import transformers

    name = f"model_type = {config.model_type!r}"
    multimodal = is_multimodal(config)
    if config.is_encoder_decoder or not (
        multimodal or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise UserError(f"The model has {name}, which is no causal language model of transformers.")
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    options = {}
    if config._attn_implementation is None and getattr(
        config.get_text_config(), "attn_logit_softcapping", None
    ):
        options["attn_implementation"] = "eager"  # The default, sdpa, leaves the cap out.
    with refusing(f"transformers cannot build the model of {name}"):
        return auto.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False, **options
        )
