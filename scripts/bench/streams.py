"""One rank's rows of streamed web text, with default settings, beside torchtitan 0.2.2's loader.

Our figures are with --tokenizer openai-community/gpt2.

The data is 1,024 files of the same documents, about 6 GB. Each case runs in a fresh process, and is timed from
the end of its first blocks, so that reading ahead gains it little. `loader.py` runs the other parts of this
file: what many sources, long rows and many ranks cost the stream.
"""

import gc
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import threading
import time
import timeit
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import parser, texts, tokenizer_folder

from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig, SourceConfig
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.order.state import with_lanes
from torchtitan_packing.training.distributed.batch_stats import BatchSource
from torchtitan_packing.training.distributed.mesh import build_mesh
from torchtitan_packing.training.distributed.ranks import connect

SOURCES, BATCH = 200, 8
SEQ_LEN, FILES = 2048, 1024
STREAM = PackingConfig(order="stream")


class Case(NamedTuple):
    ranks: int
    rows: int
    """Half as many come before the timed ones."""

    lanes: int | None = None


class Figures(NamedTuple):
    rows_a_second: float
    rows_a_cpu_second: float
    first_batch_seconds: float
    peak_mb: float
    descriptors: int
    threads: int
    fill: float
    shares_tokenized: float = 1.0


CASES = {
    "1, with one lane": Case(1, 32_768, lanes=1),
    "1": Case(1, 98_304),  # from the middle of the lanes' second blocks to that of their fifth
    "7": Case(7, 8192),
    "24": Case(24, 8192),
    "64": Case(64, 8192),
    "1,024": Case(1024, 1024),
}
PEER = Case(64, 512)


def peak_mb() -> float:
    """Unlike getrusage's, this peak does not start from the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _timed(tokens_of_batches: Iterator[int], rows: int, started: float) -> tuple[Figures, int]:
    """Also returns the tokens of all batches."""
    tokens = next(tokens_of_batches)
    first_batch = time.perf_counter() - started
    gc.disable()  # as both trainers do between their own collections
    tokens += sum(islice(tokens_of_batches, rows // 2 // BATCH - 1))
    wall = time.perf_counter()
    cpu = time.process_time()
    tokens += sum(islice(tokens_of_batches, rows // BATCH))
    rates = rows / (time.perf_counter() - wall), rows / (time.process_time() - cpu)
    held = peak_mb(), len(os.listdir("/proc/self/fd")), threading.active_count()
    return Figures(*rates, first_batch, *held, tokens / (1.5 * rows * SEQ_LEN)), tokens


def _ours(folder: Path, tokenizer_path: str, case: Case) -> Figures:
    tokenizer = HuggingFaceTokenizer(tokenizer_path)
    packing = PackingConfig(lanes=case.lanes) if case.lanes else PackingConfig()
    started = time.perf_counter()
    dataset = HuggingFaceTextDataset(
        folder, None, tokenizer, SEQ_LEN, case.ranks // 2, case.ranks, True, packing=packing
    )
    loader = StepLoader(dataset, BATCH)
    figures, tokens = _timed((step.tokens for step in loader), case.rows, started)
    loader.close()
    tokenized = sum(source.tokens for lane in loader.counts().values() for source in lane)
    return figures._replace(shares_tokenized=tokenized / tokens)


def _torchtitan(folder: Path, tokenizer_path: str, case: Case) -> Figures:
    """It streams the files as it does C4's. Each rank reads only its own, at the same rate on any number."""
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    os.environ["HF_DATASETS_CACHE"] = str(folder.parent / "cache")
    from datasets import load_dataset
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchtitan.components.tokenizer import HuggingFaceTokenizer as TitanTokenizer
    from torchtitan.hf_datasets import DatasetConfig, text_datasets

    def load(path: str) -> Any:
        return load_dataset("json", data_files=f"{path}/*.jsonl", split="train", streaming=True)

    text_datasets.DATASETS["web"] = DatasetConfig(str(folder), load, lambda record: record["text"])
    tokenizer = TitanTokenizer(tokenizer_path)
    started = time.perf_counter()
    dataset = text_datasets.HuggingFaceTextDataset(
        "web", None, tokenizer, SEQ_LEN, case.ranks // 2, case.ranks, True
    )
    batches = StatefulDataLoader(dataset, BATCH)
    return _timed((labels.numel() for _, labels in batches), case.rows, started)[0]


def write_web(folder: Path, documents: list[str]) -> Path:
    """The files are links to 16 that start at different documents."""
    lines = [json.dumps({"text": text}) + "\n" for text in documents]
    lines *= -(-(4 << 20) // sum(map(len, lines)))  # Less text would not be streamed.
    for number in range(16):
        first = number * len(lines) // 16
        (folder / f"text-{number}").write_text("".join(lines[first:] + lines[:first]))
    (folder / "web").mkdir()
    for file in range(FILES):
        (folder / f"web/{file}.jsonl").symlink_to(folder / f"text-{file % 16}")
    return folder / "web"


def _mix(folder: Path, sources: int) -> list[SourceConfig]:
    return [SourceConfig(dataset=str(folder / f"files/{number}.jsonl")) for number in range(sources)]


def _first_batch(folder: Path, tokenizer_path: str, sources: int, seq_len: int) -> tuple[float, float]:
    """Seconds from a loaded tokenizer to the first batch, and the peak MB once the loader has read ahead."""
    tokenizer = HuggingFaceTokenizer(tokenizer_path)
    started = time.perf_counter()
    dataset = HuggingFaceTextDataset(
        "", None, tokenizer, seq_len, infinite=True, packing=STREAM, mix=_mix(folder, sources)
    )
    loader = StepLoader(dataset, BATCH)
    next(loader)
    seconds = time.perf_counter() - started
    time.sleep(seconds)
    loader.close()
    return seconds, peak_mb()


def start(folder: Path, tokenizer_path: str, repeats: int) -> None:
    """Each start is in a process of its own, so the tokenizer's cache is cold."""
    print("| text | first batch, s | peak MB |\n|---|---|---|")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([BatchSource.__module__])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for pair in [((1, 2048), (SOURCES, 2048)), ((1, 8192), (1, 131_072))]:
            runs = [
                [pool.apply(_first_batch, (folder, tokenizer_path, *case)) for case in pair]
                for _ in range(repeats)
            ]
            small, large = ([statistics.median(values) for values in zip(*case)] for case in zip(*runs))
            title = " → ".join(f"{sources} × {seq_len:,}" for sources, seq_len in pair)
            cells = (f"{a:.2f} → {b:.2f} ({b / a:.1f}×)" for a, b in zip(small, large))
            print(f"| sources × seq_len: {title} | {' | '.join(cells)} |")


def fill(folder: Path, tokenizer_path: str, repeats: int) -> None:
    """Over one epoch, its last row included. The mix has 200 copies of the text, and gives 25 epochs' rows."""
    tokenizer, epoch_rows = HuggingFaceTokenizer(tokenizer_path), 0
    for title, order, sources in [
        ("global", "global", 1),
        ("stream", "stream", 1),
        ("a streamed mix", "stream", SOURCES),
    ]:
        packing = PackingConfig(order=order)  # type: ignore[arg-type]
        dataset = HuggingFaceTextDataset(
            "", None, tokenizer, 2048, packing=packing, mix=_mix(folder, sources)
        )
        tokens = [int((labels >= 0).sum()) for _, labels in islice(dataset, 25 * epoch_rows or None)]
        epoch_rows = epoch_rows or len(tokens)
        print(f"{title}: {len(tokens):,} rows, {sum(tokens) / len(tokens) / 2048:.3%} full")


def reports(folder: Path, tokenizer_path: str, repeats: int) -> None:
    """One rank's own work, with a lane for each rank. The collectives run in a group of one."""
    tokenizer = HuggingFaceTokenizer(tokenizer_path)
    print("| ranks | logged step, ms | save, ms | rank 0 joins the lanes, ms |\n|---|---|---|---|")
    with connect(torch.device("cpu"), 60) as ranks:
        batches = BatchSource(ranks, build_mesh("cpu"), None)  # type: ignore[arg-type]
        for world in (8, 1024):
            packing = PackingConfig(order="stream", lanes=world, window_rows=64)
            dataset = HuggingFaceTextDataset(
                "", None, tokenizer, 2048, 0, world, True, packing=packing, mix=_mix(folder, SOURCES)
            )
            loader = StepLoader(dataset, BATCH)
            for _ in range(16):
                next(loader)
            loader.close()
            time.sleep(2)  # its threads finish the block that they are in
            print(
                f"| {world:,} | {' | '.join(f'{ms:.2f}' for ms in _report_times(batches, loader, repeats))} |"
            )


def _report_times(batches: BatchSource, loader: StepLoader, repeats: int) -> list[float]:
    state, world = loader.state_dict(), loader.dataset.dp_world_size
    actions = [
        lambda: batches.counts(loader),
        lambda: batches.whole_state(loader, loader.state_dict()),
        lambda: json.dumps(
            with_lanes(state, ([state["lanes"][0] | {"lane": lane}] for lane in range(world)))
        ),
    ]
    return [1e3 * statistics.median(timeit.repeat(action, number=1, repeat=repeats)) for action in actions]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    arguments.add_argument("--repeats", type=int, default=3)
    arguments.add_argument(
        "--rows",
        type=int,
        help=f"timed in each case, a multiple of {2 * BATCH}. Few rows only check the script",
    )
    options = arguments.parse_args()

    def sized(case: Case) -> Case:
        return case._replace(rows=options.rows or case.rows)

    tokenizer_path = str(tokenizer_folder(options))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([BatchSource.__module__])
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        web = write_web(Path(folder), texts(options))
        runs: dict[str, list[Figures]] = {name: [] for name in ("torchtitan, 64", *options.only)}
        for _ in range(options.repeats):
            runs["torchtitan, 64"].append(pool.apply(_torchtitan, (web, tokenizer_path, sized(PEER))))
            for name in options.only:
                runs[name].append(pool.apply(_ours, (web, tokenizer_path, sized(CASES[name]))))
    medians = {name: Figures(*map(statistics.median, zip(*own))) for name, own in runs.items()}
    peer = medians["torchtitan, 64"]
    print(
        "| ranks | M tokens/s | over torchtitan | in CPU time | shares tokenized | fill | first batch, s | "
        "peak MB | descriptors | threads |\n" + "|---" * 10 + "|"
    )
    for name, own in medians.items():
        cells = (
            name,
            f"{own.rows_a_second * SEQ_LEN / 1e6:.2f}",
            f"{own.rows_a_second / peer.rows_a_second:.1f}×",
            f"{own.rows_a_cpu_second / peer.rows_a_cpu_second:.1f}×",
            f"{own.shares_tokenized:.2f}",
            f"{own.fill:.2%}",
            f"{own.first_batch_seconds:.2f}",
            *(f"{count:,.0f}" for count in (own.peak_mb, own.descriptors, own.threads)),
        )
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
