"""`torchtitan-packing tokenize`: the config's data as a token store."""

from pathlib import Path

from torchtitan_packing.cli.terminal import command_parser, console, progress_bar, text
from torchtitan_packing.config import parse_config
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.indexed.store_writer import write_store
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.data.sources.store import Manifest
from torchtitan_packing.training import build


def main(argv: list[str]) -> int:
    parser = command_parser(
        "tokenize", "Write the training data as a token store. Run it again after a kill."
    )
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="the store; a mix gets DIR/1, DIR/2, ..."
    )
    options, trainer_flags = parser.parse_known_args(argv)
    config = parse_config(trainer_flags)
    tokenizer = build.build_tokenizer(config)
    recipe = build.build_dataset(config, tokenizer).recipe
    vocab_size = max(recipe.vocab_size or 0, tokenizer.vocab_size)
    for number, source in enumerate(recipe.sources, 1):
        folder = options.output / str(number) if len(recipe.sources) > 1 else options.output
        counts = _write(source, tokenizer, folder, vocab_size, config.packing.seed).counts
        summary = (
            f"{source.name}: {counts.documents:,} documents with {counts.tokens:,} input tokens are in {folder}; "
            f"{counts.empty:,} empty and {counts.broken:,} broken records were skipped."
        )
        console().print(text(summary), soft_wrap=True)
    return 0


def _write(
    source: Source, tokenizer: HuggingFaceTokenizer, folder: Path, vocab_size: int, seed: int
) -> Manifest:
    files = len(source.shards)
    with progress_bar() as bar:
        task = bar.add_task("", total=files if files > 1 else None)

        def show(manifest: Manifest) -> None:
            done = len(manifest.records)
            description = f"{done} of {files} files, {manifest.tokens:,} tokens"
            bar.update(task, description=description, completed=done, total=files if done else None)

        return write_store(source, tokenizer, folder, vocab_size, show, seed)
