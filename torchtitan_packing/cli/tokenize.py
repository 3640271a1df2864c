"""`torchtitan-packing tokenize`: the config's data as a token store."""

from pathlib import Path

from torchtitan_packing.cli.terminal import command_parser, console, text
from torchtitan_packing.config import parse_config
from torchtitan_packing.data.store.bucket import write_bucket_store
from torchtitan_packing.data.store.store import write_store
from torchtitan_packing.errors import is_first_rank
from torchtitan_packing.storage import is_url
from torchtitan_packing.training.plan import plan_preview


def main(argv: list[str]) -> int:
    parser = command_parser(
        "tokenize",
        "Write the training data as a token store. Ranks share the files. Run it again after a kill.",
    )
    parser.add_argument(
        "--output",
        required=True,
        metavar="DIR",
        help="a folder or a bucket's URL; a mix gets DIR/1, DIR/2, ...",
    )
    options, trainer_flags = parser.parse_known_args(argv)
    output, plan = options.output.rstrip("/"), plan_preview(parse_config(trainer_flags), reads_data=False)
    tokenizer, data_plan = plan.tokenizer, plan.open_dataset().plan
    vocab_size = max(data_plan.vocab_size or 0, tokenizer.vocab_size)
    for number, source in enumerate(data_plan.sources, 1):
        folder = f"{output}/{number}" if len(data_plan.sources) > 1 else output
        if is_url(folder):
            counts = write_bucket_store(source, tokenizer, folder, vocab_size, plan.packing.seed).counts
        else:
            path = Path(folder).expanduser()
            counts = write_store(source, tokenizer, path, vocab_size, seed=plan.packing.seed).counts
        summary = (
            f"{source.name}: {counts.documents:,} documents with {counts.tokens:,} input tokens are in {folder}; "
            f"{counts.empty:,} empty and {counts.broken:,} broken records were skipped."
        )
        if is_first_rank():
            console().print(text(summary), soft_wrap=True)
    return 0
