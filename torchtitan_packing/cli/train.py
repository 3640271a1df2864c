"""`torchtitan-packing train`: starts the trainer's ranks on this machine."""

import os
import sys

from torchtitan_packing.config import parse_config
from torchtitan_packing.errors import UserError


def main(argv: list[str]) -> int:
    if config_file := os.environ.get("CONFIG_FILE"):
        argv = ["--job.config_file", config_file, *argv]
    parse_config(argv)  # This answers --help, and finds a mistyped flag, before torch is imported.
    trainer = ["-m", "torchtitan_packing.train", *argv]
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun has started the ranks, and this is one of them.
        os.execv(sys.executable, [sys.executable, *trainer])

    from torchtitan_packing.training import launch

    return launch.main(["--standalone", f"--nproc_per_node={_ranks()}", *trainer])


def _ranks() -> int:
    import torch

    asked = os.environ.get("NGPU") or "auto"
    if asked == "auto":
        return torch.cuda.device_count() or 1
    if not asked.isdecimal() or int(asked) < 1:
        raise UserError(f"NGPU is {asked!r}; it should be the number of ranks to start, 1 or more.")
    return int(asked)
