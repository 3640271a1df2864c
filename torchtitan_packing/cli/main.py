"""The entry point of `torchtitan-packing COMMAND`."""

import argparse
import importlib
import logging
import sys
from functools import partial

from torchtitan_packing.errors import UserError
from torchtitan_packing.training.reporting.console import print_error, set_up_logging

COMMANDS = {
    "inspect": "show what the model will get from the data, or got at one step",
    "tokenize": "write the data once as a token store",
    "verify": "check isolation, positions, targets and resuming on this device",
    "evaluate": "score a checkpoint or a pretrained model on the validation sets",
    "export": "write a checkpoint as a transformers model",
}


def _warn_once(seen: set[str], record: logging.LogRecord) -> bool:
    """Drops repeated warnings, because a command may read the same data several times."""
    is_new = record.getMessage() not in seen
    seen.add(record.getMessage())
    return is_new or record.levelno < logging.WARNING


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="torchtitan-packing", description="Each command takes the trainer's config file and flags."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    set_up_logging(sys.stderr).addFilter(partial(_warn_once, set()))  # stdout is for the result only
    try:
        return importlib.import_module(f"torchtitan_packing.cli.{command}").main(argv[1:])
    except (UserError, OSError) as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        logging.getLogger(__name__).info("Interrupted.")
        return 130
