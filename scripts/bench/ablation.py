"""What the document mask and the reset of positions do to the loss of a small model.

Each seed trains four ways on c4_web, from the same weights and on the same rows in the same order.
All are scored on the same held-out documents, each alone in its row. Longer ones are cut to a row.
It takes about 10 minutes on one core.
"""

import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import common
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from tokenizers import ByteLevelBPETokenizer

from torchtitan_packing import (
    Decoder,
    DecoderConfig,
    HuggingFaceTextDataset,
    HuggingFaceTokenizer,
    PackingConfig,
    post_dataloading_process,
)

MODEL = DecoderConfig(dim=64, n_layers=2, n_heads=2, vocab_size=1024, multiple_of=32)
PEAK_LR = 3e-3
SCORINGS = 5
HELD_OUT_EVERY = 30

# (mask_documents, reset_positions). The first is the default, with which the others are compared.
WAYS = [(True, True), (True, False), (False, True), (False, False)]


@dataclass(frozen=True)
class Data:
    file: Path
    held_out: list[torch.Tensor]
    tokenizer: HuggingFaceTokenizer
    seq_len: int

    def batches(self, way, seed):
        packing = PackingConfig(mask_documents=way[0], reset_positions=way[1], seed=seed)
        rows = HuggingFaceTextDataset(
            self.file, None, self.tokenizer, self.seq_len, infinite=True, packing=packing
        )
        return iter(torch.utils.data.DataLoader(rows, batch_size=1))


def fit_tokenizer(texts, folder):
    """A small vocabulary keeps the logits cheap, and one fitted to the text keeps several documents in a row."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, MODEL.vocab_size, show_progress=False, special_tokens=["<s>", "</s>"])
    bpe.save(str(folder / "tokenizer.json"))
    return HuggingFaceTokenizer(folder, bos_token="<s>", eos_token="</s>")


def split_data(args, folder, seq_len):
    texts = common.texts(args)
    held_out = set(texts[::HELD_OUT_EVERY])
    texts = [text for text in texts if text not in held_out]
    file = folder / "train.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = fit_tokenizer(texts, folder)
    documents = tokenizer.encode_batch(sorted(held_out), add_bos=True, add_eos=True)
    rows = [torch.tensor(ids[: seq_len + 1], dtype=torch.int64) for ids in documents]
    return Data(file, rows, tokenizer, seq_len)


def backward(model, batch):
    inputs, labels, extra_inputs, extra_kwargs = post_dataloading_process(*batch, model)
    logits = model(inputs, **extra_inputs, **extra_kwargs)
    model.zero_grad()
    F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    return logits.detach()


@torch.no_grad()
def score(model, documents):
    losses = [F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none") for ids in documents]
    return float(torch.cat(losses).double().mean())


def train(data, way, seed, steps):
    """The trained model, and its held-out loss by step."""
    model = Decoder(MODEL)
    model.init_weights(seed=seed)
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_LR, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps), 1, (steps - step) / (0.3 * steps))
    )
    due, curve = {steps * (n + 1) // SCORINGS for n in range(SCORINGS)}, {}
    for step, batch in zip(range(1, steps + 1), data.batches(way, seed)):
        backward(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step in due:
            curve[step] = score(model, data.held_out)
    return model, curve


def one_pass(model, data, way, rows=8):
    """The logits and gradients of a few rows, with no update."""
    logits, gradients = [], []
    for _, batch in zip(range(rows), data.batches(way, seed=0)):
        logits.append(backward(model, batch))
        gradients += [weight.grad.flatten() for weight in model.parameters()]
    return torch.cat(logits), torch.cat(gradients)


def cells(way):
    return f"| {'on' if way[0] else 'off'} | {'reset' if way[1] else 'running'} |"


def print_losses(curves):
    finals = {way: [curve[max(curve)] for curve in curves[way]] for way in WAYS}
    print("| mask | positions | held-out loss, mean ± s.d. | minus the first row, for each seed |")
    print("|---|---|---|---|")
    for way, losses in finals.items():
        gaps = ", ".join(f"{own - first:+.1e}" for own, first in zip(losses, finals[WAYS[0]]))
        spread = f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}"
        print(f"{cells(way)} {spread} | {gaps if way != WAYS[0] else ''} |")


def print_one_pass(model, data):
    print("\nThe same trained weights on the same rows, against mask on and positions reset:\n")
    print("| mask | positions | largest change of a logit | relative change of the gradient |")
    print("|---|---|---|---|")
    logits, gradient = one_pass(model, data, WAYS[0])
    for way in WAYS[1:]:
        own_logits, own_gradient = one_pass(model, data, way)
        change = (own_gradient - gradient).norm() / gradient.norm()
        print(f"{cells(way)} {(own_logits - logits).abs().max():.1e} | {change:.1e} |")


def plot(curves, file):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    steps = list(curves[WAYS[0]][0])
    losses = {way: torch.tensor([list(c.values()) for c in curves[way]], dtype=torch.float64) for way in WAYS}
    for number, way in enumerate(WAYS):
        label = f"mask {'on' if way[0] else 'off'}, positions {'reset' if way[1] else 'running'}"
        for axes, values in ((left, losses[way]), (right, losses[way] - losses[WAYS[0]])):
            axes.plot(steps, values.mean(0), "-" if way[1] else "--", color=f"C{number}", label=label)
            axes.fill_between(steps, values.amin(0), values.amax(0), color=f"C{number}", alpha=0.15, lw=0)
    left.set(title="Held-out loss (band: range over seeds)", xlabel="step", ylabel="nats a target")
    right.set(title="Minus the same seed with mask on, positions reset", xlabel="step")
    left.legend(frameon=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="at least 2")
    parser.add_argument("--steps", type=int, default=500, help="one row each")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--plot", type=Path, default=Path("outputs/ablation.png"))
    args = parser.parse_args()
    if args.seeds < 2 or args.steps < SCORINGS:
        parser.error(f"a spread needs at least 2 seeds, and a curve {SCORINGS} steps")
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        data = split_data(args, Path(folder), args.seq_len)
        curves, models = {way: [] for way in WAYS}, {}
        for seed in range(args.seeds):
            for way in WAYS:
                models[way], curve = train(data, way, seed, args.steps)
                curves[way].append(curve)
                print(f"seed {seed} {cells(way)} {curve[args.steps]:.6f}", file=sys.stderr)
        print(
            f"{sum(weight.numel() for weight in models[WAYS[0]].parameters()):,} parameters, {args.steps} rows "
            f"of {args.seq_len:,} tokens, {args.seeds} seeds; {len(data.held_out)} held-out documents with "
            f"{sum(len(ids) - 1 for ids in data.held_out):,} targets.\n"
        )
        print_losses(curves)
        print_one_pass(models[WAYS[0]], data)
    plot(curves, args.plot)


if __name__ == "__main__":
    main()
