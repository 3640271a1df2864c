"""The parts of a transformers model that are sharded, checkpointed and frozen. No weight is needed."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

from torch import nn

from torchtitan_packing.model.transformers import anatomy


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


def freeze_what_text_does_not_train(lm: Any) -> None:
    """Weight decay would wear down a weight that gets no gradient."""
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
