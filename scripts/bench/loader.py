"""The loader on c4_web with torchtitan's test tokenizer, in rows of 2,048.

speed    tokens/s over an epoch (ten for a store) in batches of 8, beside torchtitan 0.2.2's loader
scale    peak memory, state size and time to resume at ten times the data
ranks    CPU time a streamed row for one of 1,024 ranks, over that of a lone rank
start    time and memory to the first batch, with 200 sources and with rows of 131,072
fill     the share of rows that documents fill, in each order and in a mix of 200 sources
reports  a rank's time for a logged step and a save, with 200 sources and 8 or 1,024 ranks
"""

import gc
import gzip
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from common import parser, texts, tokenizer_folder
from made_up_store import made_up_store
from streams import fill, peak_mb, reports, start
from torchdata.stateful_dataloader import StatefulDataLoader

from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig
from torchtitan_packing.data.loader import StepLoader

SEQ_LEN, BATCH, RANKS = 2048, 8, 1024


def count_tokens(batches: Iterable[Any]) -> int:
    return sum(labels.numel() for _, labels in batches)


def step_tokens(dataset: HuggingFaceTextDataset) -> int:
    total = 0
    for step in StepLoader(dataset, BATCH):
        if not step.has_data:
            break
        total += step.tokens
    return total


def speed(folder: Path, tokenizer_path: str, repeats: int) -> None:
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
    from torchtitan.components.tokenizer import HuggingFaceTokenizer as TitanTokenizer
    from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataset as TitanDataset

    def titan() -> Any:
        return TitanDataset("c4_test", str(folder / "text"), TitanTokenizer(tokenizer_path), SEQ_LEN)

    def ours(name: str) -> Callable[[], Any]:
        packing = PackingConfig(order="stream" if name == "text" else "auto")
        return lambda: HuggingFaceTextDataset(
            folder / name, None, HuggingFaceTokenizer(tokenizer_path), SEQ_LEN, packing=packing
        )

    def stateful(dataset: Any) -> int:
        return count_tokens(StatefulDataLoader(dataset, BATCH))

    cases = {
        "torchtitan 0.2.2, text": (titan, stateful),
        "text, trainer's loader": (ours("text"), step_tokens),
        "text, StatefulDataLoader": (ours("text"), stateful),
        "store, the dataset alone": (ours("store10"), count_tokens),
        "store, trainer's loader": (ours("store10"), step_tokens),
        "store, StatefulDataLoader": (ours("store10"), stateful),
    }
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(repeats):
        for name, (make, read) in cases.items():
            dataset, started = make(), time.perf_counter()
            rates[name].append(read(dataset) / (time.perf_counter() - started))
    peer = statistics.median(rates["torchtitan 0.2.2, text"])
    print("| loader | M tokens/s | over torchtitan |\n|---|---|---|")
    for name, values in rates.items():
        print(f"| {name} | {statistics.median(values) / 1e6:.2f} | {statistics.median(values) / peer:.2f}× |")


def one_epoch(path: Path, order: Any, tokenizer_path: str, repeats: int) -> tuple[float, float, float]:
    """Peak MB, the largest state in kB, and milliseconds from a saved state to its first row."""
    tokenizer, packing = HuggingFaceTokenizer(tokenizer_path), PackingConfig(order=order)
    dataset = HuggingFaceTextDataset(path, None, tokenizer, SEQ_LEN, packing=packing)
    states = [dataset.state_dict() for row, _ in enumerate(dataset) if row % 100 == 0]
    peak = peak_mb()
    seconds = []
    late = states[len(states) // 4 : -1] or states  # A short text has only one state.
    for state in late[:: max(len(late) // (2 * repeats), 1)]:
        started = time.perf_counter()
        resumed = HuggingFaceTextDataset(path, None, tokenizer, SEQ_LEN, packing=packing, state=state)
        rows = iter(resumed)
        next(rows)
        seconds.append(time.perf_counter() - started)
        time.sleep(seconds[-1])  # its threads finish the next block
    return peak, max(len(json.dumps(state)) for state in states) / 1e3, 1e3 * statistics.median(seconds)


def scale(folder: Path, tokenizer_path: str, repeats: int) -> None:
    print("| data | peak MB | largest state, kB | resume, ms |\n|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, order in [("text", "stream"), ("gzip", "stream"), ("text", "global"), ("store", "global")]:
            small, large = (
                pool.apply(one_epoch, (folder / n, order, tokenizer_path, repeats))
                for n in (name, f"{name}10")
            )
            print(
                f"| {name}, {order} | "
                + " | ".join(f"{a:.1f} → {b:.1f} ({b / a - 1:+.0%})" for a, b in zip(small, large))
                + " |"
            )


def ranks(folder: Path, tokenizer_path: str, repeats: int) -> None:
    tokenizer = HuggingFaceTokenizer(tokenizer_path)

    def microseconds(name: str, world: int, lanes: int, rows: int) -> float:
        packing = PackingConfig(order="stream", lanes=lanes)
        dataset = HuggingFaceTextDataset(
            folder / name, None, tokenizer, SEQ_LEN, world - 1, world, True, packing=packing
        )
        loader, started = StepLoader(dataset, BATCH), time.process_time()
        for _ in islice(loader, rows // BATCH):
            pass
        spent = time.process_time() - started
        loader.close()
        time.sleep(1)  # its threads finish the block that they are in
        return 1e6 * spent / rows

    lone, one = (min(microseconds("files", world, world, 4096) for _ in range(2)) for world in (1, RANKS))
    print(
        f"text in 1,024 files: {lone:,.0f} µs a row alone, {one:,.0f} in one of 1,024 lanes ({one / lone:.2f}×)"
    )


def prepare(folder: Path, documents: list[str], tokenizer_path: str) -> None:
    lines = "".join(json.dumps({"text": text}) + "\n" for text in documents)
    for name in ("text", "text10", "gzip", "gzip10", "files"):
        (folder / name).mkdir()
    (folder / "text/data.jsonl").write_text(lines)
    (folder / "text10/data.jsonl").write_text(lines * 10)
    packed = gzip.compress(lines.encode())
    (folder / "gzip/data.jsonl.gz").write_bytes(packed)
    (folder / "gzip10/data.jsonl.gz").write_bytes(packed * 10)
    for file in range(RANKS):
        (folder / f"files/{file}.jsonl").symlink_to(folder / "text/data.jsonl")
    tokenizer = HuggingFaceTokenizer(tokenizer_path)
    tokens, lengths = tokenizer.encode_documents(documents)
    for name, times in [("store", 1), ("store10", 10)]:
        made_up_store(folder / name, tokenizer, np.tile(lengths, times), np.tile(tokens, times))


def main() -> None:
    parts = {"speed": speed, "scale": scale, "ranks": ranks, "start": start, "fill": fill, "reports": reports}
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=parts)
    arguments.add_argument("--repeats", type=int, default=5)
    options = arguments.parse_args()
    gc.disable()  # as both trainers do between their own collections
    tokenizer_path = str(tokenizer_folder(options))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHTITAN_PACKING_CACHE"] = f"{folder}/cache"
        prepare(Path(folder), texts(options), tokenizer_path)
        for name, part in parts.items():
            if options.only in (None, name):
                part(Path(folder), tokenizer_path, options.repeats)
                print(flush=True)


if __name__ == "__main__":
    main()
