"""The named models of `model.flavor`."""

from dataclasses import replace

from torchtitan_packing.model.decoder.config import DecoderConfig, RoPEScalingArgs

_LLAMA3 = DecoderConfig(rope_theta=500000.0, rope_scaling_args=RoPEScalingArgs())
_TINY = replace(_LLAMA3, dim=64, n_layers=2, n_heads=4, n_kv_heads=2, vocab_size=2048, multiple_of=32)
_DEBUG = replace(_LLAMA3, dim=256, n_layers=6, n_heads=16, vocab_size=2048)
_8B = replace(_LLAMA3, n_kv_heads=8, ffn_dim_multiplier=1.3, multiple_of=1024)

FLAVORS: dict[str, DecoderConfig] = {
    "tiny": _TINY,
    "tiny_mixed": replace(
        _TINY, n_layers=3, layer_kinds=("full", "sliding", "chunked"), sliding_window=16, attention_chunk=32
    ),
    "debugmodel": _DEBUG,
    "debugmodel_flex_attn": replace(_DEBUG, attn_type="flex"),
    "debugmodel_varlen_attn": replace(_DEBUG, attn_type="varlen"),
    # The shape of Llama 3.2 1B.
    "1B": replace(
        _8B,
        dim=2048,
        n_layers=16,
        ffn_dim_multiplier=1.5,
        enable_weight_tying=True,
        rope_scaling_args=RoPEScalingArgs(scaling_factor=32.0),
    ),
    "8B": _8B,
    "8B_flex": replace(_8B, attn_type="flex"),
    "8B_varlen": replace(_8B, attn_type="varlen"),
    "70B": replace(_8B, dim=8192, n_layers=80, n_heads=64, multiple_of=4096),
    "405B": replace(_8B, dim=16384, n_layers=126, n_heads=128, ffn_dim_multiplier=1.2, multiple_of=4096),
}
