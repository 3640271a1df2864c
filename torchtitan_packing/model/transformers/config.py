"""From a config.json and `model.overrides` to a transformers config, and to the model that it describes."""

import copy
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import CONFIG, model_folder, read_json, refusing, write_json
from torchtitan_packing.model.quantized import quantization_of, unquantized
from torchtitan_packing.model.transformers.experts import allow_any_width, make_biases_buffers

_PROCESSORS = "*processor_config.json"
# Arguments of every config, which none has as attributes.
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
# transformers 5 holds all of RoPE in `rope_parameters`. Version 4 has these beside `rope_scaling`.
_ROPE_NUMBERS = ("rope_theta", "partial_rotary_factor")


def read_files(path: str) -> dict[str, dict[str, Any]]:
    """Reads the config.json at a hub id, folder or file, and the settings of any image or audio processor.

    The config of a quantized release becomes that of its unpacked weights.
    """
    if Path(path).is_file():
        files = {CONFIG: read_json(Path(path))}
    else:
        folder = model_folder(path)
        files = {file.name: read_json(file) for file in [folder / CONFIG, *sorted(folder.glob(_PROCESSORS))]}
    if quantization_of(files[CONFIG], path):
        files[CONFIG] = unquantized(files[CONFIG])
    return files


def parse(fields: dict[str, Any]) -> Any:
    """The config that transformers reads from a config.json of these fields. No code from the hub runs."""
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
    """Returns the `fields` of a config.json with `overrides` applied, in the spelling that the file uses.

    A table changes only the keys that it has. A field of the language model needs no `text_config`.
    """
    config = parse(fields)
    fields = copy.deepcopy(fields)
    overrides = dict(overrides)
    text = config.get_text_config()
    nested = [fields[name] for name in config.sub_configs if getattr(config, name) is text and name in fields]
    places = [(text, nested[0] if nested else fields), (config, fields)]
    if rope := _pop_rope_change(overrides, text):
        _set_rope(places[0][1], text.rope_parameters, rope)
    for key, value in overrides.items():
        found = [
            (o, table) for o, table in places if key in table or hasattr(o, key) or key in _IMPLEMENTATIONS
        ]
        if not found:
            raise UserError(
                f"{key} is set under [model] or in model.overrides, but {type(config).__name__} has no such "
                "field. Use the names of the model's config.json."
            )
        for owner, table in found:
            alias = owner.attribute_map.get
            for name in [name for name in table if alias(name, name) == alias(key, key)] or [alias(key, key)]:
                table[name] = _merged(table.get(name), value)
    result = parse(fields).get_text_config()
    for key, value in (overrides | {"rope_parameters": rope} if rope else overrides).items():
        before = getattr(text, key, value)
        after = getattr(result, key, value)
        unchanged = after == before and isinstance(after, int | float | dict | None)
        if unchanged and _merged(after, value) != after:
            raise UserError(f"model.overrides sets {key} = {value!r}, but the model keeps it at {after!r}.")
    return fields


def _pop_rope_change(overrides: dict[str, Any], config: Any) -> dict[str, Any]:
    """Takes RoPE's settings out of `overrides`, in any spelling, and returns them as `rope_parameters`."""
    if not (current := getattr(config, "rope_parameters", None)):
        return {}
    change = {key: overrides.pop(key) for key in _ROPE_NUMBERS if key in overrides}
    for key in ("rope_scaling", "rope_parameters"):
        change |= overrides.pop(key) if isinstance(overrides.get(key), dict) else {}
    if "type" in change:
        change["rope_type"] = change.pop("type")
    # Where each type of layer has its own RoPE, the older spelling means that of full attention.
    if "full_attention" in current and change.keys() - current:
        return {"full_attention": change}
    return change


def _set_rope(table: dict[str, Any], current: dict[str, Any], change: dict[str, Any]) -> None:
    """Writes `change` into a config.json's `table`, whose `rope_parameters` transformers reads as `current`."""
    if table.get("rope_parameters"):
        table["rope_parameters"] = _merged(table["rope_parameters"], change)
    older = table.get("rope_scaling") or not table.get("rope_parameters")
    for name, value in change.items():
        scaling = table.get("rope_scaling") or {}
        if isinstance(value, dict):
            if older:
                _set_rope(table, current.get(name, {}), value)
        elif name in _ROPE_NUMBERS and name not in scaling:
            # Some families have names of their own, such as rotary_emb_base. Their values give them away.
            old = current.get(name, "unset")
            keys = [key for key in table if re.search("rope|rotary", key) and table[key] == old]
            table |= dict.fromkeys(keys or ([name] if older else []), value)
        elif older:
            also = {"type": value} if name == "rope_type" and "type" in scaling else {}
            table["rope_scaling"] = scaling | {name: value} | also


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
    has_lm_head = multimodal or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder or not has_lm_head:
        raise UserError(f"The model has {name}, which is no causal language model of transformers.")
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    options = {}
    caps_scores = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    if config._attn_implementation is None and caps_scores:
        options["attn_implementation"] = "eager"  # The default, sdpa, leaves the cap out.
    with refusing(f"transformers cannot build the model of {name}"):
        lm = auto.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False, **options)
    allow_any_width(lm)
    return lm


def on_meta(config: Any) -> Any:
    with torch.device("meta"):
        lm = language_model(config)
    make_biases_buffers(lm)
    return lm
