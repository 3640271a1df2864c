"""The parts of a transformers model that are sharded, checkpointed and frozen, and their FLOPs."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_packing.model.decoder.flops import attended_pairs
from torchtitan_packing.model.transformers import anatomy
from torchtitan_packing.segments.lengths import Segments


def _outermost(module: nn.Module, wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if wanted(child) else _outermost(child, wanted)


def blocks(lm: Any) -> list[nn.Module]:
    """The repeated layers of the language model."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    def is_block(module: nn.Module) -> bool:
        named = type(module).__name__.removeprefix("FSDP") in (lm._no_split_modules or ())
        return named or isinstance(module, GradientCheckpointingLayer)

    stack = anatomy.stack_of(lm)
    lists: Iterator[Any] = _outermost(stack, lambda module: isinstance(module, nn.ModuleList))
    found = list(dict.fromkeys(_outermost(stack, is_block)))
    return found or max(map(list, lists), key=len, default=[])


def towers(lm: Any) -> list[nn.Module]:
    """The encoders of images or sound, which text never reaches."""
    from transformers import PreTrainedModel

    stack = anatomy.stack_of(lm)
    text = {*stack.modules(), *(module for module in lm.modules() if stack in module.modules())}
    return list(_outermost(lm, lambda module: isinstance(module, PreTrainedModel) and module not in text))


def units(lm: Any) -> list[nn.Module]:
    """The modules whose weights can be gathered on their own: those that share none with another."""
    uses = Counter(weight for _, weight in lm.named_parameters(remove_duplicate=False))
    inner = [*blocks(lm), *towers(lm)]
    return [module for module in inner if all(uses[weight] == 1 for weight in module.parameters())]


def stays_float32(lm: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether `from_pretrained` keeps the weight `name` in float32 in a model of `dtype`."""
    patterns = [*(lm._keep_in_fp32_modules_strict or ())]
    patterns += (lm._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    # peft inserts this into the names of the layers that it wraps.
    own_name = name.replace(".base_layer", "")
    return any(re.search(pattern, own_name) for pattern in patterns)


def freeze_what_text_does_not_train(lm: Any) -> None:
    """Freezes the weights that text gives no gradient, which weight decay would otherwise shrink."""
    if lm.config.get_text_config() is not lm.config:
        text = {*anatomy.stack_of(lm).parameters(), *lm.get_output_embeddings().parameters()}
        for weight in set(lm.parameters()) - text:
            weight.requires_grad_(False)
    for module in lm.modules():
        if type(module).__name__.endswith("Indexer"):  # It only chooses keys for sparse attention.
            module.requires_grad_(False)


def kinds_of_block(lm: Any) -> list[tuple[Any, ...]]:
    """For each block, what decides the code that it runs: its modules, and its entry in `layer_types`."""
    layer_types = getattr(lm.config.get_text_config(), "layer_types", None) or repeat(None)
    return [
        (kind, *((name, type(module)) for name, module in block.named_modules()))
        for block, kind in zip(blocks(lm), layer_types)
    ]


@dataclass(frozen=True)
class Cost:
    """FLOPs of the forward and backward pass. Recurrent scans and recomputation are left out."""

    per_token: float
    per_pair: Counter[tuple[int | None, int | None]]
    """FLOPs for a query and a key that it sees, summed over the layers of each (window, chunk)."""

    def of(self, seq_lens: Tensor, shared_lens: Tensor | None = None) -> float:
        attention = sum(
            cost * attended_pairs(seq_lens, *reach, shared_lens=shared_lens)
            for reach, cost in self.per_pair.items()
        )
        return self.per_token * int(Segments.of(seq_lens).lengths.sum()) + attention


def measure_cost(lm: Any) -> Cost:
    """A multiply-add is 2 FLOPs forward, 2 for the input's gradient, and 2 for that of a weight that trains."""
    config = lm.config.get_text_config()
    per_token = 0.0
    layers = dict(anatomy.stack_of(lm).named_modules())
    for name, module in dict.fromkeys([*layers.items(), ("", lm.get_output_embeddings())]):
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            if weight.ndim > 1:
                flops = 6 if weight.requires_grad else 4
                per_token += flops * weight.numel() * _share(name, weight, config)

    per_pair: Counter[tuple[int | None, int | None]] = Counter()
    window = getattr(config, "sliding_window", None)
    chunk = getattr(config, "attention_chunk_size", None)
    for block, kind in zip(blocks(lm), getattr(config, "layer_types", None) or repeat("sliding")):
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


def token_tables(plain: Any) -> list[str]:
    """The names of the embedding matrix and of the LM head's."""
    names = {module: f"{name}.weight" for name, module in plain.named_modules()}
    return [names[plain.get_input_embeddings()], names[plain.get_output_embeddings()]]


def is_tied(plain: Any) -> bool:
    return plain.get_input_embeddings().weight is plain.get_output_embeddings().weight
