"""Adapters as peft makes them, in and out of the trainer."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.training.releases import (  # noqa: F401
    CHAT,
    CHAT_TOKENS,
    CHATML,
    GLM,
    TOKENS,
    attempt,
    changed,
    edit_weights,
    export,
    load,
    overrides,
    read,
    release,
    texts,
    train,
    weights,
    words,
    write_data,
    write_tokenizer,
)
from torchtitan_packing.cli.main import main
from torchtitan_packing.config import parse_config
from torchtitan_packing.training.added_tokens import find_added_tokens
from torchtitan_packing.training.plan import plan_preview

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")


def save_adapter(model=None, **options):
    """Writes `adapter`, with every trained weight moved from its start."""
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "up_proj"]} | options)
    adapted = get_peft_model(model or load("base"), config)
    for weight in adapted.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained("adapter")
    return adapted.eval()


def edit_adapter_config(**fields):
    Path("adapter/adapter_config.json").write_text(json.dumps(read("adapter/adapter_config.json") | fields))


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"bias": "all"}),
        (False, {"lora_bias": True, "target_modules": ["q_proj"]}),
        (False, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}, "layers_to_transform": [1]}),
        (False, {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["up_proj"]}),
        (False, {"target_modules": ["embed_tokens", "q_proj"]}),
        (True, {"target_modules": ["embed_tokens", "q_proj"]}),
        (True, {"modules_to_save": ["embed_tokens", "norm"]}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, {"modules_to_save": ["mlp"], "target_modules": ["q_proj"]}),
        (False, {"trainable_token_indices": {"embed_tokens": [0, 70], "lm_head": [71]}}),
        (False, {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
        (False, {"init_lora_weights": "orthogonal"}),
        (
            False,
            {
                "use_bdlora": {
                    "target_modules_bd_a": ["q_proj"],
                    "target_modules_bd_b": ["up_proj"],
                    "nblocks": 2,
                }
            },
        ),
    ],
    ids=str,
)
def test_an_adapter_goes_on_as_peft_computes_it(tied, options):
    release("qwen2", tie_word_embeddings=tied)
    if unknown := options.keys() - {field.name for field in dataclasses.fields(LoraConfig)}:
        pytest.skip(f"this peft has no {unknown}")
    save_adapter(**options)
    adapted = PeftModel.from_pretrained(load("base"), "adapter")
    train(start="adapter", like=adapted)
    trained = PeftModel.from_pretrained(load("base"), export("--adapter", output="trained"))(TOKENS).logits
    torch.testing.assert_close(trained, load(export())(TOKENS).logits, atol=1e-4, rtol=0)
    if "embed_tokens" not in str(options):
        assert not any("embed_tokens" in name for name in weights("trained"))
    assert 1e-3 < (trained - adapted(TOKENS).logits).abs().max() < 1


@pytest.mark.parametrize(
    "fields",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"revision": "step-1000"},
        {"init_lora_weights": "OLoRA"},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "mica"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [70]},
        {"kasa_config": {"beta": 1e-4}},
        {"option_of_a_later_peft": True},
    ],
    ids=str,
)
def test_an_option_that_is_not_honoured_is_refused_by_name(fields, capsys):
    release("qwen2")
    save_adapter()
    edit_adapter_config(**fields, unset_option_of_a_later_peft=None)
    [(key, value)] = fields.items()
    assert attempt(start="adapter") == 1
    assert f"has {key} = {json.dumps(value)}, which" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("targets", "tied"), [(["q_proj"], False), (["q_proj"], True), (["embed_tokens"], True)]
)
@pytest.mark.parametrize("rows", [257, 264])
def test_an_adapter_that_brings_its_own_embeddings_keeps_them(targets, tied, rows):
    release("qwen2", vocab_size=rows, tie_word_embeddings=tied)
    model = load("base")
    model.resize_token_embeddings(max(rows, 259))
    for table in model.get_input_embeddings(), model.get_output_embeddings():
        table.weight.data[250:259] = torch.randn(9, 32)
    adapted = save_adapter(model, target_modules=targets)
    adapted.save_pretrained("adapter", save_embedding_layers=True)
    write_tokenizer("adapter", CHAT_TOKENS, chat_template=CHATML)
    write_data([{"messages": CHAT}] * 4)
    train(start="adapter", like=adapted)

    tokens = torch.arange(240, 259)[None]
    resized = load("base")
    resized.resize_token_embeddings(max(rows, 259))
    trained = PeftModel.from_pretrained(resized, export("--adapter", output="trained"))(tokens).logits
    torch.testing.assert_close(trained, load(export())(tokens).logits, atol=1e-4, rtol=0)


def export_error(capsys, *flags):
    capsys.readouterr()
    assert main(["export", "--output", "refused", "--job.dump_folder", "run", *flags]) == 1
    assert not Path("refused").exists()
    return capsys.readouterr().err


def test_a_bias_that_cannot_be_merged_is_refused_and_stays_in_the_adapter(capsys):
    release("qwen2")
    save_adapter(lora_bias=True)
    train(start="adapter")
    assert "export with --adapter" in export_error(capsys)
    assert any(name.endswith("up_proj.lora_B.bias") for name in weights(export("--adapter")))


@pytest.mark.parametrize(
    ("model_type", "fields", "flags", "named"),
    [
        ("llama", {}, overrides('{rope_scaling = {rope_type = "linear", factor = 4.0}}'), "rope_scaling"),
        ("qwen2", {}, overrides("{num_hidden_layers = 1}"), "num_hidden_layers"),
        (
            "llama",
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
            "--model.max_seq_len 999",
            "max_pos",
        ),
        ("glm4_moe", GLM, "--moe.bias_update_rate 0.1", "moe.bias_update_rate"),
    ],
)
def test_no_adapter_is_exported_without_the_runs_other_changes(model_type, fields, flags, named, capsys):
    release(model_type, **fields)
    train("--lora.rank 2", flags)
    error = export_error(capsys, "--adapter")
    assert named in error and "Export the merged model" in error
    load(export())


def test_overrides_that_change_no_logit_leave_the_adapter_whole():
    release("llama")
    train("--lora.rank 2 --model.max_seq_len 999", overrides("{attention_dropout = 0.1}"))
    adapted = PeftModel.from_pretrained(load("base"), export("--adapter", output="adapter"))
    torch.testing.assert_close(adapted(TOKENS).logits, load(export())(TOKENS).logits, atol=1e-4, rtol=0)


# The rows of added tokens


def trained_rows():
    """The ids whose rows the run's adapter holds."""
    indices = read(f"{export('--adapter', output='adapter')}/adapter_config.json")["trainable_token_indices"]
    return sorted({i for ids in (indices or {}).values() for i in ids})


def set_rows(rows_of):
    tables = {name: value for name, value in weights("base").items() if len(value) == 272}
    edit_weights(
        {name: torch.cat([table[:257], rows_of(name, table[257:])]) for name, table in tables.items()}
    )


@pytest.mark.parametrize(
    ("folder", "spare_rows"), [("words", "equal"), ("words", "random"), ("base", "equal")]
)
def test_lora_learns_a_word_that_was_added_in_a_spare_row(folder, spare_rows):
    release("qwen3", vocab_size=272, head_dim=8, num_hidden_layers=1)
    if spare_rows == "equal":
        set_rows(lambda _, rows: rows[0].expand(15, -1))
    tokenizer = write_tokenizer(folder)
    tokenizer.add_tokens(["moored", "adrift"])
    tokenizer.save(f"{folder}/tokenizer.json")
    write_data([{"text": "Barge moored"}] * 8)
    train(f"--model.hf_assets_path {folder} --lora.rank 8 --optimizer.lr 3e-2 --training.steps 25")
    prompt = torch.tensor([[0, *tokenizer.encode("Barge ").ids]])
    assert load(export())(prompt).logits[0, -1].softmax(0)[257] > 0.9
    assert trained_rows() == [257, 258]


def test_runs_of_white_space_in_the_base_models_tokenizer_get_no_rows():
    release("qwen3", vocab_size=272, head_dim=8, num_hidden_layers=1)
    set_rows(lambda _, rows: rows[0].expand(15, -1))
    tokenizer = write_tokenizer("base")
    tokenizer.add_tokens([" " * 23, "\t" * 9, "\n" * 30, "▁" * 30])
    tokenizer.save("base/tokenizer.json")
    write_data([{"text": "Barge moored"}] * 8)
    train("--lora.rank 2")
    assert trained_rows() == []


@pytest.mark.parametrize(
    ("tied", "moved_by", "stops_on", "rows"),
    [
        (True, 0.15, 258, []),
        (False, 0.15, 258, []),
        (True, 0.02, 258, [257, 258]),  # a base model whose config was edited to stop on the token
        (True, 0.15, 0, [257, 258]),
    ],
)
def test_a_chat_model_gets_no_rows_for_its_own_template(tied, moved_by, stops_on, rows):
    release("llama", vocab_size=272, tie_word_embeddings=tied, eos_token_id=stops_on)
    write_tokenizer("base", CHAT_TOKENS, chat_template=CHATML)

    def after_tuning(name, spare):
        result = spare[-1].repeat(15, 1)
        moved = slice(1, 2) if name == "lm_head.weight" else slice(2)  # A turn's start is never a target.
        result[moved] += moved_by * spare[moved]
        return result

    set_rows(after_tuning)
    write_data([{"messages": CHAT}] * 4)
    train("--lora.rank 2")
    assert trained_rows() == rows


@pytest.mark.parametrize(("name", "rows"), [("SmolLM2-135M-Instruct", set()), ("SmolLM2-135M", {1, 2})])
def test_smollm2s_chat_tokens_get_rows_only_in_the_base_model(name, rows, hub_model):
    base = hub_model(f"HuggingFaceTB/{name}", weights=True)
    write_data([{"messages": CHAT}] * 4)
    flags = ["--lora.rank 2", ["--data.chat_template", CHATML]]
    plan, inputs = plan_preview(parse_config(words(flags, str(base))))
    added = find_added_tokens(inputs.listed(plan.stages[0]), str(base))
    assert set(inputs.spec.matched_to(str(base), added).lora.tokens) == rows
