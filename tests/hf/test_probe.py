import pytest
import torch

from tests.hf.models import PAD, tiny_model, tiny_tokenizer
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf import PackedCausalLMCollator, PackedMLMCollator, check_isolation, collators


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_even_the_faint_leak_of_a_fresh_model_is_found(dtype):
    model = tiny_model("bert", "eager", causal=False, initializer_range=0.002).to(dtype)
    model.config.dtype = dtype
    collator = PackedMLMCollator(tiny_tokenizer(), model.config)
    check_isolation(model, collator)
    collator._boundaries = lambda seq_lens: {"attention_mask": torch.ones(2, int(seq_lens[0].sum()))}
    with pytest.raises(UserError, match="BertForMaskedLM with eager attention.*depend on another"):
        check_isolation(model, collator)


def test_wrong_positions_are_found(monkeypatch):
    monkeypatch.setattr(collators, "_ROBERTAS", ())
    model = tiny_model("roberta", causal=False)
    with pytest.raises(UserError, match="positions"):
        check_isolation(model, PackedMLMCollator(tiny_tokenizer(), model.config))


def test_a_model_that_cannot_take_the_batch_is_refused():
    with pytest.raises(UserError, match="fails on a packed batch with TypeError"):
        check_isolation(tiny_model("llama"), lambda rows: PackedCausalLMCollator(PAD)(rows) | {"self": 1})


def test_the_probe_leaves_no_trace():
    model = tiny_model("gpt2").train()
    state = torch.get_rng_state()
    with torch.no_grad():
        check_isolation(model, PackedCausalLMCollator(PAD))
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training and not module._forward_hooks for module in [model, model.transformer.wte])
    assert all(parameter.grad is None for parameter in model.parameters())
