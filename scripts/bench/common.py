"""The text and tokenizer of every benchmark: the user's, else those of our figures, else built-in ones."""

import argparse
import json
import math
import multiprocessing
import random
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.open import read_records
from torchtitan_packing.data.sources.columns import column_value
from torchtitan_packing.errors import UserError

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))  # Some benchmarks use the helpers in tests/support.


class Lengths(NamedTuple):
    """Of a set's documents, in characters, as a log-normal distribution."""

    documents: int
    median: int
    sigma: float


REFERENCE_SETS = {
    "c4_web": Lengths(3000, 1180, 1.09),
    "peps_long": Lengths(701, 13600, 0.87),
    "gsm8k": Lengths(1319, 495, 0.39),
}


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    data = result.add_argument_group("data")
    data.add_argument("--data", help="your text: a file, folder, glob or hub id, as for training.dataset")
    data.add_argument("--text-column", default="text")
    data.add_argument("--max-records", type=int, default=3000, help="how many of its first records to read")
    data.add_argument("--tokenizer", help="your tokenizer: a folder, a tokenizer.json or a hub id")
    data.add_argument(
        "--shared",
        type=Path,
        default=ROOT.parent / "shared",
        help="the data and tokenizer of docs/performance.md. Without them, built-in ones stand in",
    )
    return result


def texts(args: argparse.Namespace, name: str = "c4_web") -> list[str]:
    """The user's texts, or else those of the reference set `name`, or else built-in text of its lengths."""
    file = args.shared / "data" / f"{name}.jsonl.gz"
    if args.data:
        origin, found = args.data, _own_texts(args)
    elif file.exists():
        records = read_records(file)
        origin, found = file, [r.get("text") or f"{r['question']}\n{r['answer']}" for r in records]
    else:
        origin, found = (
            "built-in text of its lengths (pass --data for yours)",
            _stand_in(REFERENCE_SETS[name]),
        )
    print(f"{name}: {len(found):,} documents from {origin}", flush=True)
    return found


def chat_file(args: argparse.Namespace, name: str = "oasst_chat") -> Path | None:
    """A reference set of conversations, where it is present."""
    file = args.shared / "data" / f"{name}.jsonl.gz"
    return file if file.exists() else None


def tokenizer_folder(args: argparse.Namespace) -> Path:
    """The user's tokenizer, or else torchtitan's test tokenizer, or else the built-in one."""
    reference = args.shared / "torchtitan" / "tokenizer"
    try:
        return HuggingFaceTokenizer(args.tokenizer or (reference if reference.exists() else "builtin")).folder
    except UserError as error:
        sys.exit(f"error: {error}")


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """The caller never tokenizes or trains, so the child starts with no cache and its own threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def trained_steps(flags: list[str], folder: Path) -> list[dict[str, Any]]:
    """Runs our trainer, without checkpoints, and returns each step's metrics."""
    from torchtitan_packing.train import main as train

    quiet = ["--metrics.log_freq", "1", "--checkpoint.enable", "false"]
    with redirect_stdout(StringIO()):
        if train([*flags, *quiet, "--job.dump_folder", str(folder)]):
            sys.exit("error: Our trainer failed.")
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def _own_texts(args: argparse.Namespace) -> list[str]:
    try:
        records = list(islice(read_records(args.data, text_column=args.text_column), args.max_records))
    except UserError as error:
        sys.exit(f"error: {error}")
    values = [column_value(record, args.text_column) for record in records]
    if not any(values) or not all(isinstance(value, str) for value in values):
        sys.exit(
            f"error: Every record of {args.data} needs text in the column {args.text_column!r}. "
            "Name the right one with --text-column."
        )
    return [value for value in values if value]


def _stand_in(lengths: Lengths) -> list[str]:
    """It repeats itself, so a tokenizer's cache makes it faster to encode than real text."""
    text, generator = " ".join(record["text"] for record in read_records("builtin")), random.Random(0)
    sizes = (
        generator.lognormvariate(math.log(lengths.median), lengths.sigma) for _ in range(lengths.documents)
    )
    return [text[(start := generator.randrange(len(text) // 2)) : start + math.ceil(size)] for size in sizes]
