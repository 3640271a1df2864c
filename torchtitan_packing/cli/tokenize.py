"""`torchtitan-packing tokenize`: the config's data as a token store."""

import argparse
from pathlib import Path

from torchtitan_packing.cli.terminal import console, text
from torchtitan_packing.config import JobConfig
from torchtitan_packing.data.store.bucket import write_bucket_store
from torchtitan_packing.data.store.store import write_store
from torchtitan_packing.progress import is_first_rank
from torchtitan_packing.storage import is_url
from torchtitan_packing.training.plan import plan_preview


def main(options: argparse.Namespace, config: JobConfig) -> int:
    output = options.output.rstrip("/")
    plan, inputs = plan_preview(config, reading="listing")
    data = inputs.listed(plan.stages[0])
    tokenizer = data.tokenizer
    vocab_size = max(data.vocab_size or 0, tokenizer.vocab_size)
    for number, source in enumerate(data.sources, 1):
        folder = f"{output}/{number}" if len(data.sources) > 1 else output
        if is_url(folder):
            counts = write_bucket_store(source, tokenizer, folder, vocab_size, data.packing.seed).counts
        else:
            path = Path(folder).expanduser()
            counts = write_store(source, tokenizer, path, vocab_size, seed=data.packing.seed).counts
        summary = (
            f"{source.name}: {counts.documents:,} documents with {counts.tokens:,} input tokens are in {folder}; "
            f"{counts.empty:,} empty and {counts.broken:,} broken records were skipped."
        )
        if is_first_rank():
            console().print(text(summary), soft_wrap=True)
    return 0
