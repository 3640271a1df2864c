"""One of 4,096 ranks on a store of 15 trillion tokens, which a loopback S3 server computes as it is read.

The rank runs in a process of its own, once from the start and once from the merged state of all lanes.
"""

import argparse
import json
import math
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from scripts.bench.made_up_store import ComputedStore
from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.order.engine import RowEngine

RANKS = 4096
PARTS = 4096
CHUNKS_OF_A_PART = 3493


class Run(NamedTuple):
    seconds_to_first_step: float
    megabytes: float
    needed_bytes: float
    """The tokens and offsets of all rows that the rank's lane gave."""


def dataset(seq_len: int, rank: int, ranks: int, state: Any = None) -> HuggingFaceTextDataset:
    tokenizer = HuggingFaceTokenizer("builtin")
    return HuggingFaceTextDataset(ComputedStore.url, None, tokenizer, seq_len, rank, ranks, True, state=state)


def one_rank(seq_len: int, steps: int, state: Any = None) -> Run:
    started = time.perf_counter()
    data = dataset(seq_len, 1234, RANKS, state)
    with closing(StepLoader(data, 1)) as loader:
        next(loader)
        seconds = time.perf_counter() - started
        for _ in range(steps - 1):
            next(loader)
    tokens = steps * RANKS / data.state.stage.lanes * seq_len
    # Unlike `getrusage`, this peak leaves out the process that started this one.
    kilobytes = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return Run(seconds, kilobytes / 1e3, tokens * (2 + 8 / ComputedStore.record_tokens))


def all_ranks(seq_len: int, rows: int, chunk_records: int) -> tuple[list[set[Any]], dict[str, Any]]:
    """The chunks that each of the first rows comes from, and the state after those rows."""
    data = dataset(seq_len, 0, 1)
    places = []
    with closing(RowEngine(data.data, data.state)) as engine:
        for number in range(rows):
            [row] = engine.rows([number])
            engine.position += 1
            places.append({(piece.file, piece.record // chunk_records) for piece in row})
        return places, engine.state().to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq-len", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument(
        "--window", type=float, default=1e8, help="consecutive tokens whose chunks are counted"
    )
    options = parser.parse_args()
    chunk_records = (1 << 20) // ComputedStore.record_tokens
    server = ComputedStore(HuggingFaceTokenizer("builtin"), PARTS, CHUNKS_OF_A_PART, chunk_records)
    print(f"{PARTS * CHUNKS_OF_A_PART << 20:,} tokens")
    with server.serving():
        window = math.ceil(options.window / options.seq_len)
        places, state = all_ranks(options.seq_len, (2 * window // RANKS + 1) * RANKS, chunk_records)
        starts = range(0, len(places) - window, math.ceil(window / 20))
        fewest = min(len(set().union(*places[start : start + window])) for start in starts)
        print(f"{options.window:,.0f} consecutive tokens come from at least {fewest} chunks")
        print(
            f"the state of {len(state['lanes'])} lanes has {len(json.dumps(state)) / 1e6:.2f} MB", flush=True
        )
        for name, saved in ("start", None), ("resume", state):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                server.bytes_sent = 0
                run = pool.submit(one_rank, options.seq_len, options.steps, saved).result()
            print(
                f"{name}: {run.seconds_to_first_step:.1f} s to the first step, {run.megabytes:.0f} MB, and "
                f"{server.bytes_sent / run.needed_bytes:.2f}× its lane's bytes in {options.steps} steps"
            )


if __name__ == "__main__":
    main()
