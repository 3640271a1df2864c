"""Each command's own flags. This file imports no command, so that `--help` need not wait for torch."""

import argparse
from pathlib import Path

from torchtitan_packing.model.settings import BACKENDS

COMMANDS = {
    "train": "start the trainer's ranks on this machine",
    "inspect": "show what the model will get from the data, or got at one step",
    "estimate": "say how much memory, time and disk a run needs on GPUs",
    "tokenize": "write the data once as a token store",
    "verify": "check isolation, positions, targets and resuming on this device",
    "evaluate": "score a checkpoint or a pretrained model on the validation sets",
    "export": "write a checkpoint as a transformers model",
}


def parser_of(command: str) -> argparse.ArgumentParser:
    """`parse_known_args` leaves the trainer's flags for `parse_command_config`."""
    parser = argparse.ArgumentParser(
        prog=f"torchtitan-packing {command}",
        epilog="It also takes the trainer's --job.config_file and flags. With --job.dump_folder and no config "
        "file, it starts from the config that the run in that folder saved.",
        allow_abbrev=False,
    )
    _ADD_FLAGS[command](parser)
    return parser


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show the documents, targets and rows that a config gives."
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--plot", type=_path, metavar="FILE", help="draw lengths, rows and a mask")
    what.add_argument("--step", type=_positive, metavar="N", help="show the documents of this training step")
    for flag, default, meaning in [
        ("--max-tokens", 20_000_000, "read only a sample of about this size"),
        ("--ranks", 1, "the data-parallel ranks of the planned run"),
        ("--rows", 2, "how many rows to decode, up to 32"),
        ("--characters", 1000, "how much of a segment's text to show"),
    ]:
        parser.add_argument(
            *_spellings(flag), type=_positive, default=default, metavar="N", help=f"{meaning} ({default:,})"
        )


def _estimate(parser: argparse.ArgumentParser) -> None:
    parser.description = "Say what a run needs on 80 GB GPUs. It takes no GPU and reads no weights."
    parser.add_argument("--ranks", type=_positive, default=1, metavar="N", help="the run's GPUs (1)")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")


def _tokenize(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Write the training data as a token store. Ranks share the files. Run it again after a kill."
    )
    parser.add_argument(
        "--output",
        required=True,
        metavar="DIR",
        help="a folder or a bucket's URL; a mix gets DIR/1, DIR/2, ...",
    )


def _verify(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Check isolation, positions, targets and resuming, and time the backends. Exits 1 on a fault."
    )
    parser.add_argument(
        "--ranks", type=_positive, default=1, metavar="N", help="the run's data-parallel ranks"
    )
    parser.add_argument(
        *_spellings("--max-tokens"), type=_positive, metavar="N", help="the sample's size (two blocks)"
    )
    parser.add_argument(
        "--backends", nargs="+", choices=BACKENDS, default=BACKENDS, help="beside the run's own"
    )


def _step(text: str) -> int | str:
    if text == "best":
        return text
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a step's number nor 'best'")
    return int(text)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    parser.description = "Score a model on the validation sets, alone or under torchrun."
    parser.add_argument(
        "--step",
        type=_step,
        metavar="N",
        help="the newest by default; best has the lowest val_loss; 0 is checkpoint.initial_load_path",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")


def _export(parser: argparse.ArgumentParser) -> None:
    parser.description = "Write a checkpoint as a transformers model."
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder, or its URL")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--step",
        type=_step,
        metavar="N",
        help="the newest complete one by default; best has the lowest val_loss",
    )
    which.add_argument("--average", type=_steps, metavar="N,N,...", help="the mean of these steps' weights")
    parser.add_argument("--adapter", action="store_true", help="write only the LoRA adapter, for peft")


_ADD_FLAGS = {
    "inspect": _inspect,
    "estimate": _estimate,
    "tokenize": _tokenize,
    "verify": _verify,
    "evaluate": _evaluate,
    "export": _export,
}


def _spellings(flag: str) -> list[str]:
    """Returns the flag with hyphens and with underscores, as the trainer accepts both."""
    return sorted({flag, "--" + flag[2:].replace("-", "_")})


def _path(word: str) -> Path:
    """The shell leaves the ~ of `--flag=~/file` as it is."""
    return Path(word).expanduser()


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)


def _steps(text: str) -> list[int]:
    return sorted({_positive(word) for word in text.replace(",", " ").split() or [text]})
