"""Isolated transformers models on rows whose documents share prefixes."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.model.transformers.saved import assert_same_gradients, save
from tests.model.transformers.test_isolate import error, gradient
from tests.model.transformers.test_spec import fresh, loaded, mesh  # noqa: F401
from tests.support.tiny_models import tiny_model
from tests.support.trees import logits_of_documents
from tests.training.one_rank import gradients
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf import isolate
from torchtitan_packing.training.forward import make_loss

# Windows are 16. The first row has a branch of a branch, and then one that leaves the trunk earlier.
TREES = {
    "input_ids": torch.randint(5, 200, (2, 48), generator=torch.Generator().manual_seed(0)),
    "seq_lens": torch.tensor([[3, 27, 7, 6, 5], [9, 21, 1, 17, 0]]),
    "shared_lens": torch.tensor([[0, 0, 20, 24, 2], [0, 9, 18, 0, 0]]),
}
TWO_LAYERS = {"num_hidden_layers": 2}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("model_type", "attn_type"),
    [
        ("mistral", "sdpa"),  # a window
        ("gemma2", "auto"),  # a soft cap
        ("gpt_oss", "auto"),  # sinks
        ("opt", "auto"),  # learned positions
        ("gemma4_unified_text", "auto"),  # sees ahead, but only within an image
    ],
)
def test_a_branch_has_the_logits_and_gradients_of_its_whole_document(model_type, attn_type):
    model = tiny_model(model_type)
    right = logits_of_documents(model, **TREES)
    right_gradient = gradient(model, right)
    assert isolate(model, attn_type).why_no_trees is None
    found = model(**TREES).logits.flatten(0, 1)
    assert error(found, right) < 1e-4
    assert error(gradient(model, found), right_gradient) < 1e-4
    unshared = model(input_ids=TREES["input_ids"], seq_lens=TREES["seq_lens"]).logits.flatten(0, 1)
    assert error(unshared, right) > 0.01


@pytest.mark.parametrize(
    ("model_type", "fields", "attn_type", "reason"),
    [
        ("lfm2", {}, "auto", "Lfm2ShortConv layers"),
        ("bloom", {}, "auto", "no document boundaries"),
        ("llama4_text", {}, "auto", "Llama4TextAttention layers"),
        ("deepseek_v32", {}, "auto", "Indexer layers|no document boundaries"),  # by transformers' release
        ("gpt2", {}, "auto", "attn_pdrop = 0.1"),
        ("dbrx", {"attn_config": {"rope_theta": 1e4, "attn_pdrop": 0.2}}, "auto", "dropout = 0.2"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "auto", "RotaryEmbedding"),
        ("phimoe", {"rope_parameters": YARN | {"short_mscale": 1.0, "long_mscale": 2.0}}, "auto", "Rotary"),
        ("falcon", {}, "auto", "mask of its own|FalconAttention layers"),
        ("gemma4_unified", {}, "auto", "mask of its own"),  # The wrapper of its text model asks for that.
        ("gemma2", {}, "sdpa", "attn_logit_softcapping = 50.0"),
    ],
)
def test_a_model_that_cannot_take_trees_says_why_and_refuses_them(
    tmp_path, model_type, fields, attn_type, reason
):
    why = fresh(model_type, tmp_path, fields, overrides={"attn_type": attn_type}).why_no_trees()
    assert re.search(reason, why)
    model = tiny_model(model_type, **fields)
    isolate(model, attn_type)
    with pytest.raises(UserError, match=f"shared_lens.*({reason})"):
        model(**TREES)


def test_a_models_own_flash_attention_takes_no_trees():
    model = tiny_model("llama", **TWO_LAYERS)
    handle = isolate(model)
    model.config._attn_implementation_internal = "flash_attention_2"
    assert "flash_attention_2" in handle.why_no_trees


def test_attention_that_only_a_call_shows_to_run_alone_is_refused():
    model = tiny_model("llama", **TWO_LAYERS).train()
    isolate(model)
    model.model.layers[1].self_attn.attention_dropout = 0.1
    with pytest.raises(UserError, match="shared_lens"):
        model(**TREES)


def test_shared_lens_need_seq_lens_and_a_loss_of_the_callers_own():
    model = tiny_model("llama", **TWO_LAYERS)
    isolate(model)
    with pytest.raises(UserError, match="no seq_lens"):
        model(input_ids=TREES["input_ids"], shared_lens=TREES["shared_lens"])
    with pytest.raises(UserError, match="labels"):
        model(**TREES, labels=TREES["input_ids"])


@torch.no_grad()
def test_zeros_in_shared_lens_suit_any_model():
    model = tiny_model("lfm2")
    batch = TREES | {"shared_lens": 0 * TREES["shared_lens"]}
    right = logits_of_documents(model, **batch)
    isolate(model)
    assert error(model(**batch).logits.flatten(0, 1), right) < 1e-4


@pytest.mark.parametrize("options", [{"ac_mode": "full"}, {"compile_backend": "aot_eager"}])
def test_the_trainer_has_the_loss_and_gradients_of_whole_documents(tmp_path, mesh, options):  # noqa: F811
    reference = save("mistral", tmp_path, **TWO_LAYERS)
    labels = TREES["input_ids"].flip(1)
    right = F.cross_entropy(logits_of_documents(reference, **TREES), labels.flatten(), reduction="sum")
    right.backward()
    model = loaded(tmp_path, mesh, **options)
    batch = {name.removesuffix("_ids"): value for name, value in TREES.items()}
    total = make_loss(model, mesh)(batch, labels).total
    total.backward()
    assert total.item() == pytest.approx(right.item(), rel=1e-5)
    assert_same_gradients(gradients(model), reference)
