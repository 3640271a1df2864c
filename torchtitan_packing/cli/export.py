"""`torchtitan-packing export`: a checkpoint as a folder that transformers loads."""

from pathlib import Path
from typing import cast

from torchtitan_packing.cli.terminal import command_parser, positive
from torchtitan_packing.config import parse_config
from torchtitan_packing.errors import printable
from torchtitan_packing.training.distributed.ranks import ALONE
from torchtitan_packing.training.export import export_run
from torchtitan_packing.training.plan import plan_weights
from torchtitan_packing.training.resume import find_checkpoint


def main(argv: list[str]) -> int:
    parser = command_parser("export", "Write a checkpoint as a transformers model. Give its run's config.")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder, or its URL")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, metavar="N", help="the step (default: the newest complete one)")
    which.add_argument("--average", type=_steps, metavar="N,N,...", help="the mean of these steps' weights")
    parser.add_argument("--adapter", action="store_true", help="write only the LoRA adapter, for peft")
    options, trainer_flags = parser.parse_known_args(argv)
    *earlier, last = options.average or [options.step]
    plan = plan_weights(parse_config(trainer_flags), last)
    others = [cast(Path, find_checkpoint(plan.checkpoint_folder, step, ALONE)) for step in earlier]
    export_run(plan, options.output, options.adapter, others)
    steps = ", ".join(map(str, [*earlier, last]))
    exported = f"the mean of steps {steps}" if earlier else plan.start.checkpoint
    print(printable(f"Exported {exported} to {options.output}."))
    return 0


def _steps(text: str) -> list[int]:
    return sorted({positive(word) for word in text.replace(",", " ").split() or [text]})
