"""`torchtitan-packing inspect`: what the model will get, before a GPU hour is spent."""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from torchtitan_packing.cli import plot, report
from torchtitan_packing.cli.step_documents import describe, rows_of_step
from torchtitan_packing.cli.survey import compare_strategies, figures, stage_figures, survey
from torchtitan_packing.cli.terminal import command_parser, console, positive, spellings, text
from torchtitan_packing.config import parse_config
from torchtitan_packing.errors import progress_bar
from torchtitan_packing.training.plan import Plan, plan_preview
from torchtitan_packing.training.stages import later_plans

Result = tuple[dict[str, Any], Iterable[RenderableType]]


def main(argv: list[str]) -> int:
    parser = command_parser("inspect", "Show the documents, targets and rows that a config gives.")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--plot", type=Path, metavar="FILE", help="draw lengths, rows and a mask")
    what.add_argument("--step", type=positive, metavar="N", help="show the documents of this training step")
    for flag, default, meaning in [
        ("--max-tokens", 20_000_000, "read only a sample of about this size"),
        ("--ranks", 1, "the data-parallel ranks of the planned run"),
        ("--rows", 2, "how many rows to decode, up to 32"),
        ("--characters", 1000, "how much of a segment's text to show"),
    ]:
        parser.add_argument(
            *spellings(flag), type=positive, default=default, metavar="N", help=f"{meaning} ({default:,})"
        )
    options, trainer_flags = parser.parse_known_args(argv)
    if options.step:  # The run's own records decide the batch size, so --ranks need not divide it.
        plan = plan_preview(parse_config(trainer_flags), of_saved_run=True)
    else:
        plan = plan_preview(parse_config(trainer_flags), options.ranks)

    with progress_bar("Reading", None, " tokens") as bar:

        def progress(tokens: int) -> None:
            bar.update(tokens - bar.n)

        found, shown = (_step if options.step else _epoch)(plan, options, progress)
    if options.json:
        print(json.dumps(found, indent=2))
    else:
        out = console()
        for part in shown:
            out.print(part, soft_wrap=isinstance(part, Text))
            out.print()
    return 0


def _epoch(plan: Plan, options: argparse.Namespace, progress: Callable[[int], None]) -> Result:
    figure = options.plot and plot.new_figure(options.plot)
    later = later_plans(plan)
    found = survey(plan.open_dataset().plan, options.max_tokens, progress)
    steps = min(later, default=plan.training.steps + 1) - 1
    result = figures(found, compare_strategies(found, progress), steps, plan.batch.global_rows)
    if later:
        result["stages"] = stage_figures({1: plan} | later, found, options.max_tokens, progress)
    if figure:
        plot.draw(figure, found, options.plot)
    rows = report.decoded_rows(found.first_rows[: options.rows], found.data_plan, options.characters)
    return result, [*report.summary(result), *rows]


def _step(plan: Plan, options: argparse.Namespace, progress: Callable[[int], None]) -> Result:
    data_plan, rows = rows_of_step(plan, options.step, options.ranks, progress)
    pieces = [{"row": n, **describe(piece, data_plan)} for n, row in enumerate(rows, 1) for piece in row]
    targets = sum(piece.targets for row in rows for piece in row)
    skipped = options.step in plan.training.skip_data_steps
    title = f"Step {options.step}{' (skipped)' if skipped else ''}: {len(rows)} rows, {targets:,} targets"
    result = {
        "step": options.step,
        "skipped": skipped,
        "rows": len(rows),
        "targets": targets,
        "documents": pieces,
    }
    return result, [text(title, "bold"), *report.decoded_rows(rows, data_plan, options.characters)]
