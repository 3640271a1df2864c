import copy

import pytest
import torch

from tests.hf.models import PAD, tiny_model, transformers
from tests.support import tiny_models
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf import derive_positions_from_mask

IDS = torch.tensor([[PAD, PAD, 7, 8, 9], [10, 11, 12, PAD, PAD]])
MASK = (IDS != PAD).long()
DERIVED = [[0, 0, 0, 1, 2], [0, 1, 2, 0, 0]]
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "olmo", "olmo2", "cohere", "gpt2"]


def spy(model):
    """The positions that reach the rotary embedding, or GPT-2's table, call by call."""
    seen, base = [], model.base_model
    (base.wpe if hasattr(base, "wpe") else base.rotary_emb).register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs.get("position_ids", args[-1]).tolist()), with_kwargs=True
    )
    return seen


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_training_call_gets_the_positions_of_its_mask(model_type):
    model = tiny_model(model_type, use_cache=True).train()
    seen = spy(model)
    handle = derive_positions_from_mask(model)
    model(input_ids=IDS, attention_mask=MASK, labels=IDS).loss.backward()
    handle.remove()
    model(input_ids=IDS, attention_mask=MASK, labels=IDS)
    assert seen == [DERIVED, [[0, 1, 2, 3, 4]]]


@pytest.mark.parametrize("model_type", FAMILIES)
@torch.no_grad()
def test_generate_filled_caches_and_explicit_positions_are_unchanged(model_type):
    model = tiny_model(model_type)
    seen = spy(model)
    explicit = torch.arange(5, 10)[None]

    def calls():
        seen.clear()
        tokens = model.generate(IDS[:1], attention_mask=MASK[:1], max_new_tokens=3, do_sample=False)
        output = model(IDS, attention_mask=MASK, position_ids=explicit, use_cache=True)
        cache = {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}
        model(IDS[:, :1], attention_mask=torch.nn.functional.pad(MASK, (0, 1), value=1), **cache)
        model(IDS, attention_mask=MASK, **cache)  # a mask that looks like a first call's
        model(IDS)
        return tokens.tolist(), list(seen)

    before = calls()
    derive_positions_from_mask(model)
    assert calls() == before


def test_every_way_of_calling():
    model = tiny_model("llama")
    seen = spy(model)
    derive_positions_from_mask(torch.nn.Sequential(model))
    model(IDS, MASK.bool(), cache=transformers.DynamicCache(config=model.config))
    model(inputs_embeds=torch.zeros(2, 5, 32), attention_mask=MASK)
    model.model(IDS, MASK, None)
    model.forward(IDS, MASK)
    copy.deepcopy(model)(IDS, MASK)
    assert seen == [DERIVED] * 5


@pytest.mark.parametrize(("model_type", "causal"), [("roberta", False), ("bloom", True)])
def test_a_model_that_counts_otherwise_is_refused(model_type, causal):
    with pytest.raises(UserError, match="cannot be set from the mask"):
        derive_positions_from_mask(tiny_model(model_type, causal=causal))


@pytest.mark.parametrize("model_type", ["llama4_text", "phi3", "recurrent_gemma"])
def test_a_model_that_positions_do_not_mend_is_refused(model_type):
    with pytest.raises(UserError, match="is changed by padding"):
        derive_positions_from_mask(tiny_models.tiny_model(model_type))
