"""Find out, on the real model, whether a collator's document boundaries are honoured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtitan_packing.errors import UserError
from torchtitan_packing.hf.collators import PackedMLMCollator, longest_document


def check_isolation(model: Any, collator: Callable[[Any], dict[str, Any]]) -> None:
    """Raise `UserError` unless a document that `collator` packs gives the logits that it gives alone.

    Call it on the device, dtype and attention implementation of the run, before the model is sharded. It
    leaves weights, gradients and random state as they were.
    """
    import transformers

    if isinstance(collator, PackedMLMCollator) and collator.mode == "unpad":
        return  # each document has a row to itself
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            fault = _fault(model.eval(), collator)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        fault = f"it fails on a packed batch with {type(error).__name__}: {error}"
    finally:
        for module, training in modes.items():
            module.training = training
    if fault:
        raise UserError(
            f"{type(model).__name__} with {model.config._attn_implementation} attention in transformers "
            f"{transformers.__version__} does not keep packed documents apart: {fault}. "
            "Try another attention implementation or transformers version, or train without packing."
        )


def _fault(model: Any, collator: Callable[[Any], dict[str, Any]]) -> str | None:
    # Two rows of different layouts. The document under test lies between two others, and is longer than
    # ModernBERT's local window where the model allows it.
    width = min(longest_document(model.config) or 128, 128)
    before = after = max(width // 8, 3)
    layouts = [[max(width // 2, 3), after], [before, max(width - before - after, 3), after]]
    span = slice(before, before + layouts[1][1])
    batch = collator([{"input_ids": _tokens(model, collator, row), "seq_lengths": row} for row in layouts])
    batch = {name: _to(value, model.device) for name, value in batch.items() if name != "labels"}

    embedded: list[Tensor] = []

    def watch(module: Any, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch):
        packed = model(**batch).logits[1, span].float()
    # Behind a mask the gradient is exactly zero in any dtype, so rounding cannot hide a faint leak.
    (reach,) = torch.autograd.grad((packed * torch.randn(packed.shape[-1]).to(packed)).sum(), embedded[0])
    reach[1, span] = 0
    if reach.any():
        return "one document's logits depend on another's tokens"

    with torch.no_grad():
        alone = model(input_ids=batch["input_ids"][1:, span]).logits[0].float()
    coarse = model.dtype != torch.float32 or torch.is_autocast_enabled(model.device.type)
    error = float((packed.detach() - alone).norm() / alone.norm().clamp(min=1e-12))
    if not error <= (0.1 if coarse else 0.005):
        return f"a packed document's logits are {error:.1%} off its own, so its positions or window are wrong"
    return None


def _tokens(model: Any, collator: Any, lengths: list[int]) -> Tensor:
    if not isinstance(collator, PackedMLMCollator):
        return torch.randint(model.config.get_text_config().vocab_size, (sum(lengths),))
    ids = collator.ordinary_ids
    frame = len(collator.framed(ids[:1])[0]) - 1
    return torch.cat([collator.framed(ids[torch.randint(len(ids), (n - frame,))])[0] for n in lengths])


def _to(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _to(item, device) for name, item in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value
