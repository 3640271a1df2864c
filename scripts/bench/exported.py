"""How much of a default fine-tune's fall in held-out loss its default export keeps, in full and with LoRA.

The peer is the float32 export rounded to the nearest bfloat16, as `model.to(torch.bfloat16)` saves it.
The data is GSM8K's first records, and its last ones are held out. Every loss comes from the `evaluate` command.
"""

import argparse
import json
import shutil
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

from common import ROOT, in_new_process
from safetensors.torch import load_file, save_file

from torchtitan_packing.cli.main import main as run_command
from torchtitan_packing.data.open import read_records
from torchtitan_packing.train import main as train


def output_of(name: str, flags: list[str]) -> str:
    with redirect_stdout(StringIO()) as output, redirect_stderr(StringIO()) as log:
        status = train(flags) if name == "train" else run_command([name, *flags])
    if status:
        sys.exit(output.getvalue() + log.getvalue())
    return output.getvalue()


def command(name: str, *flags: object) -> str:
    return in_new_process(output_of, name, list(map(str, flags)))


def write_chats(file: Path, records: list[dict[str, str]]) -> None:
    with file.open("w") as stream:
        for record in records:
            question = {"role": "user", "content": record["question"]}
            answer = {"role": "assistant", "content": record["answer"]}
            print(json.dumps({"messages": [question, answer]}), file=stream)


def loss_of(model: object, held_out: Path) -> float:
    flags = ["--checkpoint.initial_load_path", model, "--validation.dataset", held_out]
    scratch = held_out.with_name("scores")
    figures = command("evaluate", "--json", *flags, "--validation.seq_len", 512, "--job.dump_folder", scratch)
    return json.loads(figures)["val_loss"]


def round_to_nearest(folder: Path) -> None:
    for file in folder.glob("*.safetensors"):
        weights = {name: weight.bfloat16().float() for name, weight in load_file(file).items()}
        save_file(weights, file, {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--data", default=ROOT.parent / "shared/data/gsm8k.jsonl.gz", help="question and answer"
    )
    parser.add_argument(
        "--records", type=int, default=48, help="how many to train on; half as many are held out"
    )
    args = parser.parse_args()
    if not Path(args.data).exists():
        parser.error(
            f"{args.data} is absent. Pass --data with a file whose records have a question and an answer."
        )
    records = list(read_records(args.data))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        held_out = folder / "held_out.jsonl"
        write_chats(folder / "train.jsonl", records[: args.records])
        write_chats(held_out, records[-args.records // 2 :])
        before = loss_of(args.model, held_out)
        print(f"The base model's held-out loss is {before:.4f}.\n")
        print("| run | steps | as trained | default export | rounded to nearest | equal twice |")
        print("|---|---|---|---|---|---|")
        for name, flags in ("full", []), ("LoRA", ["--lora.rank", 8]):
            run = folder / name
            job = ["--job.dump_folder", run]
            data = [
                "--checkpoint.initial_load_path",
                args.model,
                "--training.dataset",
                folder / "train.jsonl",
            ]
            command("train", *job, *data, *flags)
            for output in "default", "again":
                command("export", *job, "--output", run / output)
            command("export", *job, "--output", run / "nearest", "--checkpoint.export_dtype", "float32")
            in_new_process(round_to_nearest, run / "nearest")

            [checkpoint] = run.glob("checkpoint/step-*")
            trained = loss_of(checkpoint, held_out)
            losses = [loss_of(run / output, held_out) for output in ("default", "nearest")]
            cells = [f"{loss:.4f} ({(before - loss) / (before - trained):.0%})" for loss in losses]
            files = run.glob("default/*")
            is_equal = all(file.read_bytes() == (run / "again" / file.name).read_bytes() for file in files)
            steps = checkpoint.name.removeprefix("step-")
            print(f"| {name} | {steps} | {trained:.4f} | {' | '.join(cells)} | {is_equal} |", flush=True)
            shutil.rmtree(run)


if __name__ == "__main__":
    main()
