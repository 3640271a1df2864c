import pytest
import torch

from tests.hf.models import PAD, tiny_model, tiny_tokenizer, transformers
from tests.support import tiny_models
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf import (
    PackedCausalLMCollator,
    PackedMLMCollator,
    check_isolation,
    collators,
    isolate,
)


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


def fresh(model_type, threshold, dtype=torch.float32):
    """With the small weights of a new model, under which a fault is faintest."""
    torch.manual_seed(0)
    config = tiny_models.tiny_config(model_type, threshold)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["llama4_text", "phi3"])
def test_a_fault_that_begins_past_a_threshold_is_found(model_type, dtype):
    model, collator = fresh(model_type, 200, dtype), PackedCausalLMCollator(PAD)
    check_isolation(model, collator, 190)
    for seq_len in (None, 230):
        with pytest.raises(UserError, match="positions"):
            check_isolation(model, collator, seq_len)
    isolate(model)
    check_isolation(model, collator)


def test_experts_neither_hide_a_faint_leak_nor_raise_a_false_alarm():
    model, collator = fresh("lfm2_moe", 16, torch.bfloat16), PackedCausalLMCollator(PAD)
    with pytest.raises(UserError, match="depend on another"):
        check_isolation(model, collator, 40)
    isolate(model)
    # On a GPU, an expert's rounding follows the number of its tokens, and so every token of the batch.
    model.model.layers[-1].register_forward_hook(lambda _, __, x: x * (1 + x.detach().sum().sin() / 32))
    check_isolation(model, collator, 40)


def test_no_packing_is_advised_only_where_it_is_right():
    def refusal(model):
        with pytest.raises(UserError) as error:
            check_isolation(model, PackedCausalLMCollator(PAD), 40)
        return str(error.value)

    assert 'packing.strategy = "none"' in refusal(tiny_model("bloom"))
    sees_later_tokens = tiny_models.tiny_model("xlnet")
    isolate(sees_later_tokens)
    assert "packing.strategy" not in refusal(sees_later_tokens)


def test_an_encoder_that_padding_changes_is_refused():
    def check(model_type):
        model = tiny_model(model_type, causal=False)
        check_isolation(model, PackedMLMCollator(tiny_tokenizer(), model.config, "unpad"))

    check("mpnet")
    with pytest.raises(UserError, match="FNetForMaskedLM.*its padding"):
        check("fnet")
