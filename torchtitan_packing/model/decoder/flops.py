"""The FLOPs that follow from a Decoder's shape and the documents in its rows."""

from collections import Counter

from torch import Tensor

from torchtitan_packing.model.decoder.config import DecoderConfig
from torchtitan_packing.segments.lengths import Segments


def matmul_parameters(config: DecoderConfig) -> int:
    """The weights that every token is multiplied by: all but the norms and the embedding lookup."""
    attention = 2 * (config.n_heads + config.kv_heads) * config.head_size
    return config.dim * (config.n_layers * (attention + 3 * config.ffn_dim) + config.vocab_size)


def attended_pairs(
    seq_lens: Tensor, window: int | None = None, chunk: int | None = None, shared_lens: Tensor | None = None
) -> int:
    """The number of (query, key) pairs that the causal mask of these segments allows."""
    segments = Segments.of(seq_lens, shared_lens)
    if segments.shared is None:
        return _pairs_in_documents(segments.lengths, window, chunk)
    whole = _pairs_in_documents(segments.shared + segments.lengths, window, chunk)
    return whole - _pairs_in_documents(segments.shared, window, chunk)


def _pairs_in_documents(lengths: Tensor, window: int | None, chunk: int | None) -> int:
    if chunk is not None:
        in_a_chunk = _pairs_in_documents(lengths.new_tensor(chunk), window, None)
        return int((lengths // chunk).sum()) * in_a_chunk + _pairs_in_documents(lengths % chunk, window, None)
    reach = lengths if window is None else lengths.clamp(max=window)
    return int((reach * (reach + 1) // 2 + (lengths - reach) * reach).sum())


def training_flops(config: DecoderConfig, seq_lens: Tensor, shared_lens: Tensor | None = None) -> float:
    """FLOPs of the forward and backward pass over these rows, padding included, recomputation not.

    A multiply-add is 2 FLOPs forward and 4 backward. A token takes one for each weight, and an allowed
    pair two for each channel of each head: its score, and its share of the value.
    """
    kinds = Counter(config.kind_of_layer)
    pairs = sum(
        layers * attended_pairs(seq_lens, *config.reach(kind), shared_lens) for kind, layers in kinds.items()
    )
    rows, length = Segments.of(seq_lens).shape
    return 6.0 * (rows * length * matmul_parameters(config) + 2 * config.n_heads * config.head_size * pairs)
