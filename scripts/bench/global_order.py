"""The global order on a synthetic store: its index, its shuffle, and what a row costs at any rank and step.

The store has the document lengths of the text, drawn with replacement. Its tokens are a sparse file of zeros, so
10 billion take 170 MB of disk, for their offsets. Everything is deleted at the end.
"""

import gc
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import common
import numpy as np
from gpt2_data import gpt2_documents
from made_up_store import made_up_store
from measure import medians, seconds_by_turns

from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig, SourceConfig, pack
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.order.engine import RowEngine

SEQ_LEN, ROWS_A_RANK = 2048, 8
TOKENIZER = HuggingFaceTokenizer("builtin")


def write_store(folder: Path, lengths: np.ndarray, tokens: int) -> Path:
    records = round(tokens / lengths.mean())
    return made_up_store(folder, TOKENIZER, np.random.default_rng(0).choice(lengths, records))


def open_data(
    store: Path,
    rank: int = 0,
    ranks: int = 1,
    sources: int = 1,
    seq_len: int = SEQ_LEN,
    stage: int = 1,
    **packing: int,
) -> HuggingFaceTextDataset:
    mix = [SourceConfig(dataset=str(store), cache_dir=f"{store}-cache", weight=n + 1) for n in range(sources)]
    settings = replace(PackingConfig(order="global"), **packing)
    return HuggingFaceTextDataset(
        "", None, TOKENIZER, seq_len, rank, ranks, True, packing=settings, mix=mix, stage=stage
    )


def engine_of(store: Path) -> RowEngine:
    data = open_data(store)
    return RowEngine(data.data, data.state)


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def build_index(store: Path, lengths: np.ndarray) -> tuple[float, float, float]:
    """CPU seconds, the MB by which the peak grew, and `pack`'s tokens a second. For a process of its own.

    `pack` gets 6,000 rows as in `packing.py`, between the index's blocks, so that a busy moment hits both alike.
    """
    drawn = np.random.default_rng(1).choice(lengths - 1, round(6000 * SEQ_LEN / lengths.mean())).tolist()
    pieces = [min(SEQ_LEN, length - start) for length in drawn for start in range(0, length, SEQ_LEN)]
    peer: list[float] = []
    blocks = count()

    def pack_by_turns(block: np.ndarray, seq_len: int) -> list[list[int]]:
        if next(blocks) % 4 == 0:
            started = time.process_time()
            pack(pieces, SEQ_LEN)
            peer.append(time.process_time() - started)
        return pack(block, seq_len)

    started, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with patch("torchtitan_packing.data.packing.layout.pack", pack_by_turns):
        open_data(store).prepare()
    seconds, after = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds - sum(peer), (after - before) / 1e3, sum(pieces) * len(peer) / sum(peer)


def report_index(store: Path, lengths: np.ndarray) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        seconds, megabytes, peer = pool.submit(build_index, store, lengths).result()
    whole = engine_of(store).prepare()[0].whole
    tokens, rows, index = whole.counts.tokens, whole.rows, size(Path(f"{store}-cache"))
    print(
        f"{tokens:,} tokens: indexed in {seconds:.1f} CPU seconds, {tokens / seconds / 1e6:,.0f}M tokens/s, "
        f"{tokens / seconds / peer:.2f} times pack's {peer / 1e6:,.0f}M; peak +{megabytes:,.0f} MB; "
        f"the index has {index / 1e6:,.1f} MB, {index / size(store):.2%} of the store; "
        f"fill {tokens / rows / SEQ_LEN:.3%}"
    )


def report_shuffle(store: Path) -> None:
    """Two epochs. A row's place is that of its first piece."""
    engine, offsets = engine_of(store), np.fromfile(store / "0.offsets.bin", "<i8")
    total, places = engine.prepare()[0].whole.rows, []
    for epoch in range(2):
        rows = engine.rows(range(epoch * total, (epoch + 1) * total))
        starts = [[offsets[piece.record] + piece.start for piece in row] for row in rows]
        marks = np.zeros(offsets[-1] + 1, np.int8)
        for row, firsts in zip(rows, starts):
            for piece, first in zip(row, firsts):
                marks[first + 1 : first + 1 + piece.length] += 1
        marks[offsets] += 1  # a document's first token is no target
        assert (marks == 1).all(), "a target is lost or repeated"
        places.append(np.array([firsts[0] for firsts in starts]))
    with_place = np.corrcoef(np.arange(total), places[0])[0, 1]
    with_next = np.corrcoef(*map(np.argsort, places))[0, 1]
    print(
        f"{total:,} rows: every target comes once in each of two epochs; a row's number correlates "
        f"{with_place:+.4f} with its place, and {with_next:+.4f} with its number in the next epoch"
    )


def report_ranks(store: Path, title: str, steps: int = 64, grouped: bool = False, **options: int) -> None:
    """Each turn reads the same rows again, so the disk, which costs all ranks the same, hides nothing."""
    datasets = {
        ranks: open_data(store, ranks - 1, ranks, group_rows=grouped * ranks * ROWS_A_RANK, **options)
        for ranks in (1, 4096)
    }

    def read(ranks: int) -> None:
        with closing(StepLoader(datasets[ranks], ROWS_A_RANK)) as loader:
            for _ in range(steps):
                next(loader)

    runs = {"alone": lambda _: read(1), "one of 4,096": lambda _: read(4096)}
    alone, many = medians(seconds_by_turns(runs, 7, time.process_time)).values()
    rows = steps * ROWS_A_RANK
    print(
        f"{title}: {alone / rows * 1e6:.0f} µs a row alone, "
        f"{many / rows * 1e6:.0f} as one of 4,096 ({many / alone:.2f}×)"
    )


def report_steps(store: Path, batch: int = 64) -> None:
    state = open_data(store).state_dict()

    def resume(step: int) -> None:
        data = open_data(store)
        data.load_state_dict(state | {"row": step * batch})
        next(iter(data))

    runs = {str(step): lambda _, step=step: resume(step) for step in (10, 1_000_000)}
    early, late = medians(seconds_by_turns(runs, 15)).values()
    print(f"resuming: {early * 1e3:.1f} ms at step 10, {late * 1e3:.1f} ms at step 1,000,000")


def report_stage(store: Path) -> None:
    first, second = open_data(store), open_data(store, seq_len=4 * SEQ_LEN, stage=2)
    state, started = (
        first.state_dict() | {"row": engine_of(store).prepare()[0].whole.rows // 2},
        time.process_time(),
    )
    second.load_state_dict(state)
    second.prepare()
    print(
        f"a second stage at {second.seq_len:,}, half way: "
        f"{time.process_time() - started:.1f} CPU seconds for the rest"
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--tokens", type=float, default=1e10, help="in the large store")
    args = parser.parse_args()
    lengths = np.array([len(ids) for ids in gpt2_documents(args, "c4_web")])
    with tempfile.TemporaryDirectory() as folder:
        small, tenth, large = (
            write_store(Path(folder, name), lengths, round(args.tokens * share))
            for name, share in [("small", 0.005), ("tenth", 0.1), ("large", 1)]
        )
        report_index(tenth, lengths)
        report_index(large, lengths)
        report_shuffle(small)
        gc.disable()  # as in the trainers, from step 1 on
        report_ranks(large, "one source")
        report_ranks(large, "one source, no balance", balance=False)
        report_ranks(large, "a mix of 50", sources=50)
        report_ranks(large, "group_rows", grouped=True)
        report_steps(large)
        report_stage(tenth)


if __name__ == "__main__":
    main()
