"""A step on the meta device, where memory can be counted before any is taken."""

import pytest
import torch

pytest.importorskip("transformers")

from tests.support.tiny_models import tiny_config
from torchtitan_packing.model.transformers.spec import TransformersSpec
from torchtitan_packing.segments import positions_from_seq_lens, seq_lens_to

LENGTH = 4096


def kept_elements(model, lengths):
    """The size of each tensor that the backward pass needs."""
    seq_lens = seq_lens_to(torch.tensor([lengths]), "meta")
    tokens = torch.zeros(1, LENGTH, dtype=torch.long, device="meta")
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        positions = positions_from_seq_lens(seq_lens)
        masks = model.get_attention_masks(seq_lens)
        loss = model(tokens, masks, positions, lambda hidden, *_, **__: hidden.sum(), labels=tokens)
    loss.backward()
    return sizes


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("gemma2", torch.bfloat16), ("gpt_oss", torch.bfloat16), ("qwen3_moe", torch.float32)],
)
def test_what_a_step_keeps_is_linear_in_the_row_whatever_its_documents(model_type, dtype):
    model = TransformersSpec(tiny_config(model_type).to_dict()).build().to(dtype)
    sizes = kept_elements(model, [LENGTH])
    assert max(sizes) < LENGTH**2 / 4
    assert sum(kept_elements(model, [LENGTH // 4] * 4)) == pytest.approx(sum(sizes), rel=1e-4)
