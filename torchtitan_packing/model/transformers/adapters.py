"""What a peft adapter can say: the options that training honours, and the changes that no adapter holds."""

import json
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import ADAPTER_CONFIG, refusing

# Each of these is tested against peft, or has no effect once the adapter's weights are loaded.
_HONOURED = """
    peft_type peft_version auto_mapping base_model_name_or_path inference_mode runtime_config
    r lora_alpha lora_dropout use_rslora use_dora use_bdlora rank_pattern alpha_pattern bias lora_bias
    target_modules target_parameters exclude_modules layers_to_transform layers_pattern fan_in_fan_out
    modules_to_save trainable_token_indices ensure_weight_tying
    loftq_config eva_config corda_config astra_config lora_ga_config
""".split()  # noqa: SIM905
_HONOURED_VALUES: dict[str, list[Any]] = {
    "task_type": ["CAUSAL_LM"],
    "revision": ["main"],
    # The other initialisations, such as PiSSA's, alter the base weights or freeze a part of the adapter.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal", "nora"],
}
# Fields of a config.json with no effect on the logits at inference. A larger vocabulary comes with its rows.
_WITHOUT_EFFECT = re.compile(
    r"vocab_size.*|tie_word_embeddings|use_cache|(torch_)?dtype|quantization_config|initializer_range"
    r"|.*_implementation|.*drop(out)?(_rate|_prob)?|.*_token_id|output_router_logits|.*_loss_.*"
)


def check_adapter(config: dict[str, Any], path: str) -> None:
    """Refuses an adapter_config.json that says more than training honours. A new option of peft does."""
    if config.get("peft_type") != "LORA":
        raise _refusal(path, "peft_type", config.get("peft_type"))
    with refusing(f"peft cannot read the adapter at {path}"):
        from peft import LoraConfig

    defaults = {field.name: field.default for field in fields(LoraConfig)}
    for key, value in config.items():
        accepted = [defaults.get(key), None, *_HONOURED_VALUES.get(key, [False, {}, []])]
        if key not in _HONOURED and value not in accepted:
            raise _refusal(path, key, value)


def _refusal(path: str, key: str, value: Any) -> UserError:
    return UserError(
        f"The {ADAPTER_CONFIG} of {path} has {key} = {json.dumps(value)}, which training does not honour. "
        "Merge the adapter with peft, and start from the merged model."
    )


def beyond_adapter(base: dict[str, Any], trained: dict[str, Any]) -> Iterator[str]:
    """Yields the fields in which the config of a run makes another model than the config of its base model."""
    # These kinds of RoPE may take their scale from the context length.
    scales_by_length = re.search("dynamic|yarn|longrope", json.dumps(base))
    for key in sorted(base | trained):
        before = base.get(key)
        after = trained.get(key)
        is_only_a_limit = key == "max_position_embeddings" and not scales_by_length
        if before == after or is_only_a_limit or _WITHOUT_EFFECT.fullmatch(key):
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            yield from (f"{key}.{inner}" for inner in beyond_adapter(before, after))
        else:
            yield key
