"""Takes released models at their real size through the trainer on the fake device, and counts a step.

The process is rank 0 of a fine-tune with default settings. A step has two micro-batches, so that gradients
accumulate, and each is one row of 8,192 tokens. Each pair of figures is for documents of 512 tokens, and then
for one document that fills the row.

  peak       the live tensors, without the CUDA context, NCCL's buffers or fragmentation
  estimate   what `torchtitan-packing estimate` says of that peak, and the seconds that the command takes
  operators  those that reach the device. FlexAttention and the varlen kernel are one each, as on a GPU.
  syncs      how often the host waits for the device

It needs the test environment, Linux and g++, and no GPU. Other flags go to the trainer.
"""

import argparse
import json
import math
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # for the stand-ins in tests/

from tests.cuda import launch
from torchtitan_packing import HuggingFaceTokenizer
from torchtitan_packing.model.hf_files import CONFIG, INDEX, write_json
from torchtitan_packing.model.spec import saved_tensors
from torchtitan_packing.model.transformers.config import on_meta, parse

SEQ_LEN = 8192
SHORT_DOCUMENT = 512
MICRO_BATCHES = 2
LORA_RANK = 8
TOKENIZER = HuggingFaceTokenizer("builtin")
# Linux refuses to map a file that is larger than the memory, even a sparse one.
FILE_BYTES = 2 << 30
JOB = """[training]
dataset = {long}
seq_len = {seq_len}
local_batch_size = 1
global_batch_size = {rows}
steps = 3

[[training.stages]]
start_step = 3
mix = [{{dataset = {short}}}]

[checkpoint]
initial_load_path = {base}
"""


class Run(NamedTuple):
    model: str
    """A name in released.jsonl."""
    kind: str
    ranks: int
    lora: bool = False

    @property
    def name(self) -> str:
        return f"{self.model}, LoRA" if self.lora else self.model


RUNS = [
    Run("Qwen2.5-3B", "dense", 8),
    Run("Mistral-7B-v0.3", "dense", 8),
    Run("Gemma-2-2B", "capped", 8),
    Run("gpt-oss-20b", "MoE with sinks", 8),
    Run("DeepSeek-V2-Lite", "MoE", 8),
    Run("Mixtral-8x7B", "MoE", 64),
    Run("Nemotron-3-Nano-30B-A3B", "hybrid MoE", 64),
    Run("Gemma-3-1B", "dense", 1, lora=True),
    Run("Llama-3.1-8B", "dense", 1, lora=True),
    Run("Qwen3-30B-A3B", "MoE", 1, lora=True),
]


def released_config(name: str, layers: int | None) -> dict[str, Any]:
    """The config.json of a model in bfloat16, with all its layers or the first few."""
    lines = Path(__file__).with_name("released.jsonl").read_text().splitlines()
    fields = next(model["config"] for model in map(json.loads, lines) if model["name"] == name)
    fields.pop("quantization_config", None)
    layers = layers or fields["num_hidden_layers"]
    fields["num_hidden_layers"] = layers
    if "layer_types" in fields:  # released.jsonl cuts this list short.
        fields["layer_types"] = list(islice(cycle(fields["layer_types"]), layers))
    if "hybrid_override_pattern" in fields:
        fields["hybrid_override_pattern"] = fields["hybrid_override_pattern"][:layers]
    return fields


def write_base(folder: Path, fields: dict[str, Any]) -> None:
    """Writes a pretrained model with the built-in tokenizer. Its weights take almost no room on disk."""
    shutil.copytree(TOKENIZER.folder, folder, dirs_exist_ok=True)
    write_json(folder / CONFIG, fields)
    tensors, _ = saved_tensors(on_meta(parse(fields)))
    files: dict[str, dict[str, torch.Size]] = {}
    size = 0
    for name, tensor in tensors.items():
        files.setdefault(f"model-{size // FILE_BYTES}.safetensors", {})[name] = tensor.shape
        size += tensor.numel() * torch.bfloat16.itemsize
    for file, shapes in files.items():
        write_sparse(folder / file, shapes, fields["vocab_size"])
    write_json(folder / INDEX, {"weight_map": {name: file for file in files for name in files[file]}})


def write_sparse(path: Path, shapes: dict[str, torch.Size], vocab_size: int) -> None:
    """A safetensors file of zeros. The tokenizer's rows have values, or LoRA would train them as unlearnt."""
    entries = {}
    end = 0
    for name, shape in shapes.items():
        start = end
        end += shape.numel() * torch.bfloat16.itemsize
        entries[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header = header.ljust(8 * math.ceil(len(header) / 8))
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        first = file.tell()
        for name, shape in shapes.items():
            if shape[0] == vocab_size:
                rows = torch.randn(TOKENIZER.vocab_size, *shape[1:], dtype=torch.bfloat16)
                file.seek(first + entries[name]["data_offsets"][0])
                file.write(rows.view(torch.uint8).numpy())
        file.truncate(first + end)


def write_documents(path: Path, length: int) -> None:
    """Four rows' worth of documents, each with `length` inputs and one more token as the last target."""
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(4 * SEQ_LEN // length):
            words = generator.choices(range(TOKENIZER.vocab_size // 2, TOKENIZER.vocab_size), k=length - 1)
            print(json.dumps({"input_ids": [TOKENIZER.bos_id, *words, TOKENIZER.eos_id]}), file=file)


def write_job(run: Run, folder: Path, layers: int | None) -> list[str]:
    """Returns the trainer's flags. Step 1 warms up, step 2 has the long documents and step 3 the short ones."""
    paths = {"base": folder / "base", "long": folder / "long.jsonl", "short": folder / "short.jsonl"}
    write_base(paths["base"], released_config(run.model, layers))
    write_documents(paths["long"], SEQ_LEN)
    write_documents(paths["short"], SHORT_DOCUMENT)
    quoted = {key: json.dumps(str(path), ensure_ascii=False) for key, path in paths.items()}
    job = JOB.format(seq_len=SEQ_LEN, rows=MICRO_BATCHES * run.ranks, **quoted)
    if run.lora:
        job += f"\n[lora]\nrank = {LORA_RANK}\n"
    file = folder / "job.toml"
    file.write_text(job, encoding="utf-8")
    return ["--job.config_file", str(file)]


def measure(flags: list[str], ranks: int, folder: Path) -> list[str]:
    """Runs the job, and returns its `figures`. The folder gets the log and each step's details."""
    result = launch.call("fake_device", "tests.cuda.fake_runs:train_in_haste", flags, ranks)
    (folder / "train.log").write_text(result["log"], encoding="utf-8")
    write_json(folder / "steps.json", {"steps": result["steps"]})
    return figures(result["steps"])


def estimated(flags: list[str], ranks: int) -> list[str]:
    """The table's cells for the recomputed blocks and for the estimate."""
    command = [
        sys.executable,
        "-m",
        "torchtitan_packing",
        "estimate",
        "--json",
        "--ranks",
        str(ranks),
        *flags,
    ]
    started = time.monotonic()
    stage = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["stages"][0]
    return [stage["activation_checkpoint"], f"{stage['peak_gib']:.1f} in {time.monotonic() - started:.0f} s"]


def figures(steps: list[dict[str, Any]]) -> list[str]:
    """The table's cells for the peak, the operators and the syncs."""
    _, long, short = steps
    assert long["documents"] == [1] * MICRO_BATCHES, long["documents"]
    assert short["documents"] == [SEQ_LEN // SHORT_DOCUMENT] * MICRO_BATCHES, short["documents"]
    return [
        " / ".join(f"{step['peak'] / 2**30:.1f}" for step in (short, long)),
        " / ".join(f"{sum(step['operators'].values()):,}" for step in (short, long)),
        " / ".join(f"{len(step['syncs']):,}" for step in (short, long)),
    ]


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--only", default="", help="a regular expression for the rows' names")
    parser.add_argument("--layers", type=int, help="cut each model down to this many layers")
    parser.add_argument("--keep", type=Path, help="keep each job's folder in this one, and print its flags")
    args, more_flags = parser.parse_known_args(argv)
    if obstacle := launch.obstacle("fake_device"):
        parser.error(f"this cannot run here: {obstacle}.")
    runs = [run for run in RUNS if re.search(args.only, run.name)]
    if not runs:
        parser.error(f"--only matches none of: {'; '.join(run.name for run in RUNS)}.")
    titles = ["model", "kind", "ranks", "recomputing", "estimate", "peak in GiB", "operators", "host syncs"]
    print_row(*titles)
    print("|---" * len(titles) + "|")
    failures = 0
    for run in runs:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(args.keep or scratch, run.model).resolve()
            flags = [*write_job(run, folder, args.layers), *more_flags]
            if args.keep:
                print(f"{run.name} on {run.ranks} rank(s): {shlex.join(flags)}", file=sys.stderr)
            try:
                cells = [*estimated(flags, run.ranks), *measure(flags, run.ranks, folder)]
            except subprocess.CalledProcessError as error:
                print((error.stderr or b"").decode(), file=sys.stderr)
                failures += 1
                cells = ["FAILS", "", "", "", ""]
        print_row(run.name, run.kind, run.ranks, *cells)
        print(f"{run.name} took {time.monotonic() - started:.0f} s.", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
