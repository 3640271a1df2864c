"""Fine-tunes a chat model with our trainer and with TRL's SFTTrainer, on the same conversations.

Both pack, keep conversations apart, and train on the same targets for one epoch: one row a step, in float32,
with fused AdamW and no activation checkpointing. Each runs in a new process, and they take turns. Only the
steps are timed, and memory is the process's peak.

Conversations that are longer than a row are left out, since TRL would cut them. Of the others, the sample is a
run of neighbours. It fills our rows to 97% or more, and sharing saves as much of it as of the whole file, to one
percentage point. Among such runs, its shares of shared tokens and of targets are closest to the file's. With
`--rows 0`, the whole file is trained.
"""

import json
import resource
import sys
import tempfile
import time
from contextlib import closing, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import chat_file, in_new_process, parser, trained_steps
from huggingface_hub import snapshot_download
from turns import in_turns, our_trainer_taking_turns, pass_turn

from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig
from torchtitan_packing.data.open import read_records
from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.data.order.start import start_state
from torchtitan_packing.training.cpu_kernels import fast_on_cpu

ALL = slice(None)
LEAST_FILL = 0.97
SAVING_TOLERANCE = 0.01


class Run(NamedTuple):
    steps: int
    targets: int
    seconds: float
    peak_mb: float


class Rows(NamedTuple):
    """What one epoch of ours holds. The arrays have an entry for each conversation."""

    number: int
    fill: float
    tokens: np.ndarray
    shared_tokens: np.ndarray
    targets: np.ndarray

    def shares(self, run: slice = ALL) -> np.ndarray:
        """Of the tokens: those that are shared within the run, and the targets."""
        return np.array([self.shared_tokens[run][1:].sum(), self.targets[run].sum()]) / self.tokens[run].sum()

    def __str__(self) -> str:
        shared, targets = self.shares()
        return f"{targets:.1%} of the tokens are targets, and {shared:.1%} are shared; fill {self.fill:.1%}"


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def ours(model: str, data: Path, seq_len: int) -> Run:
    flags = f"""--training.seq_len {seq_len} --training.global_batch_size 1 --training.epochs 1
        --activation_checkpoint.mode none""".split()
    flags += ["--checkpoint.initial_load_path", model, "--training.dataset", str(data)]
    with our_trainer_taking_turns():
        steps = trained_steps(flags, data.parent / "ours")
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

        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            self.seconds += time.perf_counter()
            pass_turn(state.global_step / state.max_steps)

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


def trl_on_our_kernels(model: str, data: Path, seq_len: int) -> Run:
    with fast_on_cpu():
        return trl(model, data, seq_len)


def write_chats(data: Path, chats: list[dict[str, Any]]) -> None:
    data.write_text("".join(json.dumps({"messages": chat["messages"]}) + "\n" for chat in chats))


def our_rows(data: Path, tokenizer: HuggingFaceTokenizer, seq_len: int) -> Rows:
    packing = PackingConfig(share_prefixes="tree")
    opened = HuggingFaceTextDataset(str(data), None, tokenizer, seq_len, packing=packing).data
    rows = []
    with closing(RowEngine(opened, start_state(opened))) as engine:
        while engine.has_rows_left():
            rows += engine.rows(range(engine.position, engine.position + 1))
            engine.position += 1
    pieces = [(piece.record, piece.length, piece.shared, piece.targets) for row in rows for piece in row]
    records, *figures = np.array(pieces).T
    fill = sum(sum(row.lengths) for row in rows) / (len(rows) * seq_len)
    return Rows(len(rows), fill, *(np.bincount(records, own) for own in figures))


def typical_runs(whole: Rows, room: int) -> list[slice]:
    """The runs of neighbours that nearly fill `room`, the most typical first."""
    runs = []
    for start in range(len(whole.tokens)):
        tokens = whole.shared_tokens[start] + np.cumsum((whole.tokens - whole.shared_tokens)[start:])
        counts = 1 + np.flatnonzero((LEAST_FILL * room <= tokens) & (tokens <= room))
        runs += [slice(start, start + count) for count in counts]
    return sorted(runs, key=lambda run: np.abs(whole.shares(run) - whole.shares()).max())


def write_sample(source: Path, data: Path, model: str, seq_len: int, rows: int) -> None:
    tokenizer = HuggingFaceTokenizer(model)
    chats = list(read_records(source))
    pairs = zip(chats, tokenized_for_trl(model, chats))
    chats = [chat for chat, record in pairs if len(record["input_ids"]) <= seq_len]
    write_chats(data, chats)
    whole = our_rows(data, tokenizer, seq_len)
    print(f"file: {len(chats)} conversations; {whole}", flush=True)
    if not rows:
        return
    for run in typical_runs(whole, rows * seq_len):
        write_chats(data, chats[run])
        sample = our_rows(data, tokenizer, seq_len)
        is_full = sample.number == rows and sample.fill >= LEAST_FILL
        if is_full and abs(sample.shares()[0] - whole.shares()[0]) <= SAVING_TOLERANCE:
            print(f"sample: conversations {run.start + 1} to {run.stop}; {sample}", flush=True)
            return
    sys.exit(f"error: No run of conversations fills {rows} rows. Give another number of --rows.")


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id"
    )
    options.add_argument("--seq-len", type=int, default=2048)
    options.add_argument("--rows", type=int, default=6, help="of ours, which the sample fills")
    options.add_argument("--same-kernels", action="store_true", help="give TRL our tuning for CPUs too")
    args = options.parse_args()
    theirs = trl_on_our_kernels if args.same_kernels else trl
    if not (source := args.data or chat_file(args)):
        sys.exit("error: oasst_chat is absent. Pass --data with a file whose records have messages.")
    model = args.model
    if not Path(model).exists():
        model = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "chats.jsonl")
        in_new_process(write_sample, source, data, model, args.seq_len, args.rows)
        own, peer = in_turns(
            partial(ours, model, data, args.seq_len), partial(theirs, model, data, args.seq_len)
        )
    for name, run in {"ours": own, "TRL": peer}.items():
        print(
            f"{name:>4}: {run.steps} steps, {run.targets:,} targets, "
            f"{run.targets / run.seconds:.1f} targets/s, {run.peak_mb:,.0f} MB"
        )
    if own.targets != peer.targets:
        sys.exit("error: The two trainers had different targets, so their speeds cannot be compared.")
    print(
        f"speed {own.targets / own.seconds / (peer.targets / peer.seconds):.2f}x (goal: 2.5x), "
        f"memory {own.peak_mb / peer.peak_mb:.2f}x (goal: under 1x)"
    )


if __name__ == "__main__":
    main()
