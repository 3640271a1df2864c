"""A tiny random model of any transformers type, for the zoo and for the tests.

A config's fields are shrunk by their names. Every kind of layer that the full model has is kept, and every
window, chunk or other threshold in tokens becomes `threshold`.
"""

import dataclasses
import re
from typing import Any

import torch
import transformers

from torchtitan_packing.model.transformers.anatomy import THRESHOLDS
from torchtitan_packing.model.transformers.config import is_multimodal

VOCAB_SIZE, POSITIONS = 256, 512
BOS, PAD, EOS = range(3)
_LAYERS = 4
_MOST_PARAMETERS = 30_000_000

# A field takes the value of the first pattern that is its whole name.
_SIZES = {
    r"(bos|cls|decoder_start)_token_id": BOS,
    r"pad_(token_id|index)": PAD,
    r"(eos|sep)_token_id": EOS,
    r".*vocab(_size.*)?": VOCAB_SIZE,
    r"max_(target_)?position.*s|n_positions|n_ctx|max_seq_len|context_length": POSITIONS,
    r"(num_hidden|n|num|(num_)?(en|de)coder)_layers?|num_blocks|depth": _LAYERS,
    r"first_k_dense_replace|num_dense_layers|.*layer_offset": 1,
    r"num_kv_shared_layers|max_window_layers|.*_period": 2,
    r".*(num|n|routed|local)_experts": 4,
    r"n_groups?|topk_group|.*_shared_experts": 1,
    r"num_experts_per_tok|moe_top_?k|moe_k|o_groups": 2,
    r"index(er)?_n_heads": 32,  # fewer leave many scores at exactly 0, and top-k breaks such ties at will
    r"mamba_(n|num)_heads|qk_.ope_head_dim|rotary_dim": 8,
    r"(.*_)?(n|num|attention)_(.*_)?heads?": 4,
    r".*head_dim|dim_head|kv_channels|.*rank|.*state_size|mamba_d_state|(mamba_)?chunk_size|.*block_size": 16,
    r".*hidden_size.*|d_model|d_latents|n_embd|.*emb(ed|edding)?_(dim|size)|dim": 64,
    r".*intermediate_size.*|.*ffn_dim|dff|dim_ff|d_inner|hidden_dim|mlp_dim|mamba_d_ssm": 128,
}


def _by_type(threshold: int) -> dict[str, dict[str, Any]]:
    """What a type's defaults leave out, or what the sizes above get wrong for it."""
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    indexer = {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_compress_ratio": 4,
    }
    return {
        "bamba": {"attn_layer_indices": [1, 3]},
        "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
        "deepseek_v2|dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
        "dory": {"n_input_layers": 1, "n_output_layers": 1},
        "esm": {"vocab_size": VOCAB_SIZE, "pad_token_id": PAD},
        "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
        "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
        "hunyuan_v1.*|ministral": {"head_dim": 16},
        "kolibri1_1": {"index_num_heads": 1},
        "lfm[23].*": {"layer_types": ["conv", "full_attention"] * 2},
        "longcat_flash": {"head_dim": 8, "zero_expert_num": 4},
        "mamba2": {"num_heads": 8},
        "minimax_m3_vl_text": {
            "layer_types": ["indexed_attention"] * _LAYERS,
            "index_n_heads": 4,
            "index_topk_blocks": max(threshold // 16, 2),
        },
        "nemotron|mimo_v2_flash": {"num_key_value_heads": 2},
        "phi3": {"original_max_position_embeddings": threshold, "rope_parameters": longrope},
        "qwen[23](_moe)?|smollm3": {"use_sliding_window": True},
        "qwen4_exp_text": indexer | {"indexer_budget": threshold},
        "reformer": {"axial_pos_embds": False, "lsh_attn_chunk_length": 64, "local_attn_chunk_length": 64},
        "xlstm": {"hidden_size": 128, "embedding_dim": 128},
        "xmod": {"default_language": "en_XX"},
        "zaya": {"num_experts_per_tok": 1},
    }


def tiny_config(model_type: str, threshold: int = 16, **overrides: Any) -> Any:
    return _shrunk(transformers.CONFIG_MAPPING[model_type], threshold, overrides)


def _shrunk(kind: Any, threshold: int, overrides: dict[str, Any]) -> Any:
    defaults, sizes = vars(kind()), {THRESHOLDS: threshold} | _SIZES
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        name, default = field.name, defaults.get(field.name)
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
        if isinstance(default, transformers.PreTrainedConfig):
            fields[name] = _shrunk(type(default), threshold, {})
        elif re.fullmatch(r"(?!.*mtp).*(layer_types|layers_block_type)", name) and default:
            kinds = list(dict.fromkeys(default))
            fields[name] = [kinds[layer % len(kinds)] for layer in range(_LAYERS)]
        elif size is not None and (
            name == "sliding_window" or (type(field.default) is int and field.default)
        ):
            fields[name] = size
    for pattern, special in _by_type(threshold).items():
        if re.fullmatch(pattern, kind.model_type):
            fields |= special
    return kind(**fields | overrides)


def tiny_model(
    model_type: str, threshold: int = 16, *, causal: bool = True, whole: bool = False, **overrides: Any
) -> Any:
    """In float32 and `eval()` mode. Its weights are large and none is zero, so that no leak can hide.

    `whole` gives a multimodal type with all its parts, as its checkpoints have them.
    """
    if hasattr(transformers.CONFIG_MAPPING[model_type], "is_decoder"):
        overrides = {"is_decoder": causal} | overrides
    config = tiny_config(model_type, threshold, **overrides)
    auto: Any = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    if whole and is_multimodal(config):
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError(f"The config of {model_type} does not shrink.")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += (0.1 * torch.randn(weight.shape)).to(weight)
    return model
