"""The trainer's entry point: `python -m torchtitan_packing.train`, alone or under torchrun."""

import sys

from torchtitan_packing.config.parse import answer_help


def main(argv: list[str]) -> int:
    """Trains, and returns the exit status. A run that is told to stop, and saves, has succeeded."""
    answer_help(argv)
    from torchtitan_packing.cli import rank  # This imports torch, which --help should not wait for.

    return rank.main(argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
