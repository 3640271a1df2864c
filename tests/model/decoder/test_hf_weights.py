import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.model.reference import lively, logits_of, plain_config, small_config
from torchtitan_packing import DecoderSpec, HuggingFaceTokenizer
from torchtitan_packing.errors import UserError
from torchtitan_packing.model import hf_writing
from torchtitan_packing.model.decoder.config import RoPEScalingArgs
from torchtitan_packing.model.decoder.hf_weights import config_from_hf, load_hf_weights
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.model.hf_files import is_hf_model
from torchtitan_packing.model.spec import AddedTokens
from torchtitan_packing.training.export.folder import export_hf

transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(40)[None]
SCALING = RoPEScalingArgs(4.0, 1.0, 4.0, 32)
CONFIGS = {
    "llama": plain_config(rope_scaling_args=SCALING, head_dim=12, norm_eps=0.01),
    "tied": plain_config(rope_scaling_args=None, enable_weight_tying=True),
    "mistral": small_config(layer_kinds=("sliding",)),
    "ministral": small_config(layer_kinds=("full", "sliding")),
}


def export(folder, config=CONFIGS["llama"], **options):
    model = lively(config)
    export_hf(model.state_dict(), DecoderSpec(config), folder, context_length=64, **options)
    return model


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_out_to_transformers_and_back(tmp_path, monkeypatch, name):
    monkeypatch.setattr(hf_writing, "SHARD_BYTES", 200_000)
    model = export(tmp_path / "ours", CONFIGS[name])
    assert len(list(tmp_path.glob("ours/*.safetensors"))) > 1
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "ours", output_loading_info=True
    )
    assert not any(info.values())
    assert theirs.config.max_position_embeddings == 64
    torch.testing.assert_close(theirs(TOKENS).logits, model(TOKENS), atol=1e-4, rtol=0)

    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="100KB")
    assert torch.equal(Decoder.from_pretrained(tmp_path / "theirs")(TOKENS), model(TOKENS))


def test_smollm2_trains_and_goes_back(tmp_path, hub_model):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M", weights=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = ["The capital of France is Paris.", "def add(a, b):\n    return a + b"]
    documents = [torch.tensor(tokenizer.encode(text)) for text in texts]
    batch = {"input": torch.cat(documents)[None], "seq_lens": torch.tensor([[len(d) for d in documents]])}
    labels = torch.cat([document.roll(-1) for document in documents])

    @torch.no_grad()
    def in_transformers(path):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        return torch.cat([theirs(document[None]).logits for document in documents], dim=1)

    model, before = Decoder.from_pretrained(folder), in_transformers(folder)
    torch.testing.assert_close(logits_of(model, batch), before, atol=1e-3, rtol=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        torch.nn.functional.cross_entropy(logits_of(model, batch)[0], labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    template = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    ours = HuggingFaceTokenizer(folder, bos_token="<|im_start|>", eos_token="<|im_end|>")
    extras = {"tokenizer": ours, "chat_template": template}
    export_hf(model.state_dict(), DecoderSpec(model.config), tmp_path / "out", context_length=4096, **extras)
    after = in_transformers(tmp_path / "out")
    torch.testing.assert_close(logits_of(model, batch), after, atol=1e-3, rtol=0)
    assert (after - before).abs().max() > 0.1

    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.encode(texts[1]) == documents[1].tolist()
    assert (exported.bos_token_id, exported.eos_token_id, exported.model_max_length) == (1, 2, 4096)
    assert exported.apply_chat_template([{"role": "user", "content": "é"}], tokenize=False) == "<é>"
    (tmp_path / "out" / "model.safetensors").unlink()


def test_torchtitans_tokenizer_keeps_its_ids(tmp_path, shared):
    export(tmp_path, tokenizer=HuggingFaceTokenizer(shared / "torchtitan" / "tokenizer"))
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (exported.bos_token_id, exported.eos_token_id, len(exported)) == (2002, 2003, 2004)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}, "Qwen2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks the key 'factor'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"num_hidden_layers": 3}, "lacks the weight 'model.layers.2."),
        ({"vocab_size": 100}, r"is \[97, 64\], but"),
        ({"hidden_size": "64"}, "hidden_size"),
    ],
)
def test_what_the_decoder_lacks_is_refused_by_name(tmp_path, changes, message):
    export(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        Decoder.from_pretrained(tmp_path)


def test_damaged_folders_are_named(tmp_path):
    export(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"model.norm.weight": torch.ones(64, dtype=torch.int8)}, tmp_path / "other")
    (tmp_path / "other").rename(file)
    with pytest.raises(UserError, match="model.norm.weight .*int8"):
        Decoder.from_pretrained(tmp_path)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(UserError, match="Cannot read .*model.safetensors"):
        Decoder.from_pretrained(tmp_path)
    file.unlink()
    with pytest.raises(UserError, match="holds no weights"):
        Decoder.from_pretrained(tmp_path)
    with pytest.raises(UserError, match="neither a folder nor a hub id"):
        Decoder.from_pretrained(tmp_path / "absent")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UserError, match="Cannot read .*config.json"):
        Decoder.from_pretrained(tmp_path)


def test_loading_into_a_model_with_other_settings(tmp_path):
    source = export(tmp_path / "tied", CONFIGS["tied"])
    untied = Decoder(plain_config())
    load_hf_weights(untied, tmp_path / "tied")
    assert torch.equal(untied.output.weight, source.tok_embeddings.weight)
    with pytest.raises(UserError, match="heads of width 16"):
        load_hf_weights(Decoder(plain_config(n_heads=8, n_kv_heads=4)), tmp_path / "tied")
    export(tmp_path / "untied", plain_config())
    with pytest.raises(UserError, match="has an LM head of its own"):
        DecoderSpec(source.config).matched_to(tmp_path / "untied", AddedTokens())


def test_recognising_a_model(tmp_path, monkeypatch):
    export(tmp_path / "outputs" / "model", dtype=torch.bfloat16)
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "outputs" / "model" / "config.json"
    file.write_text(file.read_text(), encoding="utf-8-sig")
    assert config_from_hf("outputs/model").rope_scaling_args == SCALING
    assert load_file("outputs/model/model.safetensors")["lm_head.weight"].dtype == torch.bfloat16
    paths = ["outputs/model", "owner/name", "outputs", "outputs/step-7", "/absent/folder", "./a/b"]
    assert [is_hf_model(path) for path in paths] == [True, True, False, False, False, False]


def test_a_refused_export_writes_nothing(tmp_path):
    with pytest.raises(UserError, match="chunked"):
        export(tmp_path / "out", small_config())
    with pytest.raises(UserError, match="tok_embeddings.weight is missing"):
        export_hf({}, DecoderSpec(plain_config()), tmp_path / "out", context_length=8)
    assert not list(tmp_path.iterdir())
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="already exists"):
        export(tmp_path)
