"""`estimate`, on models of the users' size. The tests of the fake device hold its peak against the trainer's."""

import json
from pathlib import Path

import pytest

from tests.support.tiny_models import tiny_config
from tests.training.plan.jobs import refusal, report, words, write
from torchtitan_packing.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
OWN = "--model.hf_assets_path builtin --training.dataset builtin --validation.no_enable"
LLAMA = f"--job.config_file {ROOT}/configs/llama3_8b.toml {OWN}"
ONE_B = f"--model.flavor 1B {OWN} --training.steps 10"


def test_the_figures_of_llama_3_8b():
    flags = "--training.global_batch_size 128 --training.steps 1000 --packing.order stream"
    found = report("estimate", "--ranks 8", LLAMA, flags)
    assert found["parameters"] == found["trained_parameters"] == 8_030_261_248
    assert found["tokens"] == 1000 * 128 * 8192
    assert found["checkpoint_gib"] == pytest.approx(12 * 8_030_261_248 / 2**30, rel=1e-3)
    # The built-in documents are short, so attention adds little to 6 FLOPs for each weight but the embeddings.
    assert found["flops"] == pytest.approx(6 * (8_030_261_248 - 128_256 * 4096) * found["tokens"], rel=0.01)
    [stage] = found["stages"]
    assert (stage["start_step"], stage["seq_len"], stage["to_fit"]) == (1, 8192, [])
    assert 16 * 8_030_261_248 / 8 / 2**30 < stage["peak_gib"] < 40


def test_long_documents_cost_more_flops():
    Path("long.jsonl").write_text(json.dumps({"input_ids": [5] * 16385}) + "\n")
    write("short.jsonl", 50)
    flags = ONE_B, "--training.seq_len 8192 --packing.order stream --training.dataset"
    long, short = (report("estimate", *flags, f"{name}.jsonl") for name in ("long", "short"))
    attention = 12 * 16 * 2048 * 8192 / 2  # 16 layers of width 2,048, and half of the keys on average
    assert (long["flops"] - short["flops"]) / long["tokens"] == pytest.approx(attention, rel=0.01)


def test_unset_keys_give_way_to_the_card_and_the_batch_stays():
    def stages(*flags):
        found = report("estimate", ONE_B, *flags)
        chosen = [(s["activation_checkpoint"], s["local_batch_size"], s["to_fit"]) for s in found["stages"]]
        return chosen, found["tokens"]

    small = "--training.seq_len 2048 --packing.order stream"
    assert stages(small) == ([("selective", 8, [])], 10 * 8 * 2048)
    later = "--training.global_batch_size 8 --training.stages [{start_step=6,seq_len=131072}]"
    assert stages(small, later)[0] == [("full", 8, []), ("full", 1, [])]
    [(mode, rows, to_fit)], tokens = stages(small, "--model.n_layers 32 --activation_checkpoint.mode none")
    assert mode == "none" and rows < 8 and to_fit == [] and tokens == 10 * 8 * 2048


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (
            "--ranks 8 --activation_checkpoint.mode none --training.seq_len 16384",
            ['activation_checkpoint.mode = "full"'],
        ),
        ("--ranks 1", ['activation_checkpoint.mode = "full"', "2 ranks"]),
        (
            "--ranks 8 --activation_checkpoint.mode full --training.seq_len 131072",
            ["parallelism.context_parallel_degree = 2"],
        ),
    ],
)
def test_a_stage_that_does_not_fit_gets_the_first_settings_that_do(flags, settings, capsys):
    [stage] = report("estimate", LLAMA, flags)["stages"]
    assert stage["to_fit"] == settings and stage["peak_gib"] > 71
    assert main(["estimate", *words([LLAMA, flags])]) == 0
    shown = capsys.readouterr().out
    assert f"fits with {' and '.join(settings)}." in shown and "H100 hours at 40% MFU" in shown


def test_a_lora_needs_only_the_config_of_its_base_model():
    fields = {"model_type": "qwen3", "num_hidden_layers": 4, "torch_dtype": "bfloat16", "vocab_size": 1000}
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(fields))
    found = report("estimate", f"--checkpoint.initial_load_path base {OWN} --training.steps 1 --lora.rank 8")
    adapters = 4 * 8 * (4 * (4096 + 4096) + 3 * (4096 + 22016))
    assert found["trained_parameters"] == adapters
    assert found["checkpoint_gib"] == pytest.approx(12 * adapters / 2**30, rel=1e-3)


@pytest.mark.parametrize("model_type", ["gpt_oss", "lfm2", "llama4_text", "gemma3n_text", "bloom"])
def test_models_that_read_their_tensors_or_share_them_between_blocks_are_counted(model_type):
    tiny_config(model_type, vocab_size=1000).save_pretrained("base")
    flags = (
        f"--checkpoint.initial_load_path base {OWN} --training.steps 1 --lora.rank 2 --training.seq_len 64"
    )
    one, two = (report("estimate", flags, f"--training.local_batch_size {rows}") for rows in (1, 2))
    assert 0 < one["stages"][0]["peak_gib"] < two["stages"][0]["peak_gib"]


def test_a_scan_over_too_many_tokens_is_refused_early(monkeypatch):
    monkeypatch.setattr("torchtitan_packing.training.plan.trace.MOST_OPERATORS", 5000)
    tiny_config("mamba", vocab_size=1000).save_pretrained("base")
    flags = f"--checkpoint.initial_load_path base {OWN} --training.steps 1 --training.local_batch_size 1"
    assert report("estimate", flags, "--training.seq_len 4")["stages"][0]["peak_gib"] > 0
    assert "over 5,000 operators" in refusal("estimate", flags, "--training.seq_len 8192", command=main)


def test_what_the_trainer_would_refuse_is_refused():
    def message(flags):
        return refusal("estimate", ONE_B, flags, command=main)

    assert "do not multiply to the 8" in message("--ranks 8 --parallelism.data_parallel_replicate_degree 3")
    assert "must divide model.n_heads" in message("--ranks 64 --parallelism.context_parallel_degree 64")
