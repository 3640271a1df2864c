"""Fine-tunes a chat model with our trainer and with TRL's SFTTrainer, on the same conversations.

Both pack, keep conversations apart, and train on the same targets for one epoch: one row a step, in float32,
with fused AdamW and no activation checkpointing. Each runs in a new process. Only the steps are timed, and
memory is the process's peak.

Conversations that are longer than a row are left out, since TRL would cut them. Of the others, the sample is a
run of neighbours. Among all runs that fill our rows as a long epoch does, it is the one whose shares of repeated
tokens and of targets are closest to the whole file's. With `--rows 0`, the whole file is trained.
"""

import json
import resource
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import chat_file, in_new_process, parser, trained_steps
from huggingface_hub import snapshot_download

from torchtitan_packing.data.open import read_records

LEAST_FILL = 0.98


class Run(NamedTuple):
    steps: int
    targets: int
    seconds: float
    peak_mb: float


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def our_flags(model: str, data: Path, seq_len: int) -> list[str]:
    flags = f"""--training.seq_len {seq_len} --training.global_batch_size 1 --training.epochs 1
        --activation_checkpoint.mode none""".split()
    return [*flags, "--checkpoint.initial_load_path", model, "--training.dataset", str(data)]


def ours(model: str, data: Path, seq_len: int) -> Run:
    steps = trained_steps(our_flags(model, data, seq_len), data.parent / "ours")
    targets, seconds = (sum(step[key] for step in steps) for key in ("targets", "step_seconds"))
    return Run(len(steps), targets, seconds, peak_mb())


def tokenized_for_trl(model: str, chats: list[dict[str, Any]]) -> list[dict[str, list[int]]]:
    """As TRL tokenizes them, except that an answer's targets end with its end token, as ours do.

    TRL's template also trains the line break after that token, which a model never generates.
    """
    from transformers import AutoTokenizer
    from trl.chat_template_utils import get_training_chat_template

    tokenizer = AutoTokenizer.from_pretrained(model)
    options = {"chat_template": get_training_chat_template(tokenizer), "return_assistant_tokens_mask": True}
    records = []
    for chat in chats:
        encoded = tokenizer.apply_chat_template(chat["messages"], return_dict=True, **options)
        ids = np.array(encoded["input_ids"])
        is_target = np.array(encoded["assistant_masks"], bool) & (np.roll(ids, 1) != tokenizer.eos_token_id)
        records.append({"input_ids": ids.tolist(), "labels": np.where(is_target, ids, -100).tolist()})
    return records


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
    chats = datasets.Dataset.from_list(tokenized_for_trl(model, list(read_records(data))))
    timer = Timer()
    trainer = SFTTrainer(model, settings, train_dataset=chats, callbacks=[timer])
    targets = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in trainer.get_train_dataloader())
    with redirect_stdout(StringIO()):
        trainer.train()
    return Run(trainer.state.global_step, targets, timer.seconds, peak_mb())


def write_chats(data: Path, chats: list[dict[str, Any]]) -> None:
    data.write_text("".join(json.dumps({"messages": chat["messages"]}) + "\n" for chat in chats))


def our_rows(model: str, data: Path, seq_len: int) -> tuple[int, str]:
    """The steps of an epoch, and what they hold."""
    from torchtitan_packing.config import parse_config
    from torchtitan_packing.training.plan import plan_preview

    folder = ["--job.dump_folder", str(data.parent / "plan")]
    plan, _ = plan_preview(parse_config([*our_flags(model, data, seq_len), *folder]))
    [source] = plan.stages[0].sources
    fill = source.tokens / (plan.steps * seq_len)
    return plan.steps, f"sharing saves {source.saved:.1%} of the tokens, and our rows are {fill:.1%} full"


def typical_runs(records: list[dict[str, list[int]]], room: int) -> list[slice]:
    """The runs of neighbours that nearly fill `room` if they share their prefixes, the most typical first."""
    ids = [record["input_ids"] for record in records]
    repeated = np.array([0, *(len(commonprefix(pair)) for pair in zip(ids, ids[1:]))])
    sizes = np.array(list(map(len, ids)))
    targets = np.array([np.count_nonzero(np.array(record["labels"]) != -100) for record in records])

    def shares(run: slice) -> np.ndarray:
        return np.array([repeated[run][1:].sum(), targets[run].sum()]) / sizes[run].sum()

    runs = []
    for start in range(len(ids)):
        tokens = repeated[start] + np.cumsum(sizes[start:] - repeated[start:])
        counts = 1 + np.flatnonzero((LEAST_FILL * room <= tokens) & (tokens <= room))
        runs += [slice(start, start + count) for count in counts]
    whole = shares(slice(None))
    return sorted(runs, key=lambda run: np.abs(shares(run) - whole).max())


def write_sample(source: Path, data: Path, model: str, seq_len: int, rows: int) -> None:
    chats = list(read_records(source))
    pairs = zip(chats, tokenized_for_trl(model, chats))
    chats, records = map(list, zip(*(pair for pair in pairs if len(pair[1]["input_ids"]) <= seq_len)))
    write_chats(data, chats)
    print(f"file: {len(chats)} conversations; {our_rows(model, data, seq_len)[1]}", flush=True)
    if not rows:
        return
    for run in typical_runs(records, rows * seq_len):
        write_chats(data, chats[run])
        steps, description = our_rows(model, data, seq_len)
        if steps == rows:
            print(f"sample: conversations {run.start + 1} to {run.stop}; {description}", flush=True)
            return
    sys.exit(f"error: No run of conversations fills {rows} rows. Give another number of --rows.")


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id"
    )
    options.add_argument("--seq-len", type=int, default=2048)
    options.add_argument("--rows", type=int, default=3, help="of ours, which the sample fills")
    args = options.parse_args()
    if not (source := args.data or chat_file(args)):
        sys.exit("error: oasst_chat is absent. Pass --data with a file whose records have messages.")
    model = args.model
    if not Path(model).exists():
        model = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "chats.jsonl")
        in_new_process(write_sample, source, data, model, args.seq_len, args.rows)
        for name, train in {"ours": ours, "TRL": trl}.items():
            run = runs[name] = in_new_process(train, model, data, args.seq_len)
            print(
                f"{name:>4}: {run.steps} steps, {run.targets:,} targets, "
                f"{run.targets / run.seconds:.1f} targets/s, {run.peak_mb:,.0f} MB",
                flush=True,
            )
    own, peer = runs.values()
    if own.targets != peer.targets:
        sys.exit("error: The two trainers had different targets, so their speeds cannot be compared.")
    print(
        f"speed {own.targets / own.seconds / (peer.targets / peer.seconds):.2f}x (goal: 2.5x), "
        f"memory {own.peak_mb / peer.peak_mb:.2f}x (goal: under 1x)"
    )


if __name__ == "__main__":
    main()
