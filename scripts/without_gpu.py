"""What a machine with no GPU can tell of a run on H100s. It needs the test environment, Linux and g++.

memory   the trainer as rank 0 on fake CUDA tensors: peak memory, host syncs and compiled graphs of each step.
         It takes the trainer's flags. With none, it runs configs/llama3_8b.toml on built-in text.
compile  the FlexAttention kernels of a compiled block, assembled for an H100
"""

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.cuda import launch  # noqa: E402

H100_SHARED_BYTES = 232_448
LLAMA_8B = ["--job.config_file", str(ROOT / "configs/llama3_8b.toml"), "--training.dataset", "builtin"]
LLAMA_8B += ["--model.hf_assets_path", "builtin", "--validation.dataset", "builtin_validation"]
LLAMA_8B += ["--training.global_batch_size", "16"]  # Two micro-batches have the peak of any number.
# Fake tensors cannot be saved, and every step after the second is like it.
SHORT = ["--checkpoint.no_enable", "--training.steps", "2", "--validation.steps", "1"]


def memory(flags: list[str], ranks: int) -> int:
    run = launch.call("fake_device", "tests.cuda.fake_runs:train", [*(flags or LLAMA_8B), *SHORT], ranks)
    print(*(line for line in run["log"].splitlines() if re.search("Model:|Attention", line)), sep="\n")
    for number, step in enumerate(run["steps"], 1):
        print(
            f"step {number}: a peak of {step['peak'] / 2**30:.1f} GiB of live tensors, "
            f"{step['graphs']} new graphs, {len(step['syncs'])} host syncs "
            f"({', '.join(dict.fromkeys(step['syncs']))})"
        )
    return 0


def compile_kernels(head_size: int) -> int:
    fits = True
    for stage, kernels in launch.call(
        "interpreter", "tests.cuda.lowered_runs:flex_kernels", head_size
    ).items():
        for (name, text), built in zip(
            kernels, launch.call("assembler", "tests.cuda.assembler:for_h100", kernels)
        ):
            fits &= built["shared"] <= H100_SHARED_BYTES
            print(
                f"{stage}, {'backward' if 'arg_DELTA' in text else 'forward'} ({name[:40]}): "
                f"{'dynamic' if 'ks0' in text else 'static'} shapes, {built['shared']:,} bytes "
                f"of shared memory, {'on' if built['tensor_cores'] else 'off'} tensor cores"
            )
    return int(not fits)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("part", choices=["memory", "compile"])
    parser.add_argument("--ranks", type=int, default=8, help="for memory")
    parser.add_argument("--head-size", type=int, default=128, help="for compile")
    args, flags = parser.parse_known_args()
    if obstacle := launch.obstacle("fake_device" if args.part == "memory" else "interpreter"):
        parser.error(f"this cannot run here: {obstacle}.")
    return memory(flags, args.ranks) if args.part == "memory" else compile_kernels(args.head_size)


if __name__ == "__main__":
    sys.exit(main())
