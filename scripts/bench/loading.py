"""A rank's peak memory while a transformers model is built, sharded and loaded, and that of its export.

The model is a random Qwen3-MoE, stored in bfloat16 with a tensor for each expert, and trained in float32. The
peer is `from_pretrained`, which is what a rank holds if it loads first and shards then. Loading needs no
collective, so one process stands for rank 0 of many. Each figure is the growth of a fresh process's peak
resident memory, mapped files included.

With --export, the model takes one step with LoRA, and the figure is the whole peak of the `export` command,
imports included. The peer loads the base model and the adapter, merges them with peft, and saves the result.
"""

import argparse
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from torchtitan_packing.model.spec import ModelSettings
from torchtitan_packing.model.transformers.spec import TransformersSpec
from torchtitan_packing.training.distributed.mesh import build_mesh
from torchtitan_packing.training.distributed.parallelize import build_model


def save(folder: str, layers: int) -> int:
    config = Qwen3MoeConfig(
        vocab_size=32_000,
        hidden_size=512,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_experts=32,
        moe_intermediate_size=384,
    )
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(config).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.uniform_(-0.02, 0.02)
    model.save_pretrained(folder)
    return model.num_parameters()


def ours(folder: str, ranks: int) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    spec = TransformersSpec.from_settings(ModelSettings(flavor="", vocab_size=0, pretrained=folder))
    spec.load_pretrained(build_model(spec, build_mesh("cpu"), torch.device("cpu"), seed=0), folder)


def peer(folder: str) -> None:
    Qwen3MoeForCausalLM.from_pretrained(folder, dtype=torch.float32)


def peak_growth(function: Callable[..., None], *args: Any) -> float:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    function(*args)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


def in_a_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


MERGE = """import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(model, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])"""


def peak_of_python(name: str, *words: str) -> float:
    """Runs Python, and returns its peak resident memory in MB."""
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    print(f"{name} took {usage.ru_utime + usage.ru_stime:.0f} s of processor time.", flush=True)
    return usage.ru_maxrss * 1024 / 1e6


def measure_export(folder: str) -> None:
    size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) / 1e6
    job = ["--job.dump_folder", f"{folder}/run", "--checkpoint.initial_load_path", folder]
    flags = "--model.hf_assets_path builtin --checkpoint.enable --lora.rank 8 --training.steps 1"
    flags += " --training.seq_len 16 --training.local_batch_size 1"
    flags += " --training.global_batch_size 1"  # Unset, a fine-tune's step takes 32 passes.
    peak_of_python("Training", "-m", "torchtitan_packing.train", *job, *flags.split())
    export = ["-m", "torchtitan_packing", "export", *job, "--output"]
    ours = peak_of_python("The export", *export, f"{folder}/ours")
    peak_of_python("The export of the adapter", *export, f"{folder}/adapter", "--adapter")
    theirs = peak_of_python("The peer", "-c", MERGE, folder, f"{folder}/adapter", f"{folder}/theirs")
    print(f"The model's files take {size:,.0f} MB.")
    print(f"The export peaks at {ours:,.0f} MB: {ours / size:.2f}× the files, {ours / theirs:.2f}× the peer.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", action="store_true")
    parser.add_argument("--layers", type=int, help="by default 24, and 52 with --export")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8, 64])
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        whole = 4e-6 * in_a_process(save, folder, args.layers or (52 if args.export else 24))
        if args.export:
            return measure_export(folder)
        theirs = in_a_process(peak_growth, peer, folder)
        print(f"The weights take {whole:,.0f} MB. from_pretrained peaks at {theirs:,.0f} MB.\n")
        print("| ranks | its shard, MB | peak, MB | against `from_pretrained` |\n|---|---|---|---|")
        for ranks in args.ranks:
            peak = in_a_process(peak_growth, ours, folder, ranks)
            print(f"| {ranks} | {whole / ranks:,.0f} | {peak:,.0f} | {peak / theirs:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
