"""Every check and figure that needs a GPU, as one Markdown report. Exits 1 unless every part passes.

Each part has a share of the time, and what it leaves goes to the later ones. A part that runs out is stopped,
and what it had printed is kept.
"""

import argparse
import json
import os
import shlex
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


class Part(NamedTuple):
    title: str
    share: float
    command: list[str]


def parts(args: argparse.Namespace, folder: Path) -> list[Part]:
    data = folder / "text.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts(args)))
    tokenizer = str(tokenizer_folder(args))
    gpus = [] if args.cpu else [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    roomy = bool(gpus) and gpus[0].total_memory > 70e9
    flavor = "tiny" if args.cpu else "8B" if roomy and len(gpus) >= 8 else "1B"
    flags = f"""--model.flavor {flavor} --training.steps 15 --metrics.log_freq 5 --training.global_batch_size -1
        --packing.lanes 1 --packing.group_rows 0 --checkpoint.no_enable --validation.no_enable
        {"--training.seq_len 128 --compile.no_enable" if args.cpu else ""}"""
    job = [
        "--job.config_file",
        str(ROOT / "configs/llama3_8b.toml"),
        "--job.dump_folder",
        str(folder / "run"),
    ]
    job += ["--training.dataset", str(data), "--model.hf_assets_path", tokenizer, *flags.split()]
    step = "--cpu --no-compile --only causal varlen" if args.cpu else "--seq-len 8192 32768 --steps 5"
    step += "" if args.cpu else f" --only causal varlen flex eos-scan --ac-mode {'none' if roomy else 'full'}"
    own_text = ["--data", str(data), "--tokenizer", tokenizer, "--max-records", str(args.max_records)]
    # Only the files that have such a test, because others need packages that a GPU machine may lack.
    files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()]
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", *files]
    if find_spec("xdist"):
        tests += ["--numprocesses", "auto", "--maxprocesses", "16", "--dist", "worksteal"]
    command = [sys.executable, "-m", "torchtitan_packing"]
    verify = [*command, "verify", "--max-tokens", "1000000"]
    benchmark = [sys.executable, str(ROOT / "scripts/bench/gpu.py"), *own_text, *step.split()]
    return [
        Part("The tests that need a GPU", 4.5, tests),
        Part(f"The trainer: {flavor} on {len(gpus) or 1} rank(s)", 1, [*command, "train", *job]),
        Part("verify, with the time of each backend", 1, [*verify, *job, *("--backends", "sdpa") * args.cpu]),
        Part("The step, beside plain causal attention and an EOS scan", 3.5, benchmark),
    ]


def run(part: Part, seconds: float) -> tuple[str, str]:
    """The part's result and its output."""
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
    options.add_argument("--minutes", type=float, default=10)
    options.add_argument("--output", type=Path, default=Path("outputs/gpu_report.md"))
    options.add_argument(
        "--cpu", action="store_true", help="a rehearsal with a tiny model, which shows no speed"
    )
    args = options.parse_args()
    if args.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        options.error("no CUDA device was found. Pass --cpu for a rehearsal without one.")
    devices = "CPU" if args.cpu else f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    title = f"{devices}, torch {torch.__version__}, CUDA {torch.version.cuda}"
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        passed = write_report(title, parts(args, Path(folder)), 60 * args.minutes, args.output)
    print(f"The report is in {args.output}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
