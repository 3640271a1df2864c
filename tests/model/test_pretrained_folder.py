"""All that a pretrained model's folder says is honoured, or refused by name."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from safetensors.torch import load_file, save_file

from tests.model.transformers.saved import save
from torchtitan_packing import Decoder, DecoderSpec
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.hf_config import BeyondDecoder
from torchtitan_packing.model.spec import ModelSettings
from torchtitan_packing.model.transformers.spec import TransformersSpec

ONES = torch.ones(64)


def loaded(path, kind=DecoderSpec, **overrides):
    """The spec and the model that the trainer would start with."""
    settings = ModelSettings(flavor="", vocab_size=256, pretrained=str(path), overrides=overrides)
    try:
        spec = kind.from_settings(settings)
    except BeyondDecoder:
        spec = TransformersSpec.from_settings(settings)
    model = spec.build().to_empty(device="cpu")
    spec.load_pretrained(model, str(path))
    return spec, model


def release(folder, model_type, fields=None, tensors=None, **sizes):
    save(model_type, folder, **sizes)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | (fields or {})))
    stored = load_file(folder / "model.safetensors") | (tensors or {})
    save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("kind", [DecoderSpec, TransformersSpec])
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.self_attn.k_norm.weight",
        "model.layers.2.post_feedforward_layernorm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_stored_tensor_that_its_layer_would_ignore_is_refused(tmp_path, kind, name):
    release(tmp_path, "llama", tensors={name: ONES}, tie_word_embeddings=True)
    with pytest.raises(UserError, match=f"{name}.* config.json"):
        loaded(tmp_path, kind)


@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq model.layers.0.mlp._extra_state"),
        (
            "llama",
            "v_head.summary.weight model.layers.4.eh_proj.weight model.vision_tower.layers.0.fc.weight",
        ),
        ("qwen3", "mtp.layers.0.mlp.up_proj.weight model.mtp_layers.0.norm.weight score.weight"),
        ("gpt2", "transformer.h.0.attn.bias transformer.h.0.attn.masked_bias"),
        ("gpt_neox", "gpt_neox.layers.0.attention.bias gpt_neox.layers.0.attention.rotary_emb.inv_freq"),
        ("falcon_h1", "model.layers.0.mamba.mup_vector"),
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight"),  # This layer takes an earlier one's keys.
    ],
)
def test_what_ordinary_releases_also_store_needs_no_setting(tmp_path, caplog, model_type, names):
    sizes = {"num_kv_shared_layers": 2} if model_type == "gemma4_text" else {}
    release(tmp_path, model_type, tensors=dict.fromkeys(names.split(), ONES), **sizes)
    caplog.set_level("INFO")
    loaded(tmp_path)
    assert f"no place for {len(names.split())} stored tensors" in caplog.text


def test_zero_biases_and_layers_that_an_override_cuts_off_need_no_setting(tmp_path):
    release(tmp_path, "llama", tensors={"model.layers.0.self_attn.o_proj.bias": 0 * ONES})
    assert len(loaded(tmp_path, n_layers=2)[1].layers) == 2


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel"),
        ("llama", {"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ("qwen2", {"architectures": ["Qwen2ForRewardModel"]}, "Qwen2ForRewardModel"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "code.LoopedForCausalLM"}}, "LoopedForCausalLM"),
        ("qwen2", {"auto_map": {"AutoModel": "owner/name--code.DreamModel"}}, "DreamModel"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("llama", {"sliding_window": 8}, "sliding_window = 8"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"scale_emb": 12}, "scale_emb = 12"),
        ("mistral", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary"),
    ],
)
def test_a_config_of_another_model_than_would_be_built_is_refused(tmp_path, model_type, fields, named):
    release(tmp_path, model_type, fields, tie_word_embeddings=True)
    with pytest.raises(UserError, match=named):
        loaded(tmp_path)
    if model_type == "llama":
        with pytest.raises(UserError, match=named):
            Decoder.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"architectures": ["LLaMAForCausalLM"]}),
        ("llama", {"architectures": ["MistralForCausalLM"], "rope_interleaved": False, "logit_scale": 1.0}),
        ("llama", {"sliding_window": 8, "use_sliding_window": False}),
        ("llama", {"sliding_window": 512}),
        ("llama", {"model_type": "internlm3", "architectures": ["InternLM3ForCausalLM"]}),
        ("qwen3", {"architectures": ["FSDPQwen3ForCausalLM"]}),
        ("bloom", {"architectures": ["BloomModel"]}),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}),
    ],
)
def test_other_spellings_of_the_same_model_are_taken(tmp_path, model_type, fields):
    right = load_file(release(tmp_path, model_type, fields) / "model.safetensors")
    _, model = loaded(tmp_path, TransformersSpec)
    assert all(model.lm.get_parameter(name).equal(tensor) for name, tensor in right.items())


def test_an_override_names_the_class_and_a_saved_run_is_not_checked_again(tmp_path):
    release(tmp_path, "llama", {"architectures": ["LlamaForSequenceClassification"]})
    spec, _ = loaded(tmp_path, architectures=["LlamaForCausalLM"])
    assert spec.fields["architectures"] == ["LlamaForCausalLM"]
    saved = spec.describe() | {"config": json.loads((tmp_path / "config.json").read_text())}
    settings = ModelSettings(flavor="", vocab_size=256, pretrained=str(tmp_path), continued=saved)
    assert TransformersSpec.from_settings(settings).describe() == saved


def test_offline_a_hub_cache_without_the_readme_loads(tmp_path, monkeypatch):
    """`from_pretrained` fetches only the files that it reads, while the cache lists all that the hub has."""
    commit = "a" * 40
    cached = tmp_path / "cache/models--owner--partial"
    right = Decoder.from_pretrained(release(tmp_path / "model", "llama"))
    shutil.copytree(tmp_path / "model", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    listed = ["README.md", "LICENSE", "config.json", "model.safetensors"]
    write_tree_cache(str(cached), commit, dict.fromkeys(listed, TreeCacheEntry(size=1, blob_id=commit)))
    shutil.copytree(
        cached, cached.with_name("models--owner--bare"), ignore=shutil.ignore_patterns("config.*")
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(Decoder.from_pretrained("owner/partial").state_dict(), right.state_dict())
    with pytest.raises(UserError, match="owner/bare .* is incomplete"):
        Decoder.from_pretrained("owner/bare")
