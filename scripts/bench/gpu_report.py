"""Every check and figure that needs a GPU, as one Markdown report. Exits 1 unless every part passes.

Each part has a share of the time, and what it leaves goes to the later ones. A part that runs out is stopped,
and what it had printed is kept. A part that needs a missing package is not run, and does not pass.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from common import ROOT, parser, texts, tokenizer_folder

# A part that is told to stop has this long to print what it has.
GRACE_SECONDS = 10
ALL_MINUTES = 15
# With the report's own start, a bare run then ends within eight minutes.
BARE_MINUTES = 7.5
# A test file belongs to the first part whose folders hold it. Each part is short enough for one process.
TESTS = {
    "tests-transformers": ("tests/model/transformers", "tests/hf"),
    "tests-model": ("tests/model", "tests/titan"),
    "tests-sharding": ("tests/training",),
    "tests-commands": ("tests",),
}
NAMES = [*TESTS, "trainer", "verify", "step", "lora", "moe"]


class Part(NamedTuple):
    title: str
    share: float
    command: list[str]
    needs: tuple[str, ...] = ()
    """Packages beyond the project's own requirements."""


def has_c_compiler() -> bool:
    """Triton builds its launchers with one, so FlexAttention and `torch.compile` need it."""
    return any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))


def parts_of_tests(args: argparse.Namespace) -> dict[str, Part]:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    if find_spec("xdist") and not args.cpu:
        command += ["--numprocesses", "auto", "--maxprocesses", "16", "--dist", "worksteal"]
    if not has_c_compiler():
        command += ["-k", "not flex and not inductor"]
    # Only the files that have such a test, because others need packages that a GPU machine may lack.
    left = {file for file in ROOT.glob("tests/**/test_*.py") if re.search(r"\bmark\.gpu\b", file.read_text())}
    found = {}
    for name, folders in TESTS.items():
        files = {file for file in left for folder in folders if file.is_relative_to(ROOT / folder)}
        left -= files
        title = f"The {name.removeprefix('tests-')} tests that need a GPU"
        found[name] = Part(title, 1.5, [*command, *sorted(map(str, files))], needs=("pytest",))
    return found


def parts(args: argparse.Namespace, folder: Path) -> dict[str, Part]:
    data = folder / "text.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts(args)))
    tokenizer = str(tokenizer_folder(args))
    gpus = [] if args.cpu else [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    roomy = bool(gpus) and gpus[0].total_memory > 70e9
    flavor = "tiny" if args.cpu else "8B" if roomy and len(gpus) >= 8 else "1B"
    flags = f"""--model.flavor {flavor} --training.steps 15 --metrics.log_freq 5 --training.global_batch_size -1
        --packing.lanes 1 --packing.group_rows 0 --checkpoint.no_enable --validation.no_enable"""
    if args.cpu:
        flags += " --training.seq_len 128"
        step = "--cpu"
    else:
        step = f"--seq-len 8192 32768 --steps 5 --ac-mode {'none' if roomy else 'full'}"
    if has_c_compiler() and not args.cpu:
        backends = []
        step += " --only causal varlen flex eos-scan"
    else:
        flags += " --compile.no_enable"
        backends = ["--backends", "sdpa"]
        step += " --no-compile --only causal varlen"
    job = ["--job.config_file", str(ROOT / "configs/llama3_8b.toml")]
    job += ["--job.dump_folder", str(folder / "run")]
    job += ["--training.dataset", str(data), "--model.hf_assets_path", tokenizer, *flags.split()]
    own_text = ["--data", str(data), "--tokenizer", tokenizer, "--max-records", str(args.max_records)]
    command = [sys.executable, "-m", "torchtitan_packing"]
    verify = [*command, "verify", "--max-tokens", "1000000", *job, *backends]
    benchmark = [sys.executable, str(ROOT / "scripts/bench/gpu.py"), *own_text, *step.split()]
    fine_tune = [sys.executable, str(ROOT / "scripts/bench/gpu_fine_tune.py"), "--data", str(data)]
    if args.cpu:
        fine_tune.append("--cpu")
    return parts_of_tests(args) | {
        "trainer": Part(f"The trainer: {flavor} on {len(gpus) or 1} rank(s)", 1.5, [*command, "train", *job]),
        "verify": Part("verify, with the time of each backend", 1, verify),
        "step": Part("The step, beside plain causal attention and an EOS scan", 3.5, benchmark),
        "lora": Part("A LoRA", 1.5, [*fine_tune, "lora"], needs=("transformers", "peft")),
        "moe": Part("A mixture of experts", 1.5, [*fine_tune, "moe"], needs=("transformers",)),
    }


def run(part: Part, seconds: float) -> tuple[str, str]:
    """The part's result and its output."""
    if missing := [name for name in part.needs if not find_spec(name)]:
        return f"not run, as it needs {' and '.join(missing)}", ""
    limit = [
        "timeout",
        "--signal=INT",
        f"--kill-after={GRACE_SECONDS}",
        f"{max(seconds - GRACE_SECONDS, 1):.0f}",
    ]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([*limit, *part.command], stdout=log, stderr=log)
        try:
            status = process.wait()
        finally:
            process.terminate()  # Ctrl-C does not reach the process group that `timeout` makes.
        log.seek(0)
        return {0: "pass", 124: "out of time", -9: "out of time"}.get(status, "FAIL"), log.read()


def write_report(title: str, todo: list[Part], seconds: float, file: Path) -> bool:
    """Whether all passed. The file is written again after each part."""
    deadline, table, sections, results = time.monotonic() + seconds, [], [], []
    for index, part in enumerate(todo):
        start = time.monotonic()
        print(f"{part.title}: ", end="", flush=True)
        result, output = run(part, (deadline - start) * part.share / sum(p.share for p in todo[index:]))
        print(result)
        results.append(result)
        table.append(f"| {part.title} | {result} | {time.monotonic() - start:.0f} |\n")
        shown = textwrap.indent(f"$ {shlex.join(part.command)}\n{output}", "    ")
        sections.append(f"\n## {part.title}\n\n{shown}")
        header = f"# {title}\n\n| part | result | seconds |\n|---|---|---|\n"
        file.write_text(header + "".join(table + sections), encoding="utf-8")
    return set(results) == {"pass"}


def main() -> int:
    options = parser(__doc__)
    options.add_argument("--part", choices=NAMES, help="run only this part")
    options.add_argument(
        "--bare", action="store_true", help="for gpu_report.sh: install nothing, and stay off the hub"
    )
    options.add_argument("--minutes", type=float, help=f"default: {ALL_MINUTES}, or {BARE_MINUTES} if bare")
    options.add_argument("--output", type=Path, default=Path("outputs/gpu_report.md"))
    options.add_argument(
        "--cpu", action="store_true", help="a rehearsal with a tiny model, which shows no speed"
    )
    args = options.parse_args()
    if args.bare and not args.part:
        options.error(f"--bare runs one part at a time. Set --part to one of {', '.join(NAMES)}.")
    minutes = args.minutes or (BARE_MINUTES if args.bare else ALL_MINUTES)
    if args.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        options.error("no CUDA device was found. Pass --cpu for a rehearsal without one.")
    devices = "CPU" if args.cpu else f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    title = f"{devices}, torch {torch.__version__}, CUDA {torch.version.cuda}"
    if not has_c_compiler():
        title += ", no C compiler"
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHTITAN_PACKING_CACHE"] = str(Path(folder, "cache"))
        todo = [part for name, part in parts(args, Path(folder)).items() if args.part in (name, None)]
        passed = write_report(title, todo, 60 * minutes, args.output)
    print(f"The report is in {args.output}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
