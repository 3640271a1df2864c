"""How full the stream's rows are, and how fast `pack` is, beside plain best-fit decreasing.

Documents of the text are drawn with replacement until they fill `--rows` rows. Fill is measured on the
rows that HuggingFaceTextDataset yields with default settings. Speed is CPU time, the best of several turns.
"""

import random
import tempfile
import time
from bisect import bisect_left, insort
from pathlib import Path

import common
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gpt2_data import ROW_LENGTHS, gpt2_documents, gpt2_folder
from measure import seconds_by_turns

from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.packing.packer import pack


def best_fit_decreasing(lengths: list[int], seq_len: int) -> list[list[int]]:
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (room, row), ascending
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        at = bisect_left(gaps, (lengths[index], 0))
        room, row = gaps.pop(at) if at < len(gaps) else (seq_len, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        if room > lengths[index]:
            insort(gaps, (room - lengths[index], row))
    return rows


def resampled(lengths: list[int], tokens: int, seed: int) -> list[int]:
    """Indices of documents that hold `tokens` together."""
    generator, drawn = random.Random(seed), []
    while tokens > 0:
        drawn.append(generator.randrange(len(lengths)))
        tokens -= lengths[drawn[-1]]
    return drawn


def pieces(lengths: list[int], seq_len: int) -> list[int]:
    return [min(seq_len, length - start) for length in lengths for start in range(0, length, seq_len)]


def stream_fill(
    documents: pa.Array, expected_pieces: list[int], seq_len: int, tokenizer: str | Path
) -> float:
    """Also checks that no target is lost, and that no document which fits a row is cut."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "ids.parquet"
        pq.write_table(pa.table({"input_ids": documents}), path, row_group_size=1000)
        rows, found = 0, []
        for inputs, labels in HuggingFaceTextDataset(path, None, HuggingFaceTokenizer(tokenizer), seq_len):
            segments = inputs["seq_lens"][inputs["seq_lens"] > 0].tolist()
            found += segments[:-1] if labels[-1] == -100 else segments
            rows += 1
    assert sorted(found) == sorted(expected_pieces)
    return sum(found) / (rows * seq_len)


def print_speed(lengths: list[int], seq_len: int) -> None:
    packers = {"pack": pack, "best fit": best_fit_decreasing}
    runs = {label: lambda _, packer=packer: packer(lengths, seq_len) for label, packer in packers.items()}
    seconds = seconds_by_turns(runs, 3, time.process_time)
    print(f"  {len(lengths):,} pieces, at least {-(-sum(lengths) // seq_len):,} rows:")
    for label, packer in packers.items():
        speed = sum(lengths) / min(seconds[label]) / 1e6
        print(f"    {label}: {len(packer(lengths, seq_len)):,} rows, {speed:,.0f}M tokens/s", flush=True)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--rows", type=int, default=6000)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    for name, seq_len in ROW_LENGTHS.items():
        documents = gpt2_documents(args, name)
        lengths = [len(ids) - 1 for ids in documents]  # shifted
        table = pa.array(documents, pa.large_list(pa.int32()))
        fills, plain = [], []
        for seed in range(args.seeds):
            drawn = resampled(lengths, args.rows * seq_len, seed)
            cut = pieces([lengths[index] for index in drawn], seq_len)
            fills.append(stream_fill(table.take(drawn), cut, seq_len, args.tokenizer or gpt2_folder()))
            plain.append(sum(cut) / seq_len / len(best_fit_decreasing(cut, seq_len)))
        print(
            f"{name} at {seq_len:,}: the stream fills {np.mean(fills):.3%} (worst seed {min(fills):.3%}); "
            f"best fit over the whole set {np.mean(plain):.3%}"
        )
        for rows in (args.rows, 10 * args.rows) if name == "c4_web" else (args.rows,):
            drawn = resampled(lengths, rows * seq_len, 0)
            print_speed(pieces([lengths[index] for index in drawn], seq_len), seq_len)


if __name__ == "__main__":
    main()
