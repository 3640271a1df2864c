"""Tokens and processor time to a given held-out bits per byte on c4_web, beside torchtitan 0.2.2.

The peer is torchtitan's loader, Llama 3, loss and AdamW. Ours is the packed loader, the Decoder, the chunked
loss and Muon. Both have the same sizes, batch and shape of schedule, and for each seed the same first
weights. Each tunes its learning rate on seed 0. The target is what the peer reaches after `--steps`. We train
shorter runs, each with a whole schedule of its own, and interpolate between them. Time runs from the first
batch to the last update, so it leaves out our tokenizing, which comes first.

The default takes about 4 minutes on one core. Runs so short barely leave the loss's first plateau, which inflates
the ratios, so raise `--steps` before you rely on them. Published gains of Muon are much smaller at scale.
"""

import json
import math
import os
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import common
import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.ticker import EngFormatter
from torch.utils.data import DataLoader

from torchtitan_packing import Decoder, HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig
from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.config.sections import LRScheduler, Optimizer
from torchtitan_packing.model.decoder.config import FLAVORS
from torchtitan_packing.model.loss import chunked_cross_entropy
from torchtitan_packing.training.optimizer import build_optimizer
from torchtitan_packing.training.plan.schedule import lr_factor

MODEL = FLAVORS["tiny"]
ROWS, SEQ_LEN = 4, 256
HELD_OUT_EVERY = 75
SHARES = (0.15, 0.35, 0.55, 0.8)
"""The lengths of our runs, as shares of the peer's. The rate is tuned on the third."""
PEER, OURS, OURS_WITH_ADAMW = "torchtitan 0.2.2, AdamW", "ours, Muon", "ours, AdamW"


class Result(NamedTuple):
    bits_per_byte: float
    tokens: int
    seconds: float


class Experiment:
    def __init__(self, texts: list[str], tokenizer: Path, folder: Path) -> None:
        self.tokenizer, self.folder = HuggingFaceTokenizer(tokenizer), folder
        self.config = replace(MODEL, vocab_size=max(MODEL.vocab_size, self.tokenizer.vocab_size))
        held_out = sorted(set(texts[::HELD_OUT_EVERY]))
        self.texts = [text for text in texts if text not in held_out]
        self.held_out_bytes = sum(len(text.encode()) for text in held_out)
        documents = self.tokenizer.encode_batch(held_out, add_bos=True, add_eos=True)
        self.windows = [
            torch.tensor(ids[start : start + SEQ_LEN + 1], dtype=torch.int64)
            for ids in documents
            for start in range(0, len(ids) - 1, SEQ_LEN)
        ]

    @torch.no_grad()
    def score(self, model: torch.nn.Module) -> float:
        """Every target of the held-out documents counts. Each window of a document is alone in its row."""
        nats = sum(
            F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="sum") for ids in self.windows
        )
        return float(nats) / math.log(2) / self.held_out_bytes

    def data(self, seed: int) -> Path:
        """torchtitan reads a file in order, so each seed has the documents in another."""
        folder = self.folder / str(seed)
        folder.mkdir(exist_ok=True)
        texts = random.Random(seed).sample(self.texts, len(self.texts))
        if not (file := folder / "train.jsonl").exists():
            file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return folder

    def peer(self, start: Decoder, data: Path, lr: float) -> tuple:
        from torchtitan.components.tokenizer import HuggingFaceTokenizer as TitanTokenizer
        from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataset as TitanDataset
        from torchtitan.models.llama3 import Transformer, llama3_args

        names = "dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "multiple_of"
        sizes = {name: getattr(self.config, name) for name in names}
        model = Transformer(replace(llama3_args["debugmodel"], max_seq_len=SEQ_LEN, **sizes))
        model.load_state_dict(start.state_dict())
        rows = TitanDataset(
            "c4_test", str(data), TitanTokenizer(str(self.tokenizer.folder)), SEQ_LEN, 0, 1, True
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr, (0.9, 0.95), weight_decay=0.1, fused=True)

        def loss(input_dict: dict, labels: torch.Tensor) -> torch.Tensor:
            return F.cross_entropy(model(input_dict["input"]).flatten(0, 1), labels.flatten())

        return model, rows, optimizer, loss

    def ours(self, model: Decoder, data: Path, lr: float, name: str, seed: int) -> tuple:
        options = {
            "infinite": True,
            "packing": PackingConfig(seed=seed),
            "cache_dir": f"{self.folder}/tokens",
        }
        rows = HuggingFaceTextDataset(data / "train.jsonl", None, self.tokenizer, SEQ_LEN, **options)
        optimizer = build_optimizer(model, Optimizer(name=name, lr=lr), list(model.layers.values()))

        def loss(input_dict: dict, labels: torch.Tensor) -> torch.Tensor:
            inputs, labels, extra_inputs, extra_kwargs = post_dataloading_process(input_dict, labels, model)
            head = partial(chunked_cross_entropy, labels=labels)
            return model(inputs, **extra_inputs, **extra_kwargs, head=head) / (labels >= 0).sum()

        return model, rows, optimizer, loss

    def train(self, recipe: str, steps: int, seed: int, lr: float) -> Result:
        start, data = Decoder(self.config), self.data(seed)
        start.init_weights(seed=seed)
        if recipe == PEER:
            model, rows, optimizer, loss = self.peer(start, data, lr)
        else:
            model, rows, optimizer, loss = self.ours(start, data, lr, recipe.split()[-1], seed)
        batches, schedule = iter(DataLoader(rows, ROWS)), LRScheduler(warmup_steps=steps // 10)
        for step in range(1, steps + 1):
            batch = next(batches)
            if step == 1:  # Neither side is charged for its start, which a real run makes up for many times.
                started = time.process_time()
            optimizer.zero_grad()
            loss(*batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for group in optimizer.param_groups:
                group["lr"] = lr * lr_factor(schedule, steps, step)
            optimizer.step()
        seconds = time.process_time() - started
        result = Result(self.score(model), steps * ROWS * SEQ_LEN, seconds)
        print(f"{recipe}, {steps} steps, seed {seed}, rate {lr:g}: {result}", flush=True)
        return result


def tuned(result_at: Callable[[float], Result], lr: float) -> float:
    """Doubles or halves the rate until both neighbours are worse."""
    for factor in (2, 0.5):
        while result_at(lr * factor).bits_per_byte < result_at(lr).bits_per_byte:
            lr *= factor
    return lr


def gains(target: Result, own: list[Result]) -> tuple[float, float]:
    """The peer's tokens and time over ours. They are lower bounds if our shortest run beats the target."""
    bits, tokens, seconds = np.array(sorted(own)).T
    needed = (np.interp(target.bits_per_byte, bits, np.log(cost), left=np.nan) for cost in (tokens, seconds))
    fewer, faster = np.array(target[1:]) / np.exp(list(needed))
    return float(fewer), float(faster)


def plot(results: dict[str, list[list[Result]]], file: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained", sharey=True)
    for axes, column, label in zip(panels, (1, 2), ("training tokens", "processor seconds")):
        for number, (recipe, seeds) in enumerate(results.items()):
            values = np.array(seeds)
            mean = values.mean(0)
            axes.plot(mean[:, column], mean[:, 0], "o-", color=f"C{number}", label=recipe)
            axes.plot(values[..., column], values[..., 0], ".", color=f"C{number}", alpha=0.4)
        axes.axhline(np.mean([runs[0].bits_per_byte for runs in results[PEER]]), color="C0", ls=":")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(xlabel=label, xlim=(0, None))
    panels[0].set(ylabel="held-out bits per byte")
    panels[0].legend(frameon=False)
    figure.suptitle("Each point is the end of a whole run. Large points are means over the seeds.")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--steps", type=int, default=200, help=f"the peer's, of {ROWS} rows of {SEQ_LEN} tokens"
    )
    parser.add_argument("--plot", type=Path, default=Path("outputs/pretrain.png"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    lengths = [round(share * args.steps) for share in SHARES]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_CACHE=f"{folder}/cache")
        train = cache(Experiment(common.texts(args), common.tokenizer_folder(args), Path(folder)).train)
        muon_lr, adamw_lr = (
            tuned(partial(train, OURS, lengths[2], 0), 0.04),
            tuned(partial(train, PEER, args.steps, 0), 0.02),
        )
        results: dict[str, list[list[Result]]] = {PEER: [], OURS: [], OURS_WITH_ADAMW: []}
        for seed in range(args.seeds):
            results[PEER].append([train(PEER, args.steps, seed, adamw_lr)])
            results[OURS].append([train(OURS, steps, seed, muon_lr) for steps in lengths])
        # This run shows how much of the gain is Muon's.
        results[OURS_WITH_ADAMW].append([train(OURS_WITH_ADAMW, lengths[-1], 0, adamw_lr)])
    print(f"\nTuned rates: {adamw_lr:g} for AdamW, {muon_lr:g} for Muon.")
    ratios = [gains(target, own) for [target], own in zip(results[PEER], results[OURS])]
    for name, goal, values in zip(("fewer tokens", "less time"), (1.5, 1.8), zip(*ratios)):
        each = ", ".join(f"{value:.2f}" for value in values)
        print(f"Median: {np.median(values):.2f}x {name} (seeds: {each}; goal: {goal}x)")
    plot(results, args.plot)


if __name__ == "__main__":
    main()
