"""Takes well-known released models, shrunk and with random weights, through the trainer and `export`.

released.jsonl lists the fields of each model's config.json, in the spelling of its release. They were read
from the copies in MLC LLM's presets, NVIDIA's aiconfigurator and other public code. Bookkeeping fields are left
out, and long lists are cut short. gpt-oss and DeepSeek-V3 have their quantization_config, and weights in that
form. The others are unquantized. Each model is checked three ways:

  loss    the first loss equals that of transformers on each document alone
  export  after a step at learning rate 0, the export has the base folder's files, tensors and config values,
          for a base stored in float32 and for one stored in bfloat16. A quantized base counts as unpacked.
  LoRA    with the default targets, the loss falls, every kind of expert changes, and the merged export gives
          the trainer's next loss

Dropout is switched off through `model.overrides` for the two checks of a loss.
"""

import argparse
import contextlib
import io
import json
import re
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # for the helpers in tests/

from tests.support.quantized import quantize
from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer
from torchtitan_packing.cli.main import main as command
from torchtitan_packing.config import parse_config
from torchtitan_packing.train import main as train
from torchtitan_packing.training.plan import plan_preview

TOKENIZER = HuggingFaceTokenizer("builtin")
# A field that is a positive integer takes the value of the first pattern that is its whole name.
SIZES = {
    r"vocab_size": 864,
    r"(num_hidden|n)_layers?|depth": 2,
    r"first_k_dense_replace|attn_layer_offset": 1,
    r"sliding_window_pattern|attn_layer_period|full_attention_interval|n_groups?|topk_group": 2,
    r"(num|n|num_local|n_routed)_experts": 8,
    r"num_experts_per_tok|experts_per_token": 2,
    r"qk_.ope_head_dim|rotary_dim": 8,
    r"(.*_)?(n|num|attention)_(.*_)?heads?": 4,
    r".*head_dim|.*rank|.*state_size|chunk_size": 16,
    r"sliding_window|attention_chunk_size": 16,
    r".*hidden_size|n_embd": 64,
    r".*intermediate_size.*|n_inner": 32,
}
JOB = """--training.dataset data.jsonl --training.seq_len 64 --training.local_batch_size 1 --training.steps 3
    --checkpoint.initial_load_path base --lr_scheduler.warmup_steps 1 --lr_scheduler.decay_ratio 0
    --metrics.log_freq 1 --debug.seed 0"""


def shrunk(fields: dict[str, Any]) -> dict[str, Any]:
    small = {
        key: shrunk(value) if key in ("text_config", "vision_config") else value
        for key, value in fields.items()
    }
    for key, value in fields.items():
        if key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            token = TOKENIZER.bos_id if key == "bos_token_id" else TOKENIZER.eos_id
            small[key] = [token, 7] if isinstance(value, list) else token
        elif type(value) is int and value > 0:
            small[key] = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), value)
    if (
        fields.get("num_key_value_heads", 0) < fields.get("num_attention_heads", 0)
        and "num_key_value_heads" in fields
    ):
        small["num_key_value_heads"] = min(2, fields["num_key_value_heads"])
    if "layer_types" in fields:
        small["layer_types"] = list(dict.fromkeys(fields["layer_types"]))
    if "hybrid_override_pattern" in fields:
        small |= {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3}
    if "attention_chunk_size" in fields:
        small["num_hidden_layers"] = 4  # Only every fourth layer has full attention.
    return small


def release(fields: dict[str, Any], dtype: torch.dtype) -> None:
    """Writes the folder `base` as a release would have it, with a tensor that no model has a place for.

    The folder `plain` has the same model, unpacked.
    """
    quantization = fields.get("quantization_config")
    fields = {key: value for key, value in fields.items() if key != "quantization_config"}
    shutil.rmtree("base", ignore_errors=True)
    shutil.copytree(TOKENIZER.folder, "base")
    name = str(dtype).removeprefix("torch.")
    text = re.sub(r'(?<=dtype": ")b?float16', name, json.dumps(fields, indent=2))
    Path("base/config.json").write_text(text)
    config = transformers.AutoConfig.from_pretrained("base", trust_remote_code=False)
    torch.manual_seed(0)
    model = getattr(transformers, fields["architectures"][0])._from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.generation_config.eos_token_id = TOKENIZER.eos_id
    model.to(dtype).save_pretrained("base")
    Path("base/config.json").write_text(text)
    tensors = {name: value.clone() for name, value in load_file("base/model.safetensors").items()}
    tensors["mtp.eh_proj.weight"] = torch.rand(64, 128, dtype=dtype if quantization else torch.float32)
    save_file(tensors, "base/model.safetensors", {"format": "pt"})
    shutil.copytree("base", "plain", dirs_exist_ok=True)
    if quantization:
        unpacked = quantize(Path("base"), quantization)
        Path("plain/config.json").write_text(text + "\n")
        # Scales that are powers of two give values that bfloat16 holds exactly.
        unpacked = {key: value.to(dtype) for key, value in unpacked.items()}
        save_file(unpacked, "plain/model.safetensors", {"format": "pt"})


def run(name: str, *flags: str, step: int = 1) -> list[float]:
    """Trains, exports `step` to `name`, and returns the losses."""
    words = [*JOB.split(), "--job.dump_folder", f"{name}-run", *flags]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        failed = train(words) or command(["export", "--output", name, "--step", str(step), *words])
    assert not failed, errors.getvalue().rpartition("error: ")[2].strip()
    return [json.loads(line)["loss"] for line in Path(f"{name}-run/metrics.jsonl").read_text().splitlines()]


@torch.no_grad()
def loss_alone(folder: str, step: int) -> float:
    """transformers' loss on the documents of a step, each on its own."""
    fields = json.loads(Path(folder, "config.json").read_text())
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if quantization := fields.get("quantization_config"):
        kinds = {"mxfp4": transformers.Mxfp4Config, "fp8": transformers.FineGrainedFP8Config}
        options["quantization_config"] = kinds[quantization["quant_method"]](dequantize=True)
    model = getattr(transformers, fields["architectures"][0]).from_pretrained(folder, **options)
    plan, inputs = plan_preview(parse_config(JOB.split()))
    row, labels = next(islice(HuggingFaceTextDataset.of(inputs.listed(plan.stages[0])), step - 1, None))
    lengths = row["seq_lens"][row["seq_lens"] > 0].tolist()
    logits = [model(input_ids=ids[None], use_cache=False).logits[0] for ids in row["input"].split(lengths)]
    return F.cross_entropy(torch.cat(logits), labels).item()


def check_export(folder: str) -> None:
    files = {file.name for file in Path("plain").iterdir()}
    assert files == {file.name for file in Path(folder).iterdir()}, "other files"
    for name in files - {"model.safetensors"}:
        assert Path(folder, name).read_bytes() == Path("plain", name).read_bytes(), f"another {name}"
    ours, theirs = (load_file(f"{each}/model.safetensors") for each in (folder, "plain"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def check(fields: dict[str, Any]) -> str:
    """Raises at the first check that fails, and otherwise returns the row's figures."""
    texts = ["The barge left at dawn.", "Rain fell on the harbour all day, and no boat came in before night."]
    Path("data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    dropouts = [
        key for key, value in fields.items() if re.search("pdrop$|(?<!first)_dropout$", key) and value
    ]
    no_dropout = ["--model.overrides", "{" + ", ".join(f"{key} = 0.0" for key in dropouts) + "}"]
    is_quantized = "quantization_config" in fields
    for dtype in [torch.bfloat16] if is_quantized else [torch.bfloat16, torch.float32]:
        release(fields, dtype)
        first = run(str(dtype), "--training.steps", "1", "--optimizer.lr", "0")[0]
        check_export(str(dtype))
    if dropouts:
        first = run("full", "--training.steps", "1", *no_dropout)[0]
    flags = "--optimizer.lr 3e-3 --lora.rank 4 --checkpoint.interval 2 --checkpoint.export_dtype float32"
    losses = run("lora", *flags.split(), *no_dropout, step=2)
    right = loss_alone("base", 1)
    errors = [abs(first / right - 1), abs(losses[0] / right - 1), abs(losses[2] / loss_alone("lora", 3) - 1)]
    assert max(errors) < 1e-5, f"relative errors of the losses: {errors}"
    assert losses[2] < losses[0], "LoRA does not lower the loss"
    before, after = (load_file(f"{each}/model.safetensors") for each in ("plain", "lora"))
    changed = {name for name in before if not before[name].float().equal(after[name])}
    experts = {name for name in before if ".experts." in name and "bias" not in name}
    kinds = [{re.sub(r"\.\d+", "", name) for name in names} for names in (experts, changed)]
    assert kinds[0] <= kinds[1], "LoRA leaves experts unchanged"
    return f"{max(errors):.0e} | {len(changed)} of {len(before)}"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the models' names")
    pattern = parser.parse_args(argv).pattern
    failures = 0
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| model | largest relative error of a loss | tensors that LoRA changes |\n|---|---|---|")
    for model in map(json.loads, Path(__file__).with_suffix(".jsonl").read_text().splitlines()):
        if re.search(pattern, model["name"]):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                try:
                    result = check(shrunk(model["config"]))
                except Exception as error:
                    failures += 1
                    result = f"FAILS: {error!r:.300} |"
                    if torch.distributed.is_initialized():
                        torch.distributed.destroy_process_group()
            print(f"| {model['name']} | {result} |", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
