"""What the benchmarks share: where the real text lies, and how to read it."""

import argparse
import gzip
import json
from pathlib import Path


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    result.add_argument(
        "--shared",
        type=Path,
        default=Path(__file__).resolve().parents[3] / "shared",
        help="the folder with data/ and torchtitan/tokenizer/",
    )
    return result


def texts(shared: Path, name: str) -> list[str]:
    """The texts of `c4_web`, `peps_long` or `gsm8k`."""
    with gzip.open(shared / "data" / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
        records = map(json.loads, lines)
        return [r["text"] if "text" in r else r["question"] + "\n" + r["answer"] for r in records]
