"""Folders as models are released, through the real trainer and `export`, in this process."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from tests.bucket import s3_server
from tests.training.releases import (
    CHAT,
    CHAT_TOKENS,
    CHATML,
    EXPERTS,
    GLM,
    SIZES,
    TOKENS,
    YARN,
    attempt,
    changed,
    edit_weights,
    export,
    load,
    overrides,
    read,
    release,
    texts,  # noqa: F401
    train,
    weights,
    words,
    write_data,
    write_tokenizer,
)
from torchtitan_packing import Decoder, storage
from torchtitan_packing.cli.main import main
from torchtitan_packing.config import parse_config
from torchtitan_packing.training.export import run as exporting
from torchtitan_packing.training.generation import base_configs
from torchtitan_packing.training.plan import plan_preview

# Loading


def test_a_tokenizer_of_vocab_and_merges_is_used_and_a_missing_one_is_refused(capsys):
    release("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    tokenizer = write_tokenizer("base", tokenizer_class="GPT2Tokenizer")
    Path("base/tokenizer.json").unlink()
    assert attempt() == 1 and "base has no tokenizer" in capsys.readouterr().err
    tokenizer.model.save("base")
    _, inputs = plan_preview(parse_config(words([], "base")))
    assert inputs.tokenizer.encode("Barge 1") == tokenizer.encode("Barge 1").ids
    train(like=load("base"))
    assert {file.name for file in Path(export()).iterdir()} == {file.name for file in Path("base").iterdir()}


def test_a_llama_with_dropout_keeps_it():
    release("llama", attention_dropout=0.5)
    assert plan_preview(parse_config(words([], "base")))[1].spec.config.attention_dropout == 0.5


def test_a_window_of_zero_is_no_window():
    release("qwen2_moe", use_sliding_window=False, shared_expert_intermediate_size=16, **EXPERTS)
    train(like=load("base"))


@pytest.mark.parametrize(("model_type", "zipped"), [("llama", True), ("qwen2", False)])
def test_pickled_weights_and_a_processors_chat_template(model_type, zipped, capsys):
    release(model_type, vocab_size=259, tie_word_embeddings=True)
    write_tokenizer("base", CHAT_TOKENS)
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    write_data([{"messages": CHAT}] * 4)
    model = load("base")
    torch.save(model.state_dict(), "base/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    Path("base/model.safetensors").unlink()
    if not zipped and torch.__version__ >= "2.16":  # It no longer reads this format without running its code.
        assert attempt() == 1 and re.search(r"pytorch_model.bin: .*re-save", capsys.readouterr().err)
        return
    train("--optimizer.lr 0", like=model)
    assert load(export())(TOKENS).logits.equal(model(TOKENS).logits)
    assert weights("out").keys() == model.state_dict().keys() and not Path("out/pytorch_model.bin").exists()


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@pytest.mark.parametrize("stored", ["another head", "only the head", "no prefix"])
def test_where_config_and_tensors_disagree_the_model_is_that_of_from_pretrained(model_type, stored):
    release(model_type, tie_word_embeddings=True)
    if stored == "no prefix":
        edit_weights(
            {name.removeprefix("model."): value for name, value in weights("base").items()}, weights("base")
        )
    else:
        dropped = ["model.embed_tokens.weight"] if stored == "only the head" else []
        edit_weights({"lm_head.weight": torch.randn(257, 32), "value_head.weight": torch.ones(3)}, dropped)
    train("--optimizer.lr 0", like=load("base"))
    assert load(export())(TOKENS).logits.equal(load("base")(TOKENS).logits) and not changed()
    assert read("out/config.json")["tie_word_embeddings"] == (stored != "another head")
    if model_type == "llama":
        torch.testing.assert_close(
            Decoder.from_pretrained("base")(TOKENS), load("base")(TOKENS).logits, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_rope_scaling_in_overrides_reaches_training_and_the_export(model_type):
    release(model_type, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    right = YARN | {"rope_theta": 1e6}
    yarn = '{rope_scaling = {rope_type = "yarn", factor = 4.0, original_max_position_embeddings = 128}}'
    train(overrides(yarn), like=load("base", rope_parameters=dict(right)))
    assert read(f"{export()}/config.json") == read("base/config.json") | {"rope_parameters": right}


def test_the_decoders_own_rope_keys_reach_the_export():
    release("llama", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    train(
        "--model.rope_theta 50",
        like=load("base", rope_parameters={"rope_type": "default", "rope_theta": 50.0}),
    )
    assert load(export()).config.rope_parameters["rope_theta"] == read("out/config.json")["rope_theta"] == 50


@pytest.mark.parametrize(("model_type", "flags"), [("llama", ""), ("qwen2", ""), ("phi", "--lora.rank 2")])
def test_the_vocabulary_grows_to_a_new_tokenizer(model_type, flags):
    release(model_type)
    write_tokenizer("tokenizer", CHAT_TOKENS, chat_template=CHATML)
    write_data([{"messages": CHAT}] * 4)
    resized = load("base")
    resized.resize_token_embeddings(259)
    for table in resized.get_input_embeddings(), resized.get_output_embeddings():
        table.weight.data[257:] = table.weight.data[:257].mean(0)  # transformers adds a little noise
    train("--model.hf_assets_path tokenizer --optimizer.lr 0", flags, like=resized)
    torch.testing.assert_close(load(export()).state_dict(), resized.state_dict())
    assert weights("out")["lm_head.weight"][:257].equal(weights("base")["lm_head.weight"])
    assert len(transformers.AutoTokenizer.from_pretrained("out")) == 259


@pytest.mark.parametrize(("name", "model_type"), [("llama3", "llama"), ("qwen3", "qwen3")])
def test_torchtitans_jobs_for_hugging_face_models(name, model_type):
    release(model_type)
    Path("job.toml").write_text(
        f'[model]\nname = "{name}"\nflavor = "1B"\nhf_assets_path = "./base"\n'
        "[checkpoint]\ninitial_load_in_hf = true\nlast_save_model_only = true\nlast_save_in_hf = true\n"
    )
    train("--job.config_file job.toml", start=None, like=load("base"))
    assert changed("run/checkpoint/step-1/hf") == weights("base").keys()


def test_a_config_file_of_any_name_is_a_config():
    Path("ds.json").write_text(
        json.dumps({"model_type": "glm4_moe", "num_nextn_predict_layers": 1} | SIZES | GLM)
    )
    train("--model.name transformers --model.hf_assets_path ds.json", start=None)
    _, report = load(export(), output_loading_info=True)
    assert not any(report.values()) and read("out/config.json")["num_nextn_predict_layers"] == 0


# LoRA


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("qwen3_moe", "q_proj,v_proj,gate_proj,up_proj,down_proj"), ("qwen3_moe", ""), ("mixtral", "w2")],
)
def test_experts_take_adapters(model_type, targets):
    release(model_type, **EXPERTS if model_type == "qwen3_moe" else {"num_local_experts": 4})
    train(
        "--lora.rank 4 --optimizer.lr 1e-2", f"--lora.targets {targets}" if targets else "", like=load("base")
    )
    names = (targets or "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj").split(",")
    assert changed(export()) == {name for name in weights("base") if name.split(".")[-2] in names}
    adapted = PeftModel.from_pretrained(load("base"), export("--adapter", output="adapter"))
    torch.testing.assert_close(adapted(TOKENS).logits, load("out")(TOKENS).logits, atol=1e-4, rtol=0)


def test_default_targets_leave_out_what_peft_forbids():
    sizes = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "head_dim": 8}
    release("falcon_h1", **sizes)
    train("--lora.rank 4", like=load("base"))
    layers = {name.split(".")[-2] for name in changed(export())}
    assert {"in_proj", "q_proj", "down_proj"} <= layers and "out_proj" not in layers


@pytest.mark.parametrize("tied", [False, True])
def test_lora_teaches_a_base_model_its_untrained_end_of_turn_token(tied):
    release("llama", vocab_size=265, tie_word_embeddings=tied, num_hidden_layers=1)
    write_tokenizer("base", [f"<|spare{n}|>" for n in range(6)] + CHAT_TOKENS, chat_template=CHATML)
    write_data([{"messages": CHAT}] * 4)
    tables = {name: value for name, value in weights("base").items() if len(value) == 265}
    edit_weights({name: torch.cat([table[:257], table[257].expand(8, -1)]) for name, table in tables.items()})
    flags = "--lora.rank 8 --optimizer.lr 3e-2 --lr_scheduler.total_steps 25"
    train(flags, like=load("base"))
    train(flags, "--training.steps 20")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(export()), load("out")
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(answer[0]).endswith("assistant\nYes.<|im_end|>")
    for name in tables:
        assert (weights("out")[name] != weights("base")[name]).any(1).nonzero().flatten().tolist() == [
            263,
            264,
        ]
    adapted = PeftModel.from_pretrained(load("base"), export("--adapter", output="adapter"))
    torch.testing.assert_close(adapted(answer).logits, model(answer).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--lora.rank 4", {}),
        ("", {"use_rslora": True, "use_dora": True, "modules_to_save": ["lm_head"]}),
        ("", {"trainable_token_indices": [0, 70]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_goes_on_from_a_peft_adapter(flags, options, capsys):
    release("llama", tie_word_embeddings=True)
    adapted = get_peft_model(load("base"), LoraConfig(r=4, target_modules=["q_proj", "up_proj"], **options))
    for weight in adapted.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained("adapter")
    assert attempt("--lora.rank 5", start="adapter") == 1 and "has rank 4" in capsys.readouterr().err
    assert (
        main(
            ["evaluate", "--validation.dataset", "data.jsonl", *words(["--validation.seq_len 48"], "adapter")]
        )
        == 0
    )
    train(flags, start="adapter", like=adapted.eval())
    train(flags, "--training.steps 2", start="adapter")
    trained = PeftModel.from_pretrained(load("base"), export("--adapter", output="trained"))(TOKENS).logits
    torch.testing.assert_close(trained, load(export())(TOKENS).logits, atol=1e-4, rtol=0)
    assert 1e-3 < (trained - adapted(TOKENS).logits).abs().max() < 1


# Export


@pytest.mark.parametrize(("model_type", "flags"), [("llama", ""), ("llama", "--lora.rank 2"), ("qwen2", "")])
def test_an_export_at_rate_zero_is_the_base_folder(model_type, flags):
    release(model_type, torch.bfloat16, shard="20kB", rope_theta=1e6, lineage="ours")
    write_tokenizer("base", ["<|im_end|>"], chat_template=CHATML)  # which this text does not use
    for name in "LICENSE", "tokenizer.model", "consolidated.safetensors.bak", "model.onnx", "params.json":
        Path("base", name).write_text("{}")
    train("--optimizer.lr 0", flags)
    export()
    for name in "consolidated.safetensors.bak", "model.onnx", "params.json":  # These go with stale weights.
        Path("base", name).unlink()
    assert {file.name for file in Path("out").iterdir()} == {file.name for file in Path("base").iterdir()}
    for file in Path("base").iterdir():
        if file.suffix == ".safetensors":
            torch.testing.assert_close(load_file(f"out/{file.name}"), load_file(file), atol=0, rtol=0)
        elif "index" in file.name:
            assert read(f"out/{file.name}")["weight_map"] == read(file)["weight_map"]
        else:
            assert Path("out", file.name).read_bytes() == file.read_bytes(), file.name


def test_untrained_tensors_and_float32_routers_are_kept_and_a_missing_base_is_named(capsys):
    release("glm4_moe", num_nextn_predict_layers=1, **GLM)
    extra = {name.replace(".1.", ".2.", 1): v for name, v in weights("base").items() if "layers.1." in name}
    edit_weights(extra)
    train(like=load("base"))
    assert changed(export()) and not changed() & extra.keys()
    assert read("out/config.json") == read("base/config.json")

    halved = weights(export("--checkpoint.export_dtype", "bfloat16", output="halved"))
    wide = {name for name, value in halved.items() if value.dtype == torch.float32} - extra.keys()
    assert wide == {"model.layers.1.mlp.gate.weight", "model.layers.1.mlp.gate.e_score_correction_bias"}
    assert read("halved/config.json") == read("base/config.json") | {"torch_dtype": "bfloat16"}

    shutil.move("base", "moved")
    assert weights(export("--checkpoint.initial_load_path", "moved", output="again")).keys() == halved.keys()
    capsys.readouterr()
    assert weights(export(output="alone")).keys() == halved.keys() - extra.keys()
    assert "is gone" in capsys.readouterr().err and read("alone/config.json")["num_nextn_predict_layers"] == 0


def test_an_export_does_not_take_an_outage_for_a_base_that_is_gone(capsys, monkeypatch):
    release("llama")
    with s3_server(retry_seconds=0.1) as s3:
        for file in Path("base").iterdir():
            storage.upload(file, storage.as_path(f"{s3.url}/base/{file.name}"))
        train(start=f"{s3.url}/base")
        # The outage begins once the export has been planned.
        monkeypatch.setattr(exporting, "base_configs", lambda path: s3.fail() and base_configs(path))
        assert main(["export", "--output", "out", "--job.dump_folder", "run"]) == 1
    assert "is gone" not in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.parametrize(("model_type", "key"), [("llama", "n_layers"), ("qwen2", "num_hidden_layers")])
def test_layers_that_an_override_removes_are_not_exported(model_type, key):
    release(model_type)
    shallow = transformers.AutoConfig.for_model(**read("base/config.json") | {"num_hidden_layers": 1})
    train(overrides(f"{{{key} = 1}}"), like=load("base", config=shallow))
    model, report = load(export(), output_loading_info=True)
    assert model.config.num_hidden_layers == 1 and not any(report.values())
