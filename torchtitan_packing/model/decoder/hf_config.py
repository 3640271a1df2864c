"""Translating between a DecoderConfig and the config.json of transformers."""

from typing import Any

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.config import DecoderConfig, LayerKind, RoPEScalingArgs

# Model types whose blocks are Llama's, and the class that transformers builds for each.
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
}
_REQUIRED = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
}
_SCALING = {
    "scaling_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
}
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_LAYER_TYPES: dict[str, LayerKind] = {"full_attention": "full", "sliding_attention": "sliding"}


class BeyondDecoder(UserError):
    """A pretrained model has something that the Decoder lacks."""


def from_hf_config(hf: dict[str, Any], source: str) -> DecoderConfig:
    """The Decoder that computes what `hf` describes. Anything that it lacks is refused by name."""

    def refuse(what: str) -> UserError:
        return BeyondDecoder(f"{source} has {what}, which the Decoder lacks.")

    model_type = hf.get("model_type")
    classes = hf.get("architectures") or []
    if model_type not in _ARCHITECTURES or not set(classes) <= set(_ARCHITECTURES.values()):
        raise refuse(f"the architecture {classes} (model_type {model_type!r})")
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    for key, value in {**_FIXED, "quantization_config": None, "partial_rotary_factor": 1}.items():
        found = rope.get(key, hf.get(key))
        if found not in (None, value):
            raise refuse(f"{key} = {found!r}")
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3") or any(isinstance(value, dict) for value in rope.values()):
        raise refuse(f"the RoPE scaling {rope}")

    # An absent key has the default of its class in transformers.
    llama = model_type == "llama"
    window = None if llama else hf.get("sliding_window", 4096)
    layer_types = (window and hf.get("layer_types")) or ["sliding_attention" if window else "full_attention"]
    if not set(layer_types) <= set(_LAYER_TYPES):
        raise refuse(f"layer_types = {layer_types}")
    kinds = tuple(_LAYER_TYPES[name] for name in layer_types)
    try:
        shape = {ours: hf[theirs] for ours, theirs in _REQUIRED.items()}
        scaling = {ours: rope[theirs] for ours, theirs in _SCALING.items() if rope_type == "llama3"}
    except KeyError as error:
        raise UserError(f"{source} lacks the key {error}.") from None
    for ours, value in shape.items():
        if not isinstance(value, int):
            raise UserError(f"{source} has {_REQUIRED[ours]} = {value!r}, where an integer belongs.")
    return DecoderConfig(
        **shape,
        n_kv_heads=hf.get("num_key_value_heads", None if llama else 8),
        head_dim=hf.get("head_dim"),
        norm_eps=hf.get("rms_norm_eps", 1e-6),
        rope_theta=float(rope.get("rope_theta", hf.get("rope_theta", 10000.0))),
        rope_scaling_args=RoPEScalingArgs(**scaling) if scaling else None,
        max_seq_len=hf.get("max_position_embeddings", 2048 if llama else 131072),
        enable_weight_tying=bool(hf.get("tie_word_embeddings")),
        layer_kinds=kinds,
        sliding_window=window if "sliding" in kinds else None,
    )


def changed_hf_config(base: dict[str, Any], config: DecoderConfig, context_length: int) -> dict[str, Any]:
    """The `base` model's config.json, changed only where `config` computes something else."""
    before = from_hf_config(base, "The base model")
    old = to_hf_config(before, before.max_seq_len)
    new = to_hf_config(config, context_length)
    changes = {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
    if changes.keys() & {"rope_theta", "rope_scaling"}:
        base = {key: value for key, value in base.items() if key != "rope_parameters"}
        changes |= {"rope_theta": new["rope_theta"], "rope_scaling": new["rope_scaling"]}
    return base | changes


def to_hf_config(config: DecoderConfig, context_length: int) -> dict[str, Any]:
    """The config.json of the transformers model that computes what this Decoder does."""
    kinds = config.kind_of_layer
    if "chunked" in kinds:
        raise UserError(
            f"model.layer_kinds = {list(config.layer_kinds)} cannot be exported: no Llama-family "
            "model in transformers has chunked layers."
        )
    model_type = "llama" if "sliding" not in kinds else "ministral" if "full" in kinds else "mistral"
    hf: dict[str, Any] = {
        "architectures": [_ARCHITECTURES[model_type]],
        "model_type": model_type,
        **{theirs: getattr(config, ours) for ours, theirs in _REQUIRED.items()},
        **_FIXED,
        "intermediate_size": config.ffn_dim,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "rms_norm_eps": config.norm_eps,
        "max_position_embeddings": context_length,
        "tie_word_embeddings": config.enable_weight_tying,
        # The spelling of transformers 4, which version 5 and inference engines read as well.
        "rope_theta": float(config.rope_theta),
        "rope_scaling": None,
    }
    if config.rope_scaling_args is not None:
        scaling = _within(config.rope_scaling_args, context_length)
        values = {theirs: getattr(scaling, ours) for ours, theirs in _SCALING.items()}
        hf["rope_scaling"] = {"rope_type": "llama3", **values}
    if model_type != "llama":
        hf["sliding_window"] = config.sliding_window
    if model_type == "ministral":
        hf["layer_types"] = [f"{kind}_attention" for kind in kinds]
    return hf


def _within(scaling: RoPEScalingArgs, context_length: int) -> RoPEScalingArgs:
    """Restates `scaling` for an original context below `context_length`, as transformers warns otherwise.

    The frequencies stay the same: they depend only on the ratios of that context to the two factors.
    """
    if scaling.original_max_position_embeddings < context_length:
        return scaling
    original = max(context_length // 2, 1)
    ratio = original / scaling.original_max_position_embeddings
    low = scaling.low_freq_factor * ratio
    high = scaling.high_freq_factor * ratio
    return RoPEScalingArgs(scaling.scaling_factor, low, high, original)
