#!/usr/bin/env python
"""Train and evaluate a causal language model with transformers' Trainer, on packed or padded text.

    python scripts/run_clm.py --model_name_or_path HuggingFaceTB/SmolLM2-135M --train_file train.jsonl \\
        --packing --do_train --do_eval --output_dir out

See --help and docs/transformers.md.
"""

import sys

from torchtitan_packing.hf.arguments import CausalArguments
from torchtitan_packing.hf.run import main

if __name__ == "__main__":
    sys.exit(main(CausalArguments, sys.argv[1:]))
