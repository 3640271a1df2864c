"""The trainer's CUDA path on fake tensors: devices, dtypes, shapes, host syncs and compiled graphs."""

import json
import re
from pathlib import Path

import pytest

from scripts.bench import real_size
from tests.cuda import launch

JOB = """--training.steps 2 --training.seq_len 64 --training.local_batch_size 2 --packing.window_rows 8
    --debug.seed 0"""
ONE_LAYER = "--model.n_layers 1"
AS_8B = (
    "--compile.enable --activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op"
)
MANY = """--parallelism.context_parallel_degree 2 --parallelism.data_parallel_replicate_degree 2
    --training.global_batch_size 8 --validation.dataset builtin_validation --validation.steps 1"""
TRANSFORMERS = "--model.name transformers --model.tokenizer_path builtin --model.hf_assets_path"
MISTRAL = {"model_type": "mistral", "num_hidden_layers": 1, "sliding_window": 16, "vocab_size": 2048}
MISTRAL |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
# Phi joins the rotated and the plain part of each head, which leaves q in the order of its heads.
PHI = MISTRAL | {"model_type": "phi", "sliding_window": None}
GEMMA2 = MISTRAL | {"model_type": "gemma2", "head_dim": 16}
MIXTRAL = MISTRAL | {"model_type": "mixtral", "num_local_experts": 4}
GPT_OSS = GEMMA2 | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}
ODD = MISTRAL | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 30,
}
# Some micro-batches of each step have shared prefixes, and some have none.
TREES = """--training.dataset answers.jsonl --packing.share_prefixes tree --training.global_batch_size 32
    --parallelism.context_parallel_degree 2"""
KERNELS = {"varlen": "torch_attn::_varlen_attn_backward", "flex": "flex_attention_backward"}

# The flags, and the backend that must run.
SOUND = {
    "auto, as the 8B config has it": (f"{ONE_LAYER} {AS_8B}", "varlen"),
    "auto, with windows, odd heads and many ranks": (
        f"--model.flavor tiny_mixed --model.head_dim 12 {MANY}",
        "varlen",
    ),
    "shared prefixes": (f"{ONE_LAYER} {AS_8B} {TREES}", "varlen"),
    "auto in float32": (
        f"{ONE_LAYER} --training.mixed_precision_param float32 --training.dtype bfloat16",
        "flex",
    ),
    "auto with wide heads": (f"{ONE_LAYER} --model.head_dim 320 {AS_8B}", "flex"),
    "sdpa": (f"{ONE_LAYER} --model.attn_type sdpa", "sdpa"),
    "transformers, auto": (f"{TRANSFORMERS} mistral {AS_8B}", "varlen"),
    "Phi, one row": (f"{TRANSFORMERS} phi {AS_8B} --training.local_batch_size 1", "varlen"),
    "transformers, flex": (f"{TRANSFORMERS} mistral --model.attn_type flex", "flex"),
    "a soft cap, auto": (f"{TRANSFORMERS} gemma2", "flex"),
    "sinks, compiled": (f"{TRANSFORMERS} gpt_oss {AS_8B} --parallelism.context_parallel_degree 2", "flex"),
    "experts of an odd width": (f"{TRANSFORMERS} qwen3_moe", "varlen"),
    "experts, auto": (f"{TRANSFORMERS} mixtral", "varlen"),
    "transformers, sdpa and LoRA": (f"{TRANSFORMERS} mistral --model.attn_type sdpa --lora.rank 2", "sdpa"),
}


LARGE = """--model.flavor 8B --model.hf_assets_path builtin --model.n_layers 3 --training.steps 2
    --training.seq_len 4096"""
# The flags, and the ranks.
ESTIMATED = {
    "one rank": ("--training.local_batch_size 1 --activation_checkpoint.mode none", 1),
    "replicas that split rows": (
        "--parallelism.data_parallel_replicate_degree 2 --parallelism.context_parallel_degree 2 "
        "--parallelism.fsdp_reshard_after_forward never --activation_checkpoint.selective_ac_option op",
        8,
    ),
    "too large for the defaults": ("--model.n_layers 14", 1),
}


def case(flags, fault=None):
    return f"{JOB} {flags}".split(), 4, fault


def write_answers(file):
    """One prompt in four has several answers."""
    records = [
        {"prompt": f"{prompt} is " * 3, "completion": f" {answer}" * (1 + prompt % 3)}
        for prompt in range(200)
        for answer in range(1 if prompt % 4 else 6)
    ]
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


def check_step(run, backend):
    assert "error" not in run, run["error"]
    step = run["steps"][-1]
    assert f"{backend} attention, on 4 cuda rank(s)" in run["log"]
    assert ("runs on FlashAttention 2" in run["log"]) == (backend == "varlen")
    assert {name for name, kernel in KERNELS.items() if kernel in step["operators"]} == {backend} - {"sdpa"}
    # The gradient's norm and the losses, however many micro-batches there are.
    assert len(step["syncs"]) == 2, step["syncs"]
    assert step["graphs"] == 0 and step["peak"] == pytest.approx(run["steps"][0]["peak"], rel=0.1)


def check_estimate(run):
    assert "error" not in run, run["error"]
    planned_gib = float(re.search(r"about ([\d.]+) GiB of tensors", run["log"])[1])
    assert planned_gib == pytest.approx(run["steps"][-1]["peak"] / 2**30, rel=0.15)


def check_benchmark(hasty, whole):
    """What the benchmark leaves out changes none of its figures."""
    assert "error" not in hasty | whole, (hasty | whole)["error"]
    assert real_size.figures(hasty["steps"]) == real_size.figures(whole["steps"])
    parameters = int(re.search(r"Model: ([\d,]+)", hasty["log"])[1].replace(",", ""))
    # Each of 4 ranks holds its share of the weights, the gradients and AdamW's two moments, in float32.
    assert hasty["steps"][-1]["peak"] > parameters / 4 * 16


@pytest.mark.skipif(bool(obstacle := launch.obstacle("fake_device")), reason=str(obstacle))
def test_the_trainer_on_cuda(subtests):
    """One process serves all cases, as starting it costs more than any of them."""
    for config in (MISTRAL, PHI, GEMMA2, MIXTRAL, GPT_OSS, ODD):
        Path(config["model_type"]).mkdir()
        Path(config["model_type"], "config.json").write_text(json.dumps(config))
    write_answers(Path("answers.jsonl"))
    cases = {name: case(flags) for name, (flags, _) in SOUND.items()}
    cases |= {
        fault: case(ONE_LAYER, fault) for fault in ("frequencies on the host", "boundaries on the host")
    }
    job = real_size.write_job(real_size.Run("Gemma-3-1B", "dense", 4), Path("job").resolve(), layers=1)
    cases |= dict.fromkeys(["in haste", "at leisure"], (job, 4))
    cases |= {name: (f"{LARGE} {flags}".split(), ranks) for name, (flags, ranks) in ESTIMATED.items()}
    runs = launch.call("fake_device", "tests.cuda.fake_runs:train_each", cases, ["in haste", *ESTIMATED])
    for name in "in haste", *ESTIMATED:
        with subtests.test(f"the estimate: {name}"):
            check_estimate(runs[name])
    with subtests.test("the plan fits the card"):
        assert "activation_checkpoint.mode = full" in runs["too large for the defaults"]["log"]
        assert runs["too large for the defaults"]["steps"][-1]["peak"] < 0.9 * (80 << 30)
        assert "A micro-batch of 1 x 8192 tokens fits" in runs["at leisure"]["log"]
    with subtests.test("the benchmark at real size"):
        check_benchmark(runs["in haste"], runs["at leisure"])
    for name, (_, backend) in SOUND.items():
        with subtests.test(name):
            check_step(runs[name], backend)
    assert "aten::addmm.dtype_out" in runs["sdpa"]["steps"][-1]["operators"]  # the LM head's gradient
    assert "aten::_flash_attention_backward" in runs["shared prefixes"]["steps"][-1]["operators"]
    assert "aten::_grouped_mm" in runs["experts, auto"]["steps"][-1]["operators"]
    assert re.search("two (different )?devices", runs["frequencies on the host"].get("error", ""))
    # FSDP moves these to the device itself, and makes the host wait for that.
    assert len(runs["boundaries on the host"]["steps"][-1]["syncs"]) > 2
