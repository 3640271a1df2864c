"""FlexAttention's CUDA kernels on real numbers. Call it through `launch.call("interpreter", ...)`."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch

from tests.model.reference import lively, plain_config
from torchtitan_packing.model.attention.backends import attend
from torchtitan_packing.model.transformers import attention
from torchtitan_packing.model.transformers.isolate import isolate
from torchtitan_packing.segments import mask_from_seq_lens, positions_from_seq_lens

# Three blocks of queries, the last one short. The long document makes one block of scores a full one.
SEQ_LENS = torch.tensor([[258, 1, 11]])
# Heads of 8 are narrower than the kernel takes.
SHAPES = [(1, 270, heads, 8) for heads in (2, 1, 1)]


def attention_errors(options, emptied=None):
    """The relative errors of the output and of the gradients of q, k and v, against a dense mask."""
    torch.manual_seed(0)
    if "shared_lens" in options:
        options = options | {"shared_lens": torch.tensor(options["shared_lens"])}
    qkv, grad = [torch.randn(shape, requires_grad=True) for shape in SHAPES], torch.randn(SHAPES[0])
    flex, dense = (mask_from_seq_lens(SEQ_LENS, attn_type, **options) for attn_type in ("flex", "sdpa"))
    if emptied:
        getattr(flex, emptied).zero_()
    # Kernels in float32 have small tiles, which take the interpreter many times as long.
    outs = attend(*(x.half() for x in qkv), flex).float(), attend(*qkv, dense)
    found, right = ([out, *torch.autograd.grad(out, qkv, grad)] for out in outs)
    return list(map(_error, found, right))


def model_errors(kind):
    """Of the logits and of the worst gradient of a one-layer model, against the same on a dense mask."""
    torch.manual_seed(0)
    tokens, results = torch.randint(97, SHAPES[0][:2]), []
    for attn_type in ("flex", "sdpa"):
        model, logits = MODELS[kind](attn_type, tokens)
        direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
        results.append([logits, *torch.autograd.grad(logits, list(model.parameters()), direction.to(logits))])
    logits, *gradients = map(_error, *results)
    return [logits, max(gradients)]


def _decoder(attn_type, tokens):
    model = lively(plain_config(attn_type=attn_type, n_layers=1, dim=32, n_heads=2, n_kv_heads=1)).half()
    return model, model(tokens, model.get_attention_masks(SEQ_LENS), positions_from_seq_lens(SEQ_LENS))


def _transformers(attn_type, tokens):
    from tests.support.tiny_models import tiny_model

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = tiny_model("mistral", threshold=300, sliding_window=140, **sizes).half()
    isolate(model, attn_type)
    return model, model(input_ids=tokens, seq_lens=SEQ_LENS).logits


def _with_changed_scores(model_type, attn_type, tokens, **fields):
    """Off FlexAttention, the model's own attention runs on each document."""
    from tests.support.tiny_models import tiny_model

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = tiny_model(model_type, threshold=140, layer_types=["sliding_attention"], **sizes, **fields).half()
    isolate(model, attn_type)
    with patch.object(attention, "once_a_segment", None) if attn_type == "flex" else nullcontext():
        return model, model(input_ids=tokens, seq_lens=SEQ_LENS).logits


MODELS = {
    "Decoder": _decoder,
    "transformers": _transformers,
    "soft cap": partial(_with_changed_scores, "gemma2", attn_logit_softcapping=0.1, query_pre_attn_scalar=4),
    "sinks": partial(_with_changed_scores, "granite_swa"),
}


def _error(found, right):
    return ((found.float() - right.float()).norm() / right.float().norm()).item()


def each(cases):
    return {name: globals()[function](*args) for name, (function, *args) in cases.items()}
