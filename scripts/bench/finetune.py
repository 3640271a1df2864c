"""Fine-tunes a chat model with our trainer and with TRL's SFTTrainer, on the same conversations.

Both pack, keep conversations apart, and train on the assistant's turns for one epoch: one row a step, in
float32, with fused AdamW and no activation checkpointing. Each runs in a new process. Only the steps are
timed, and memory is the process's peak.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from common import chat_file, parser
from huggingface_hub import snapshot_download

from torchtitan_packing.data.open import read_records


class Run(NamedTuple):
    steps: int
    targets: int
    seconds: float
    peak_mb: float


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def ours(model: str, data: Path, seq_len: int) -> Run:
    from torchtitan_packing.train import main as train

    folder = data.parent / "ours"
    flags = f"""--training.seq_len {seq_len} --training.local_batch_size 1 --training.epochs 1
        --training.steps 1000 --optimizer.lr 2e-5 --activation_checkpoint.mode none --metrics.log_freq 1
        --checkpoint.enable false""".split()
    flags += ["--checkpoint.initial_load_path", model, "--training.dataset", str(data)]
    with redirect_stdout(StringIO()):
        if train([*flags, "--job.dump_folder", str(folder)]):
            sys.exit("error: Our trainer failed.")
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    targets, seconds = (sum(step[key] for step in steps) for key in ("targets", "step_seconds"))
    return Run(len(steps), targets, seconds, peak_mb())


def trl(model: str, data: Path, seq_len: int) -> Run:
    import datasets
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Timer(TrainerCallback):
        seconds = 0.0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.seconds -= time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.seconds += time.perf_counter()

    datasets.disable_progress_bars()
    settings = SFTConfig(
        output_dir=str(data.parent / "trl"),
        packing=True,
        assistant_only_loss=True,
        max_length=seq_len,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    chats, timer = datasets.Dataset.from_list(list(read_records(data))), Timer()
    trainer = SFTTrainer(model, settings, train_dataset=chats, callbacks=[timer])
    targets = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in trainer.get_train_dataloader())
    with redirect_stdout(StringIO()):
        trainer.train()
    return Run(trainer.state.global_step, targets, timer.seconds, peak_mb())


def write_sample(source: Path, data: Path, model: str, args: argparse.Namespace) -> None:
    """Writes random conversations that nearly fill the rows. None is longer than a row, as TRL would cut it."""
    from transformers import AutoTokenizer

    tokenizer, chats = AutoTokenizer.from_pretrained(model), list(read_records(source))
    random.Random(0).shuffle(chats)
    room = [args.seq_len] * args.rows
    with data.open("w") as file:
        for chat in chats:
            size = len(tokenizer.apply_chat_template(chat["messages"], return_dict=False))
            row = room.index(max(room))
            if size <= room[row] - args.seq_len // 50:
                room[row] -= size
                print(json.dumps({"messages": chat["messages"]}), file=file)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id"
    )
    options.add_argument("--seq-len", type=int, default=2048)
    options.add_argument("--rows", type=int, default=2)
    args = options.parse_args()
    if not (source := args.data or chat_file(args)):
        sys.exit("error: oasst_chat is absent. Pass --data with a file whose records have messages.")
    model = args.model
    if not Path(model).exists():
        model = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "chats.jsonl")
        in_new_process(write_sample, source, data, model, args)
        for name, train in {"ours": ours, "TRL": trl}.items():
            run = runs[name] = in_new_process(train, model, data, args.seq_len)
            print(
                f"{name:>4}: {run.steps} steps, {run.targets:,} targets, "
                f"{run.targets / run.seconds:.1f} targets/s, {run.peak_mb:,.0f} MB",
                flush=True,
            )
    own, peer = runs.values()
    print(
        f"speed {own.targets / own.seconds / (peer.targets / peer.seconds):.2f}x (goal: 1.5x), "
        f"memory {own.peak_mb / peer.peak_mb:.2f}x (goal: under 1x)"
    )


if __name__ == "__main__":
    main()
