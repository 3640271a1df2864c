"""The entry point of `torchtitan-packing COMMAND`."""

import argparse
import importlib
import logging
import sys
from functools import partial

from torchtitan_packing import __version__
from torchtitan_packing.cli import train
from torchtitan_packing.cli.arguments import COMMANDS, parser_of
from torchtitan_packing.config.parse import parse_command_config
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.reporting.console import print_error, set_up_logging


def _warn_once(seen: set[str], record: logging.LogRecord) -> bool:
    """Drops repeated warnings, because a command may read the same data several times."""
    is_new = record.getMessage() not in seen
    seen.add(record.getMessage())
    return is_new or record.levelno < logging.WARNING


def _run(command: str, argv: list[str]) -> int:
    """Imports only what the command needs, and only once its flags are read."""
    if command == "train":
        return train.main(argv)
    options, trainer_flags = parser_of(command).parse_known_args(argv)
    config = parse_command_config(trainer_flags, options.step if command == "inspect" else None)
    return importlib.import_module(f"torchtitan_packing.cli.{command}").main(options, config)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="torchtitan-packing", description="Each command takes the trainer's config file and flags."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    set_up_logging(sys.stderr).addFilter(partial(_warn_once, set()))  # stdout is for the result only
    try:
        return _run(command, argv[1:])
    except (UserError, OSError) as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        logging.getLogger(__name__).info("Interrupted.")
        return 130
