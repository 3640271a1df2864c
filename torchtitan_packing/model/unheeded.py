"""Refusing a pretrained model whose config or tensors say more than the model that is built would heed.

`from_pretrained` builds by `model_type` alone, and passes over other classes, keys and tensors.
"""

import logging
import re
from collections.abc import Collection, Iterable
from typing import Any

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import CONFIG, StoredTensors

logger = logging.getLogger(__name__)

# The types that other families are converted to, or that they extend with code of their own.
_COMMON_TYPES = ("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
# Keys of other families that those types do not read, each with its value that changes nothing.
# What has weights, such as a bias or a norm, shows in the stored tensors.
_FOREIGN_KEYS: dict[str, Any] = {
    "partial_rotary_factor": 1,
    "rotary_pct": 1,
    "rope_ratio": 1,
    "rope_interleaved": False,
    "rope_traditional": False,
    "alibi": False,
    "use_alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "query_pre_attn_scalar": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "scale_emb": 1,
    "residual_multiplier": 1,
    "scale_depth": None,
    "use_parallel_residual": False,
    "logit_scale": 1,
    "logits_scaling": 1,
    "final_logit_softcapping": None,
}
# Tables and masks that follow from the config, which older code stored. Transformer Engine adds the last.
_DERIVED = (
    r"inv_freq$|\.(cos|sin)_cached$|\.(attn|attention)\.bias$|\.masked_bias$|\.causal_mask$|\.position_ids$"
    r"|\._extra_state$"
)


def check_config(fields: dict[str, Any], built: str | None, source: object) -> None:
    """Refuses the `fields` of a config.json unless they describe a causal model of the class `built`.

    With no class, only the other keys are checked.
    """
    if built:
        _check_classes(fields, built, source)
    for key, values in ("is_causal", [False]), ("use_bidirectional_attention", [True, "all"]):
        if fields.get(key) in values:
            raise UserError(
                f"{source} has {key} = {fields[key]!r}, so a token sees those after it, as in an embedding "
                "model. The trainer predicts the next token. Give a causal language model."
            )
    for table in fields, fields.get("text_config") or {}:
        if ignored := _ignored_keys(table):
            found = ", ".join(f"{key} = {value!r}" for key, value in ignored.items())
            raise UserError(
                f"{source} has {found}, which a model of model_type = {table['model_type']!r} ignores. Convert "
                f"the model to a type that has this. If its weights do not need it, remove it from {CONFIG}."
            )


def _check_classes(fields: dict[str, Any], built: str, source: object) -> None:
    named = {f"architectures = [{name!r}]": name for name in fields.get("architectures") or ()}
    code = fields.get("auto_map") or {}
    autos = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")
    if own := next((code[auto] for auto in autos if auto in code), None):
        named[f"{own!r} in its auto_map"] = str(own).rpartition(".")[2]
    # transformers runs some types on the class of another, such as InternLM3 on Llama's.
    families = (_family(built), _family(fields["model_type"]))
    for where, name in named.items():
        if _family(name) not in families:
            raise UserError(
                f"{source} has {where}, but its model_type = {fields.get('model_type')!r} builds {built}, which "
                "is another model. Code from a model's folder is never run. Give a causal language model, or "
                "register this one in experimental.custom_import. To train these weights as that class all "
                f"""the same, set model.overrides = {{architectures = ["{built}"]}}."""
            )


def _family(class_name: str) -> str:
    """What a language model's class has in common with its backbone's, and with its other spellings."""
    name = class_name.removeprefix("FSDP").replace("_", "").lower()
    name = re.sub(r"(text)?(forcausallm|forconditionalgeneration|(lmhead|doubleheads)?model)$", "", name)
    return "llama" if name in ("mistral", "ministral") else name  # The config tells them apart.


def _ignored_keys(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("model_type") not in _COMMON_TYPES:
        return {}
    values = fields | (fields.get("rope_scaling") or fields.get("rope_parameters") or {})
    ignored = {key: values[key] for key, idle in _FOREIGN_KEYS.items() if values.get(key) not in (None, idle)}
    window = fields.get("use_sliding_window", True) and fields.get("sliding_window")
    if (
        fields["model_type"] == "llama"
        and window
        and 0 < window < fields.get("max_position_embeddings", 2048)
    ):
        ignored["sliding_window"] = window
    return ignored


def check_tensors(
    stored: StoredTensors, placed: Collection[str], source: object, needless: Iterable[str] = ()
) -> None:
    """Refuses a stored tensor that has no place in a layer that the model has.

    `placed` are the keys that the model takes. `needless` are patterns of keys that it is known to do without.
    Other layers, such as a value head or those of multi-token prediction, change none of its results.
    """
    layers = set(map(_layer_of, placed))
    harmless = re.compile("|".join([_DERIVED, *needless]))
    strays = [key for key in sorted(stored.keys() - placed) if _layer_of(key) in layers]
    strays = [key for key in strays if not harmless.search(key)]
    strays = [key for key in strays if not key.endswith(".bias") or stored[key].any()]
    if strays:
        kinds = {re.sub(r"\.\d+\.", ".", key): key for key in reversed(strays)}
        raise UserError(
            f"{source} stores {len(strays)} tensors of layers that the model has, which it would compute "
            f"without: {', '.join(sorted(kinds.values())[:4])}. Correct its {CONFIG}, so that model_type "
            "and keys such as attention_bias describe these weights. If they are leftovers, remove them."
        )


def log_unused(stored: StoredTensors, used: Iterable[str]) -> None:
    if unused := stored.keys() - used:
        logger.info("The model has no place for %d stored tensors, such as %s.", len(unused), min(unused))


def _layer_of(key: str) -> str:
    """The numbered block that holds the tensor `key`, or else its own module."""
    block = re.match(r".*?\.\d+(?=\.)", key)
    return (block[0] if block else key.rpartition(".")[0]).removeprefix("model.")
