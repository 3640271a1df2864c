"""The chunked loss beside the plain one, from hidden states to their gradients, at a 128K vocabulary.

The plain loss is `cross_entropy(logits.float(), labels)`. At the default size it needs about 13 GB.
Memory is the allocator's peak beyond the inputs.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # for the helpers in tests/

from tests.support.memory import peak_megabytes
from torchtitan_packing.model.loss import chunked_cross_entropy


def plain_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, reduction="sum")


def measure(
    loss: Callable[..., Tensor], hidden: Tensor, weight: Tensor, labels: Tensor
) -> tuple[float, float, list[Tensor]]:
    """Seconds, peak megabytes, and the gradients."""
    gradients: list[Tensor] = []
    seconds = []

    def run() -> None:
        start = time.perf_counter()
        gradients.extend(torch.autograd.grad(loss(hidden, weight, labels) / len(labels), (hidden, weight)))
        seconds.append(time.perf_counter() - start)

    megabytes = peak_megabytes(run)
    return seconds[0], megabytes, gradients


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--tokens", type=int, default=8192)
    options.add_argument("--vocab-size", type=int, default=128256)
    options.add_argument("--dim", type=int, default=256)
    args = options.parse_args()
    torch.manual_seed(0)
    hidden = torch.randn(args.tokens, args.dim, requires_grad=True)
    weight = (torch.randn(args.vocab_size, args.dim) * args.dim**-0.5).requires_grad_()
    labels = torch.randint(args.vocab_size, (args.tokens,))
    labels[::17] = -100

    print(f"{args.tokens} tokens, vocabulary {args.vocab_size}, dim {args.dim}, float32")
    seconds, megabytes, gradients = measure(chunked_cross_entropy, hidden, weight, labels)
    print(f"chunked {seconds:6.1f} s {megabytes:7.0f} MB")
    plain_seconds, plain_megabytes, plain_gradients = measure(plain_loss, hidden, weight, labels)
    print(f"plain   {plain_seconds:6.1f} s {plain_megabytes:7.0f} MB")
    error = max(float((a - b).norm() / b.norm()) for a, b in zip(gradients, plain_gradients))
    print(
        f"memory {megabytes / plain_megabytes:.2f}x (goal: under 0.5x), speed {plain_seconds / seconds:.2f}x, "
        f"relative error of the gradients {error:.1e}"
    )


if __name__ == "__main__":
    main()
