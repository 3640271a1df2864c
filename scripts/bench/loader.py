"""The loader on c4_web with torchtitan's test tokenizer, in rows of 2,048.

speed    tokens/s over an epoch (ten for a store) in batches of 8, beside torchtitan 0.2.2's loader
scale    peak memory, state size and time to resume at ten times the data
ranks    CPU time a row for one of 1,024 ranks, over that of a lone rank
start    time and memory to the first batch, with 200 sources and with rows of 131,072
reports  a rank's time for a logged step and a save, with 200 sources and 8 or 1,024 ranks
"""

import gc
import gzip
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from common import parser, texts, tokenizer_folder
from streams import reports, start
from torchdata.stateful_dataloader import StatefulDataLoader

from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig, SourceConfig
from torchtitan_packing.data.indexed.store_writer import write_store
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.sources.source import open_source
from torchtitan_packing.data.sources.store import MANIFEST, MANIFEST_JSON, read_manifest

SEQ_LEN, BATCH, RANKS = 2048, 8, 1024


def count_tokens(batches: Iterable[Any]) -> int:
    return sum(labels.numel() for _, labels in batches)


def step_tokens(dataset: HuggingFaceTextDataset) -> int:
    total = 0
    for step in StepLoader(dataset, BATCH):
        if not step.rows:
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
        return lambda: HuggingFaceTextDataset(
            folder / name, None, HuggingFaceTokenizer(tokenizer_path), SEQ_LEN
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


def peak_mb() -> float:
    """Unlike getrusage's, this peak does not start from the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def one_epoch(path: Path, tokenizer_path: str, repeats: int) -> tuple[float, float, float]:
    """Peak MB, the largest state in kB, and milliseconds from a saved state to its first row."""
    tokenizer = HuggingFaceTokenizer(tokenizer_path)
    dataset = HuggingFaceTextDataset(path, None, tokenizer, SEQ_LEN)
    states = [dataset.state_dict() for row, _ in enumerate(dataset) if row % 100 == 0]
    peak = peak_mb()
    seconds = []
    late = states[len(states) // 4 : -6]
    for state in late[:: len(late) // (2 * repeats)]:
        started = time.perf_counter()
        resumed = HuggingFaceTextDataset(path, None, tokenizer, SEQ_LEN)
        resumed.load_state_dict(state)
        rows = iter(resumed)
        next(rows)
        seconds.append(time.perf_counter() - started)
        time.sleep(seconds[-1])  # its threads finish the next window
    return peak, max(len(json.dumps(state)) for state in states) / 1e3, 1e3 * statistics.median(seconds)


def scale(folder: Path, tokenizer_path: str, repeats: int) -> None:
    print("| data | peak MB | largest state, kB | resume, ms |\n|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in ("text", "gzip", "store"):
            small, large = (
                pool.apply(one_epoch, (folder / n, tokenizer_path, repeats)) for n in (name, f"{name}10")
            )
            print(
                f"| {name} | "
                + " | ".join(f"{a:.1f} → {b:.1f} ({b / a - 1:+.0%})" for a, b in zip(small, large))
                + " |"
            )


def ranks(folder: Path, tokenizer_path: str, repeats: int) -> None:
    tokenizer = HuggingFaceTokenizer(tokenizer_path)

    def microseconds(name: str, world: int, lanes: int, rows: int) -> float:
        packing = PackingConfig(lanes=lanes)
        dataset = HuggingFaceTextDataset(
            folder / name, None, tokenizer, SEQ_LEN, world - 1, world, True, packing=packing
        )
        loader, started = StepLoader(dataset, BATCH), time.process_time()
        for _ in islice(loader, rows // BATCH):
            pass
        spent = time.process_time() - started
        loader.close()
        time.sleep(1)  # its threads finish the window that they are in
        return 1e6 * spent / rows

    print("| data | lanes | lone rank, µs a row | one of 1,024 | ratio |\n|---|---|---|---|---|")
    for name, lanes, rows in [("files", RANKS, 4096), ("store64", RANKS, 16384), ("store64", 1, 128)]:
        lone = min(microseconds(name, 1, 1, max(rows, 16384 * (lanes == 1))) for _ in range(2))
        one = min(microseconds(name, RANKS, lanes, rows) for _ in range(2))
        kind = "text in 1,024 files" if name == "files" else "store"
        print(f"| {kind} | {lanes:,} | {lone:,.0f} | {one:,.0f} | {one / lone:.2f}× |")


def repeat_store(store: Path, folder: Path, times: int) -> None:
    """What tokenizing the text that many times over would write."""
    folder.mkdir()
    manifest = read_manifest(store)
    arrays = {name: array.array for name, array in manifest.arrays(store).items()}
    with (folder / "tokens.bin").open("wb") as file:
        file.writelines([arrays["tokens"].tobytes()] * times)
    np.concatenate([[0], np.tile(np.diff(arrays["offsets"]), times).cumsum()]).tofile(folder / "offsets.bin")
    manifest.tokens *= times
    manifest.records = [manifest.records[0] * times]
    (folder / MANIFEST).write_bytes(MANIFEST_JSON.dump_json(manifest))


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
    write_store(
        open_source(SourceConfig(dataset=str(folder / "text"))),
        tokenizer,
        folder / "store",
        tokenizer.vocab_size,
    )
    for times in (10, 64):
        repeat_store(folder / "store", folder / f"store{times}", times)


def main() -> None:
    parts = {"speed": speed, "scale": scale, "ranks": ranks, "start": start, "reports": reports}
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=parts)
    arguments.add_argument("--repeats", type=int, default=5)
    options = arguments.parse_args()
    gc.disable()  # as both trainers do between their own collections
    tokenizer_path = str(tokenizer_folder(options))
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), texts(options), tokenizer_path)
        for name, part in parts.items():
            if options.only in (None, name):
                part(Path(folder), tokenizer_path, options.repeats)
                print(flush=True)


if __name__ == "__main__":
    main()
