"""`torchtitan-packing inspect`: what the model will get, before a GPU hour is spent."""

import argparse
import json
from collections.abc import Callable, Iterable
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from torchtitan_packing.cli import plot, report
from torchtitan_packing.cli.step_documents import describe, rows_of_step
from torchtitan_packing.cli.survey import compare_strategies, figures, stage_figures, survey
from torchtitan_packing.cli.terminal import console, text
from torchtitan_packing.config import JobConfig
from torchtitan_packing.progress import progress_bar
from torchtitan_packing.training.plan import Inputs, Plan, plan_preview

Result = tuple[dict[str, Any], Iterable[RenderableType]]


def main(options: argparse.Namespace, config: JobConfig) -> int:
    plan, inputs = plan_preview(config, options.ranks, step=options.step)
    with progress_bar("Reading", None, " tokens") as bar:

        def progress(tokens: int) -> None:
            bar.update(tokens - bar.n)

        found, shown = (_step if options.step else _epoch)(plan, inputs, options, progress)
    if options.json:
        print(json.dumps(found, indent=2))
    else:
        out = console()
        for part in shown:
            out.print(part, soft_wrap=isinstance(part, Text))
            out.print()
    return 0


def _epoch(
    plan: Plan, inputs: Inputs, options: argparse.Namespace, progress: Callable[[int], None]
) -> Result:
    figure = options.plot and plot.new_figure(options.plot)
    stage = plan.stages[0]
    found = survey(inputs.listed(stage), options.max_tokens, progress)
    result = figures(found, compare_strategies(found, progress), stage)
    if len(plan.stages) > 1:
        result["stages"] = stage_figures(plan.stages, inputs, found, options.max_tokens, progress)
    if figure:
        plot.draw(figure, found, options.plot)
    rows = report.decoded_rows(found.first_rows[: options.rows], found.data, options.characters)
    return result, [*report.summary(result), *rows]


def _step(plan: Plan, inputs: Inputs, options: argparse.Namespace, progress: Callable[[int], None]) -> Result:
    data, rows = rows_of_step(plan, inputs, options.step, progress)
    pieces = describe(rows, data)
    targets = sum(piece.targets for row in rows for piece in row)
    skipped = options.step in plan.step.skip_data_steps
    title = f"Step {options.step}{' (skipped)' if skipped else ''}: {len(rows)} rows, {targets:,} targets"
    result = {
        "step": options.step,
        "skipped": skipped,
        "rows": len(rows),
        "targets": targets,
        "documents": pieces,
    }
    return result, [text(title, "bold"), *report.decoded_rows(rows, data, options.characters)]
