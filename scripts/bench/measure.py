"""What the model's benchmarks share: packed rows of real text, and timing by turns."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from common import texts, tokenizer_folder
from torch import Tensor

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.packing.packer import pack

Batch = tuple[dict[str, Tensor], Tensor]

# Ids that the benchmarks put around each document. Every model here has room for them.
BOS, EOS = 2002, 2003


def web_documents(args: argparse.Namespace) -> list[list[int]]:
    """`c4_web`, or the user's text. Only lengths matter to speed, so ids are folded to fit any model."""
    encoded = HuggingFaceTokenizer(tokenizer_folder(args)).encode_batch(texts(args))
    return [[BOS, *(ids % BOS).tolist(), EOS] for ids in encoded]


def packed_batches(documents: list[list[int]], rows: int, seq_len: int, count: int) -> list[Batch]:
    """`count` batches of packed rows, at even quantiles of attention cost, so that a few are typical."""
    pieces = [d[start : start + seq_len + 1] for d in documents for start in range(0, len(d) - 1, seq_len)]
    packed = pack([len(piece) - 1 for piece in pieces], seq_len)
    packed.sort(key=lambda row: sum(len(pieces[i]) ** 2 for i in row))
    chosen = [packed[int((n + 0.5) * len(packed) / (rows * count))] for n in range(rows * count)]
    random.Random(0).shuffle(chosen)
    made = [_row([pieces[i] for i in row], seq_len) for row in chosen]
    inputs, seq_lens, labels = (torch.stack(column).split(rows) for column in zip(*made))
    return [({"input": i, "seq_lens": s}, y) for i, s, y in zip(inputs, seq_lens, labels)]


def _row(pieces: list[list[int]], seq_len: int) -> tuple[Tensor, Tensor, Tensor]:
    inputs = torch.tensor([token for piece in pieces for token in piece[:-1]])
    labels = torch.tensor([token for piece in pieces for token in piece[1:]])
    padding = seq_len - len(inputs)
    lengths = torch.tensor([len(piece) - 1 for piece in pieces] + [padding] * (padding > 0))
    return (
        F.pad(inputs, (0, padding)),
        F.pad(lengths, (0, seq_len - len(lengths))),
        F.pad(labels, (0, padding), value=-100),
    )


def seconds_by_turns(
    runs: Mapping[str, Callable[[int], object]], turns: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, list[float]]:
    """Times `run(turn)` of each in turn, so that a busy moment hits all alike. One warm-up is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        run(0)
    for turn in range(turns):
        for name, run in runs.items():
            start = clock()
            run(turn)
            seconds[name].append(clock() - start)
    return seconds


def medians(seconds: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in seconds.items()}
