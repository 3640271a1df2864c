"""Checks that a transformers model honours the document boundaries in a collator's batches."""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_packing import isolation
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf.collators import PackedMLMCollator, longest_document
from torchtitan_packing.model.spec import evaluating
from torchtitan_packing.model.transformers import anatomy
from torchtitan_packing.model.transformers.attention import own_attention
from torchtitan_packing.model.transformers.isolate import handle_of

Collator = Callable[[Any], dict[str, Any]]

_SHORT_ROW = 128
_LONGEST_GUESS = 16_384
_CRASHES = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


def check_isolation(model: Any, collator: Collator, seq_len: int | None = None) -> None:
    """Raise `UserError` unless a document that `collator` packs gives the logits that it gives alone.

    `seq_len` is the run's row length. By default, the test rows are longer than the model's attention windows
    of up to 16,384 tokens. Call this on the device, dtype and attention implementation of the run, before the
    model is sharded. It leaves weights, gradients and random state as they were.
    """
    import transformers

    length = _row_length(model.config, seq_len)
    subject = _subject(model, collator)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), evaluating(model):
        fault = _fault(subject, length)
        if fault is None:
            return
        advice = ["Try another attention implementation or transformers version."]
        if subject.causal and not handle_of(model):
            advice.insert(0, "hf.isolate(model) fixes most models.")
        if subject.causal and _survives_padding(subject, length):
            advice.append('Or train without packing (packing.strategy = "none"), which is right for it.')
    attention = own_attention(model.config)
    raise UserError(
        f"{type(model).__name__} with {attention} attention in transformers {transformers.__version__} "
        f"does not keep packed documents apart: {fault}. {' '.join(advice)}"
    )


def _row_length(config: Any, seq_len: int | None) -> int:
    if seq_len is None:
        reached = [size for size in anatomy.thresholds(config).values() if size <= _LONGEST_GUESS]
        seq_len = max(reached, default=0) + _SHORT_ROW
    return max(min(seq_len, longest_document(config) or seq_len), 9)  # an encoder's document has 3 tokens


def _fault(subject: isolation.Subject, length: int) -> str | None:
    model: Any = subject.model
    try:
        errors = isolation.measure(subject, min(length, _SHORT_ROW), rows=2)
        if length > _SHORT_ROW and not errors.fault():
            # Nothing is sharded or checkpointed yet, so a backward pass of this length may not fit.
            errors = isolation.measure(subject, length, leaks=not subject.has_experts)
    except torch.OutOfMemoryError:
        raise
    except _CRASHES as error:
        return f"it fails on a packed batch with {type(error).__name__}: {error}"
    # In long rows, Llama 4's temperature and longrope cause errors that low-precision rounding would hide.
    thresholds = anatomy.thresholds(model.config)
    limits = [size for name, size in thresholds.items() if re.search("floor|original", name)]
    hidden = errors.low_precision and not handle_of(model) and min(limits, default=length + 1) <= length
    if hidden and (counter := anatomy.column_counter(model)):
        return errors.fault() or f"its {counter} follows the positions of the row, not of the document"
    return errors.fault()


def _survives_padding(subject: isolation.Subject, length: int) -> bool:
    unpacked = replace(subject, packed=lambda tokens, _: _unpacked(subject.model, tokens))
    with suppress(*_CRASHES):
        return not isolation.measure(unpacked, length, padded=True, leaks=length <= _SHORT_ROW).fault()
    return False


def _subject(model: Any, collator: Collator) -> isolation.Subject:
    ids = torch.arange(model.config.get_text_config().vocab_size)
    causal = getattr(model.config, "is_causal", True)
    frame = torch.clone
    if isinstance(collator, PackedMLMCollator):
        collator = copy.copy(collator)
        collator.mlm_probability = 0
        ids = collator.ordinary_ids
        causal = False
        frame = partial(_framed, collator)

    def packed(tokens: Tensor, layouts: isolation.Layouts) -> Tensor:
        rows = [
            {"input_ids": torch.cat([frame(part) for part in row.split(lengths)]), "seq_lengths": lengths}
            for row, lengths in zip(tokens, layouts)
        ]
        batch = collator(rows)
        hidden = _hidden(model, batch)
        if getattr(collator, "mode", None) == "unpad":
            hidden = hidden[batch["attention_mask"].bool()]
        return hidden.reshape(len(tokens), -1, hidden.shape[-1])[:, : tokens.shape[1]]

    def alone(documents: list[Tensor]) -> list[Tensor]:
        return [_unpacked(model, frame(document)[None])[0] for document in documents]

    return isolation.Subject(model=model, token_ids=ids, packed=packed, alone=alone, causal=causal)


def _framed(collator: PackedMLMCollator, document: Tensor) -> Tensor:
    """Replaces the document's first tokens with CLS and SEP, keeping its length."""
    added = len(collator.framed(document[:1])[0]) - 1
    return collator.framed(document[added:])[0]


def _unpacked(model: Any, tokens: Tensor) -> Tensor:
    return _hidden(model, {"input_ids": tokens} | ({"use_cache": False} if model.can_generate() else {}))


class _HeadReached(Exception):
    """Ends a forward pass, and holds the input of the LM head."""


def _hidden(model: Any, batch: dict[str, Any]) -> Tensor:
    """Returns the LM head's input, as a long row's logits would not fit in memory, or else the logits."""
    batch = {name: _to(value, model.device) for name, value in batch.items() if "labels" not in name}

    def stop(module: Any, args: Any) -> None:
        if args[0].shape[:-1] == batch["input_ids"].shape:
            raise _HeadReached(args[0])

    try:
        with (model.get_output_embeddings() or torch.nn.Identity()).register_forward_pre_hook(stop):
            return model(**batch).logits
    except _HeadReached as reached:
        return reached.args[0]


def _to(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _to(item, device) for name, item in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value
