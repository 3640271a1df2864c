"""`torchtitan-packing evaluate`: a checkpoint or a pretrained model on the validation sets."""

import argparse
import json
import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torchtitan_packing.cli.terminal import console, table, text
from torchtitan_packing.config import JobConfig
from torchtitan_packing.config.sections import ActivationCheckpoint
from torchtitan_packing.model.spec import AddedTokens
from torchtitan_packing.progress import local_rank
from torchtitan_packing.training.distributed.batch_stats import BatchSource
from torchtitan_packing.training.distributed.mesh import build_mesh
from torchtitan_packing.training.distributed.ranks import Ranks, SharedError, connect, local_device
from torchtitan_packing.training.distributed.stopping import StopRequest
from torchtitan_packing.training.forward import make_loss
from torchtitan_packing.training.job import sharded_model
from torchtitan_packing.training.memory import explaining_memory
from torchtitan_packing.training.plan import Inputs, Plan, plan_weights
from torchtitan_packing.training.probe import probe_isolation
from torchtitan_packing.training.reporting.console import print_error
from torchtitan_packing.training.reporting.metric_files import open_charts
from torchtitan_packing.training.restore import load_tensors
from torchtitan_packing.training.validation import Validator


def main(options: argparse.Namespace, config: JobConfig) -> int:
    with connect(local_device(), config.comm.init_timeout_seconds) as ranks:
        try:
            plan, inputs = plan_weights(config, options.step, ranks, evaluates=True)
            with explaining_memory(plan, plan.stages[0], inputs.spec.attn_type):
                figures = _evaluate(plan, inputs, ranks)
        except SharedError as error:
            if local_rank() == 0:
                print_error(error)
            ranks.gather(None)  # torchrun would end the rank that prints once another had left
            return 1
    if ranks.rank == 0:
        model = str(plan.start.checkpoint or plan.start.hf_model)
        if options.json:
            print(json.dumps({"model": model, **figures}, indent=2))
        else:
            _print_table(model, figures)
        with ExitStack() as stack:  # A run of its own does not disturb a job that is still training.
            folder = stack.enter_context(plan.dump.uploading())
            for chart in open_charts(plan.metrics, folder, plan.record, "evaluate", None, stack):
                chart(figures)
    return 0


def _evaluate(plan: Plan, inputs: Inputs, ranks: Ranks) -> dict[str, Any]:
    """Loads the weights, and returns the figures of a validation line in `metrics.jsonl`."""
    spec = inputs.spec
    execution = replace(plan.execution, activation_checkpoint=ActivationCheckpoint(mode="none"))
    if plan.start.hf_model:
        with ranks.together():
            spec = spec.matched_to(plan.start.hf_model, AddedTokens())
    with ranks.together():
        # The run's other degrees change no result, and need not fit these ranks.
        context = math.gcd(execution.parallelism.context_parallel_degree, ranks.size)
        mesh = build_mesh(ranks.device.type, context=context)
        settings = replace(plan.validation, counts_each_rank=False)  # These need not be the run's ranks.
        validator = Validator(settings, inputs.validation, BatchSource(ranks, mesh, spec))
    with ranks.together():
        model = sharded_model(spec, execution, mesh, ranks.device, seed=0)
        load_tensors(plan.start, spec, model, {})
    with ranks.together():
        probe_isolation(spec, model, mesh, plan.validation.seq_len, plan.validation.rows)
    figures = validator.score(model, make_loss(model, mesh), StopRequest())
    if figures is None:
        raise SharedError("torchrun has ended, so the evaluation stops.")
    return {"step": plan.state.step, **figures}


def _print_table(model: str, figures: dict[str, Any]) -> None:
    rows = [
        (name, f"{own['targets']:,}", f"{own['loss']:.4f}", f"{own['bits_per_byte'] or math.nan:.4f}")
        for name, own in figures["sets"].items()
    ]
    rows.append(("all", f"{figures['val_targets']:,}", f"{figures['val_loss']:.4f}", ""))
    console().print(text(model, "bold"))
    console().print(table("", ["set", "targets", "loss", "bits per byte"], rows))
