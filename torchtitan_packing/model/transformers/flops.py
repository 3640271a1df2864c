"""The FLOPs of a transformers model, from its modules and its config."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torchtitan_packing.model.decoder.flops import attended_pairs
from torchtitan_packing.model.transformers import anatomy, parts
from torchtitan_packing.segments.lengths import Segments


@dataclass(frozen=True)
class Cost:
    """Of the forward and backward pass. The scan of a recurrent layer is left out, and recomputation too."""

    per_token: float
    per_pair: Counter[tuple[int | None, int | None]]
    """Of a query and a key that it sees, summed over the layers of each (window, chunk)."""

    def of(self, seq_lens: Tensor) -> float:
        attention = sum(cost * attended_pairs(seq_lens, *reach) for reach, cost in self.per_pair.items())
        return self.per_token * int(Segments.of(seq_lens).lengths.sum()) + attention


def measure_cost(lm: Any) -> Cost:
    """A multiply-add is 2 FLOPs forward, 2 for the input's gradient, and 2 for that of a weight that trains."""
    config, per_token = lm.config.get_text_config(), 0.0
    layers = dict(anatomy.stack_of(lm).named_modules())
    for name, module in dict.fromkeys([*layers.items(), ("", lm.get_output_embeddings())]):
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            if weight.ndim > 1:
                per_token += (
                    (6 if weight.requires_grad else 4) * weight.numel() * _share(name, weight, config)
                )

    per_pair: Counter[tuple[int | None, int | None]] = Counter()
    blocks = parts.blocks(lm)
    window, chunk = getattr(config, "sliding_window", None), getattr(config, "attention_chunk_size", None)
    for block, kind in zip(blocks, getattr(config, "layer_types", None) or ["sliding"] * len(blocks)):
        if kind != "linear_attention" and any(map(anatomy.is_attention, block.modules())):
            reach = (window or None if "sliding" in kind else None, chunk if "chunked" in kind else None)
            per_pair[reach] += 6 * _channels(config)
    return Cost(per_token, per_pair)


def _share(name: str, weight: Tensor, config: Any) -> float:
    """The part of a weight that one token meets: of a stack of experts, those that it is routed to."""
    chosen = getattr(config, "num_experts_per_tok", None)
    return chosen / len(weight) if isinstance(chosen, int) and weight.ndim == 3 and "expert" in name else 1.0


def _channels(config: Any) -> int:
    """The multiply-adds of one pair: its score, and its share of the value."""
    # Sizes that differ by layer cannot be read from the config as one number.
    sizes = {key: value for key, value in config.to_dict().items() if isinstance(value, int)}
    heads = sizes.get(config.attribute_map.get("num_attention_heads", "num_attention_heads"), 1)
    key = sizes.get("qk_head_dim") or sizes.get("head_dim") or config.hidden_size // heads
    return heads * (key + sizes.get("v_head_dim", key))
