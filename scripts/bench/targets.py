"""Times the trainer's step at a large vocabulary when a tenth of the tokens are targets.

The model is `debugmodel`, and a step is one row of random documents. The peer is the same step with every token
a target, so that it computes the LM head for every token. The two trainers take turns.
"""

import argparse
import json
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

from common import trained_steps
from turns import in_turns, our_trainer_taking_turns

DOCUMENTS_PER_ROW = 4


def typical_step(share: float, args: argparse.Namespace) -> tuple[float, int]:
    """The median seconds of the steps after the first, and a step's targets, which end each document."""
    generator = random.Random(0)
    length = args.seq_len // DOCUMENTS_PER_ROW
    context = round(length * (1 - share))
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        with data.open("w") as file:
            for _ in range(DOCUMENTS_PER_ROW * (args.steps + 1)):
                ids = generator.choices(range(args.vocab_size), k=length)
                print(json.dumps({"input_ids": ids, "labels": [-100] * context + ids[context:]}), file=file)
        flags = f"""--model.flavor debugmodel --model.vocab_size {args.vocab_size} --training.local_batch_size 1
            --training.steps {args.steps + 1} --training.seq_len {args.seq_len}
            --activation_checkpoint.mode none"""
        with our_trainer_taking_turns():
            _, *steps = trained_steps([*flags.split(), "--training.dataset", str(data)], Path(folder, "run"))
    return statistics.median(step["step_seconds"] for step in steps), steps[0]["targets"]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--vocab-size", type=int, default=128256)
    options.add_argument("--seq-len", type=int, default=2048)
    options.add_argument("--steps", type=int, default=3)
    args = options.parse_args()
    (own, few), (peer, every) = in_turns(partial(typical_step, 0.1, args), partial(typical_step, 1, args))
    print(f"{few:,} targets take {own:.2f} s, and {every:,} take {peer:.2f} s: {peer / own:.2f}x (goal: 3x)")


if __name__ == "__main__":
    main()
