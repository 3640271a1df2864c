"""The shape of a Decoder, and the named sizes of `model.flavor`."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from torchtitan_packing.errors import UserError

AttnType = Literal["auto", "sdpa", "flex", "varlen"]
LayerKind = Literal["full", "sliding", "chunked"]


@dataclass(frozen=True)
class RoPEScalingArgs:
    """Llama 3.1's stretching of the slow rotary frequencies, with its values as the defaults."""

    scaling_factor: float = 8.0
    """How much the slowest frequencies are slowed down."""

    low_freq_factor: float = 1.0
    """A frequency that turns fewer times than this over the original context is scaled in full."""

    high_freq_factor: float = 4.0
    """A frequency that turns more times than this over the original context is left as it is."""

    original_max_position_embeddings: int = 8192
    """The context length before scaling."""

    def __post_init__(self) -> None:
        positive = self.scaling_factor > 0 and self.original_max_position_embeddings > 0
        if not (positive and 0 < self.low_freq_factor < self.high_freq_factor):
            raise UserError(
                "model.rope_scaling_args needs positive values, with low_freq_factor below "
                f"high_freq_factor, but is {self}."
            )


@dataclass(frozen=True)
class DecoderConfig:
    """A Llama 3 model. Fields that torchtitan has keep its names and defaults, bar RoPE scaling."""

    dim: int = 4096
    """Width of the residual stream."""

    n_layers: int = 32
    """Number of transformer blocks."""

    n_heads: int = 32
    """Number of query heads."""

    n_kv_heads: int | None = None
    """Number of key and value heads, which must divide n_heads. Unset, it is n_heads."""

    head_dim: int | None = None
    """Width of a head. Unset, it is dim / n_heads."""

    vocab_size: int = 128256
    """Number of token ids."""

    multiple_of: int = 256
    """The feed-forward width is rounded up to a multiple of this."""

    ffn_dim_multiplier: float | None = None
    """Scales the feed-forward width, which is 8/3 of dim before rounding."""

    hidden_dim: int | None = None
    """The exact feed-forward width. It overrides multiple_of and ffn_dim_multiplier."""

    norm_eps: float = 1e-5
    """Epsilon of every RMSNorm."""

    rope_theta: float = 10000.0
    """Base of the rotary frequencies."""

    rope_scaling_args: RoPEScalingArgs | None = None
    """Llama 3.1's RoPE scaling. The flavors have it; a bare DecoderConfig has none."""

    max_seq_len: int = 131072
    """The longest row that the model may be trained on."""

    depth_init: bool = True
    """Shrink a block's initial output weights by its own depth. Otherwise by n_layers."""

    enable_weight_tying: bool = False
    """Use the embedding matrix as the LM head too."""

    attn_type: AttnType = "auto"
    """The attention backend. auto is varlen, or flex on CUDA where FlashAttention cannot run."""

    layer_kinds: tuple[LayerKind, ...] = ("full",)
    """The attention of each layer, as a pattern that repeats: full, sliding or chunked."""

    sliding_window: int | None = None
    """In a sliding layer, a token sees itself and the sliding_window - 1 tokens before it."""

    attention_chunk: int | None = None
    """In a chunked layer, attention stays inside chunks of this size, counted from a document's start."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer_kinds", tuple(self.layer_kinds))
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not isinstance(value, bool) and not value > 0:
                raise UserError(f"model.{name} must be positive, not {value}.")
        if self.attn_type not in get_args(AttnType):
            raise UserError(f"model.attn_type must be one of {get_args(AttnType)}, not {self.attn_type!r}.")
        self._check_heads()
        self._check_layer_kinds()

    def _check_heads(self) -> None:
        if self.head_dim is None and self.dim % self.n_heads:
            raise UserError(
                f"model.n_heads = {self.n_heads} does not divide model.dim = {self.dim}. "
                "Change one of them, or set model.head_dim."
            )
        if self.n_heads % self.kv_heads:
            raise UserError(f"model.n_kv_heads = {self.kv_heads} must divide model.n_heads = {self.n_heads}.")
        if self.head_size % 2:
            raise UserError(
                f"RoPE needs heads of even width, but model.head_dim (or model.dim / model.n_heads) "
                f"is {self.head_size}."
            )

    def _check_layer_kinds(self) -> None:
        if not self.layer_kinds or not set(self.layer_kinds) <= set(get_args(LayerKind)):
            raise UserError(
                f"model.layer_kinds must list some of {get_args(LayerKind)}, not {list(self.layer_kinds)}."
            )
        for kind, name in (("sliding", "sliding_window"), ("chunked", "attention_chunk")):
            size = getattr(self, name)
            if kind in self.layer_kinds and size is None:
                raise UserError(f"model.layer_kinds has a {kind} layer, so model.{name} must be set.")
            if size is not None and set(self.layer_kinds) == {"full"}:
                raise UserError(f"model.{name} = {size} has no effect: add {kind!r} to model.layer_kinds.")

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    @property
    def ffn_dim(self) -> int:
        if self.hidden_dim is not None:
            return self.hidden_dim
        width = int((self.ffn_dim_multiplier or 1) * (8 * self.dim // 3))
        return width + -width % self.multiple_of

    @property
    def kind_of_layer(self) -> list[LayerKind]:
        """The pattern of `layer_kinds` written out for all layers."""
        return [self.layer_kinds[i % len(self.layer_kinds)] for i in range(self.n_layers)]

    def reach(self, kind: LayerKind) -> tuple[int | None, int | None]:
        """The `(window, chunk)` that limit attention in a layer of this kind."""
        return (
            self.sliding_window if kind == "sliding" else None,
            self.attention_chunk if kind == "chunked" else None,
        )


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
