"""Fine-tunes a released architecture with random weights for a few steps on all GPUs, and checks its loss.

  lora  a LoRA of Llama 3.2 1B, which also saves a checkpoint
  moe   all weights of the first two layers of Qwen3-30B-A3B

Both start from a folder in bfloat16, and have rows of 8,192 tokens. The log shows the speed and the memory.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from real_size import TOKENIZER, released_config
from released import shrunk

from torchtitan_packing.model.transformers.config import language_model, parse

MODELS = {"lora": ("Llama-3.2-1B", None), "moe": ("Qwen3-30B-A3B", 2)}
FLAGS = {
    "lora": "--lora.rank 16 --optimizer.lr 1e-3",
    "moe": "--checkpoint.no_enable --optimizer.lr 3e-4",
}
STEPS = 10


def write_base(folder: Path, kind: str, is_tiny: bool) -> None:
    fields = released_config(*MODELS[kind])
    torch.manual_seed(0)
    model = language_model(parse(shrunk(fields) if is_tiny else fields))
    model.to(torch.bfloat16).save_pretrained(folder)
    shutil.copytree(TOKENIZER.folder, folder, dirs_exist_ok=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=MODELS)
    parser.add_argument("--data", default="builtin", help="as for training.dataset")
    parser.add_argument("--cpu", action="store_true", help="a tiny model on short rows")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    rows = 2 * max(torch.cuda.device_count(), 1)
    flags = f"""{FLAGS[args.kind]} --training.seq_len {512 if args.cpu else 8192} --training.steps {STEPS}
        --training.local_batch_size 1 --training.global_batch_size {rows} --metrics.log_freq 1 --debug.seed 0"""
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "base")
        run = Path(folder, "run")
        write_base(base, args.kind, args.cpu)
        command = [sys.executable, "-m", "torchtitan_packing", "train", *flags.split()]
        command += ["--checkpoint.initial_load_path", base, "--job.dump_folder", run]
        if subprocess.run([*command, "--training.dataset", args.data]).returncode:
            return 1
        losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps, and must fall.")
    return 0 if len(losses) == STEPS and losses[-1] < losses[0] else 1


if __name__ == "__main__":
    sys.exit(main())
