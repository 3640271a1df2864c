"""Under mixed precision, a frozen weight is held in the 16 bits of its release, and none is rounded."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.model.test_quantized import FP8
from tests.model.transformers.saved import save_multimodal
from tests.model.transformers.test_spec import spec_of
from tests.support.quantized import quantize
from tests.training.launch import metrics
from tests.training.releases import (  # noqa: F401
    EXPERTS,
    changed,
    edit_weights,
    export,
    load,
    release,
    texts,
    train,
    weights,
)
from torchtitan_packing.model.settings import LoRASettings
from torchtitan_packing.model.spec import AddedTokens
from torchtitan_packing.model.transformers.described import Described
from torchtitan_packing.training.checkpoint.load import SavedWeights
from torchtitan_packing.training.distributed.parallelize import meta_model

LORA = "--lora.rank 4 --training.mixed_precision_param bfloat16"
RANK_4 = LoRASettings(rank=4)


def held(spec, computing=torch.bfloat16):
    """The dtypes of the frozen weights. All others must be float32."""
    named = dict(meta_model(spec, torch.float32, computing).lm.named_parameters())
    assert {weight.dtype for weight in named.values() if weight.requires_grad} == {torch.float32}
    return {name: weight.dtype for name, weight in named.items() if not weight.requires_grad}


def matched(path="base", **settings):
    return spec_of(pretrained=path, **settings).matched_to(path, AddedTokens())


def test_an_export_equals_a_base_of_mixed_dtypes_after_a_resume_without_it():
    release("qwen3_moe", torch.bfloat16, **EXPERTS)
    odd = {"model.norm.weight": torch.float32, "model.layers.0.self_attn.q_proj.weight": torch.float16}
    odd["model.layers.1.mlp.experts.2.up_proj.weight"] = torch.float32
    base = weights("base")
    edit_weights({name: torch.randn(base[name].shape).to(dtype) for name, dtype in odd.items()})
    train(LORA, "--optimizer.lr 0")
    shutil.move("base", "away")
    train(LORA, "--optimizer.lr 0 --training.steps 2")
    shutil.move("away", "base")
    assert not changed(export())
    saved = SavedWeights(Path("run/checkpoint/step-2"))
    assert {
        name: saved[name].dtype for name in saved if "lora_" not in name and saved[name].itemsize > 2
    } == {
        "lm.model.norm.weight": torch.float32,
        "lm.model.layers.1.mlp.experts.base_layer.base_layer.gate_up_proj": torch.float32,
    }


def test_a_checkpoint_with_float32_frozen_weights_goes_on_to_the_same_losses(monkeypatch):
    release("llama", torch.bfloat16, tie_word_embeddings=True)
    flags = [LORA, "--lr_scheduler.total_steps 3"]
    train(*flags, "--training.steps 3 --job.dump_folder narrow")
    with monkeypatch.context() as patch:  # Earlier releases recorded no dtypes.
        patch.setattr(Described, "read_frozen_dtypes", lambda *_: {})
        train(*flags)
    train(*flags, "--training.steps 3")
    narrow, wide = ([line["loss"] for line in metrics(Path(run))] for run in ("narrow", "run"))
    assert narrow == wide and len(wide) == 3


def test_the_config_suggests_a_dtype_and_the_weights_decide():
    release("llama", torch.float16)
    Path("base/model.safetensors").rename("weights")
    spec = spec_of(pretrained="base", lora=RANK_4)
    assert set(held(spec).values()) == {torch.float16}
    assert set(held(spec, torch.float32).values()) == {torch.float32}
    Path("weights").rename("base/model.safetensors")
    edit_weights({name: value.float() for name, value in weights("base").items()})
    assert set(held(matched(lora=RANK_4)).values()) == {torch.float32}


def test_a_vision_tower_stays_in_16_bits():
    save_multimodal("gemma3", Path("wide")).bfloat16().save_pretrained("base")
    assert set(held(matched()).values()) == {torch.bfloat16}
    assert set(held(spec_of(assets="base")).values()) == {torch.float32}  # Fresh weights have 32.


def test_unpacked_fp8_is_not_rounded():
    release("llama", torch.bfloat16)
    quantize(Path("base"), FP8)
    for spec in (spec_of(pretrained="base", lora=RANK_4), matched(lora=RANK_4)):
        assert held(spec)["model.layers.0.mlp.up_proj.base_layer.weight"] == torch.float32


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_float32_embeddings_of_an_adapter_are_not_rounded():
    release("llama", torch.bfloat16)
    adapted = get_peft_model(load("base"), LoraConfig(r=4, target_modules=["q_proj"]))
    adapted.save_pretrained("adapter", save_embedding_layers=True)
    wide = {name for name, dtype in held(matched("adapter")).items() if dtype == torch.float32}
    assert wide == {"model.embed_tokens.weight", "lm_head.weight"}
