"""Slow and plain forms to compare with, and small models."""

from dataclasses import replace

import torch

from tests.support.trees import columns_of_documents
from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.model.decoder.config import FLAVORS
from torchtitan_packing.model.decoder.model import Decoder


def looped_mask(seq_lens, causal=True, window=None, chunk=None):
    """[B, 1, T, T] from a double loop over each segment."""
    rows = []
    for lengths in seq_lens:
        blocks = [
            torch.tensor(
                [
                    [
                        (k <= q or not causal)
                        and (window is None or abs(q - k) < window)
                        and (chunk is None or q // chunk == k // chunk)
                        for k in range(n)
                    ]
                    for q in range(n)
                ]
            )
            for n in lengths
            if n
        ]
        rows.append(torch.block_diag(*blocks))
    return torch.stack(rows)[:, None]


def small_config(**overrides):
    """A full, a sliding and a chunked layer, with reaches that short documents exceed."""
    small = {"vocab_size": 97, "sliding_window": 5, "attention_chunk": 7}
    return replace(FLAVORS["tiny_mixed"], **{**small, **overrides})


def plain_config(**overrides):
    return replace(FLAVORS["tiny"], **{"vocab_size": 97, **overrides})


def lively(config, cls=Decoder):
    """A model with weights large enough that attention matters to the logits."""
    model = cls(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + noise / 4 if weight.ndim == 1 else noise * weight.shape[1] ** -0.5)
    return model


def random_batch(seq_lens, seed=0):
    """`(input_dict, labels)` for these rows."""
    shape = (2, len(seq_lens), sum(seq_lens[0]))
    tokens, labels = torch.randint(97, shape, generator=torch.Generator().manual_seed(seed))
    return {"input": tokens, "seq_lens": torch.tensor(seq_lens)}, labels


def logits_of(model, input_dict):
    inputs, _, extra_inputs, extra_kwargs = post_dataloading_process(input_dict, input_dict["input"], model)
    return model(inputs, **extra_inputs, **extra_kwargs)


def logits_alone(model, input_dict):
    """Each document by itself through an SDPA copy of `model`, which shares its weights."""
    twin = Decoder(replace(model.config, attn_type="sdpa"))
    twin.load_state_dict(model.state_dict(keep_vars=True), assign=True)
    device = model.norm.weight.device
    rows = []
    seq_lens = input_dict["seq_lens"]
    shared_lens = input_dict.get("shared_lens", 0 * seq_lens)
    for tokens, lengths, shared in zip(
        input_dict["input"].to(device), seq_lens.tolist(), shared_lens.tolist()
    ):
        documents = []
        for columns, length in zip(columns_of_documents(lengths, shared), filter(None, lengths)):
            document = tokens[columns]
            masks = {
                kind: looped_mask([[len(document)]], True, *model.config.reach(kind)).to(device)
                for kind in model.config.layer_kinds
            }
            documents.append(twin(document[None], masks)[0, -length:])
        rows.append(torch.cat(documents))
    return torch.stack(rows)


def loss_and_gradients(model, logits, labels):
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten().to(logits.device))
    names, weights = zip(*model.named_parameters())
    return loss, dict(zip(names, torch.autograd.grad(loss, weights)))


def tree_mask(seq_lens, shared_lens, window=None, chunk=None):
    """[B, 1, T, T] that lays each document's own mask over its columns."""
    length = sum(seq_lens[0])
    mask = torch.zeros(len(seq_lens), 1, length, length, dtype=torch.bool)
    for row, (lengths, shared) in enumerate(zip(seq_lens, shared_lens)):
        for columns in map(torch.tensor, columns_of_documents(lengths, shared)):
            k = torch.arange(len(columns))
            q = k[:, None]
            sees = (
                (k <= q) & (q - k < (window or length)) & (q // (chunk or length) == k // (chunk or length))
            )
            mask[row, 0, columns[:, None], columns] |= sees
    return mask
