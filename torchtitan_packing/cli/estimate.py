"""`torchtitan-packing estimate`: what a run needs, before its GPUs are booked."""

import argparse
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchtitan_packing.cli.terminal import console, table, text
from torchtitan_packing.config import JobConfig
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.sampling import first_lengths
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.spec import ModelSpec, RowSplit
from torchtitan_packing.training.distributed.mesh import check_row_length, shard_degree
from torchtitan_packing.training.plan import Inputs, StagePlan, plan_preview
from torchtitan_packing.training.plan.checks import attention_backend
from torchtitan_packing.training.plan.defaults import batch_shape
from torchtitan_packing.training.plan.fit import with_fewer_rows
from torchtitan_packing.training.plan.peak import Footprint, Workload
from torchtitan_packing.training.plan.trials import sampled_rows

GIB = 1 << 30
# An H100 SXM: the memory that CUDA reports of its 80 GB, and its dense bfloat16 peak.
CARD_BYTES = int(79.2 * GIB)
CARD_FLOPS = 989e12
MOST_BYTES = 80e9  # Of live tensors. That leaves the card 4.7 GiB for CUDA, NCCL and fragmentation.
MFU = 0.4
_SAMPLED_SOURCES = 8
_MOST_RANKS = 4096


def main(options: argparse.Namespace, config: JobConfig) -> int:
    degrees = config.parallelism
    context = degrees.context_parallel_degree
    shard_degree(
        options.ranks, degrees.data_parallel_replicate_degree, degrees.data_parallel_shard_degree, context
    )
    plan, inputs = plan_preview(config, options.ranks // context, reading="as needed", card_bytes=CARD_BYTES)
    spec = inputs.spec
    attention_backend(spec, plan.execution, torch.device("cuda"))
    _check_split(spec, context)
    footprint = inputs.footprint or Footprint(spec, plan.execution, plan.optimizer)

    stages = [stage for stage in plan.stages if stage.steps]
    weights = list(footprint.model.parameters())
    figures: dict[str, Any] = {
        "parameters": sum(weight.numel() for weight in weights),
        "trained_parameters": sum(weight.numel() for weight in weights if weight.requires_grad),
        "tokens": round(sum(map(_tokens, stages))),
        "flops": sum(_flops(stage, inputs) for stage in stages),
        "checkpoint_gib": _gib(footprint.checkpoint_bytes()),
        "stages": [],
    }
    for stage in stages:
        workload = Workload(plan.execution, stage.batch, stage.data.seq_len, stage.has_trees)
        figures["stages"].append(
            {
                "start_step": stage.start_step,
                "seq_len": stage.data.seq_len,
                "peak_gib": _gib(footprint.peak(workload)),
                "local_batch_size": stage.batch.rows,
                "activation_checkpoint": plan.execution.activation_checkpoint.mode,
                "to_fit": _to_fit(workload, footprint, spec),
            }
        )
    if options.json:
        print(json.dumps(figures, indent=2))
    else:
        _print_tables(figures, options.ranks)
    return 0


def _gib(size: float) -> float:
    return float(f"{size / GIB:.4g}")


def _tokens(stage: StagePlan) -> float:
    return sum(source.tokens for source in stage.sources)


def _flops(stage: StagePlan, inputs: Inputs) -> float:
    """Attention's part depends on the lengths of the documents, so the largest sources are sampled."""
    data = inputs.listed(stage)
    largest = sorted(zip(stage.sources, data.sources), key=lambda pair: -pair[0].tokens)[:_SAMPLED_SOURCES]
    flops = 0.0
    for forecast, source in largest:
        flops += forecast.tokens * _flops_of_a_token(inputs.spec, data, source)
    return flops * _tokens(stage) / max(sum(forecast.tokens for forecast, _ in largest), 1)


def _flops_of_a_token(spec: ModelSpec, data: OpenData, source: Source) -> float:
    rows = sampled_rows(data, source)
    lengths = [length for row in rows for length in row.lengths] or first_lengths(data, source)
    shared = [length for row in rows for length in row.shared_lens]
    seq_lens = torch.tensor([lengths or [data.seq_len]])
    shared_lens = [torch.tensor([shared])] if any(shared) else []
    return spec.flops(seq_lens, *shared_lens) / int(seq_lens.sum())


def _check_split(spec: ModelSpec, ranks: int) -> None:
    """Refuses a model that cannot share its rows among so many ranks."""
    if ranks > 1:
        with torch.device("meta"):
            spec.split_rows(spec.build(), RowSplit(ranks, lambda rows: rows, lambda attend: attend))


def _to_fit(workload: Workload, footprint: Footprint, spec: ModelSpec) -> list[str] | None:
    """The settings that make a stage fit the card. It is empty if the stage fits, and None if none were found."""

    def fits(workload: Workload) -> bool:
        return footprint.peak(workload) <= MOST_BYTES

    if fits(workload):
        return []
    settings = {}
    for key, value, workload in _without_more_ranks(workload):  # noqa: B020 (each builds on the last)
        settings[key] = f"{key} = {json.dumps(value)}"
        if fits(workload):
            return list(settings.values())
    for more, changed in _at_a_cost(workload, spec):
        if fits(changed):
            return [*settings.values(), *more]
    return None


def _without_more_ranks(workload: Workload) -> Iterator[tuple[str, Any, Workload]]:
    """The changes that cost only some speed. Each workload includes the changes before it."""
    if (recomputing := workload.execution.activation_checkpoint).mode != "full":
        execution = replace(workload.execution, activation_checkpoint=replace(recomputing, mode="full"))
        workload = replace(workload, execution=execution)
        yield "activation_checkpoint.mode", "full", workload
    for batch in with_fewer_rows(workload.batch):
        workload = replace(workload, batch=batch)
        yield "training.local_batch_size", batch.rows, workload
    if workload.execution.parallelism.fsdp_reshard_after_forward == "never":
        workload = _with_parallelism(workload, fsdp_reshard_after_forward="default")
        yield "parallelism.fsdp_reshard_after_forward", "default", workload
    if workload.execution.parallelism.data_parallel_replicate_degree > 1:
        workload = _with_parallelism(workload, data_parallel_replicate_degree=1)
        yield "parallelism.data_parallel_replicate_degree", 1, workload


def _at_a_cost(workload: Workload, spec: ModelSpec) -> Iterator[tuple[list[str], Workload]]:
    """Tries replicas, then rows that are split over ever more ranks, and last the host's memory."""
    context = workload.execution.parallelism.context_parallel_degree
    own_ranks = workload.batch.dp_size * context
    # FSDP2 must pad a weight of which the ranks divide no dimension, and most sizes are multiples of 2 alone.
    replicas = workload.batch.dp_size // math.gcd(workload.batch.dp_size, _MOST_RANKS)
    replicated = _with_parallelism(workload, data_parallel_replicate_degree=replicas)
    yield [f"parallelism.data_parallel_replicate_degree = {replicas}"], replicated
    degrees = [context, *_larger_splits(spec, workload.seq_len, context)]
    ranks = own_ranks
    while ranks <= _MOST_RANKS:
        for degree in (degree for degree in degrees if ranks % degree == 0):
            settings = [f"{ranks} ranks"] if ranks != own_ranks else []
            settings += [f"parallelism.context_parallel_degree = {degree}"] if degree != context else []
            batch = batch_shape(workload.batch.global_rows, workload.batch.rows, ranks // degree)
            yield settings, replace(_with_parallelism(workload, context_parallel_degree=degree), batch=batch)
        ranks *= 2
    offloaded = replace(workload.execution, cpu_offload=True)
    yield ["training.enable_cpu_offload = true"], replace(workload, execution=offloaded)


def _larger_splits(spec: ModelSpec, seq_len: int, degree: int) -> Iterator[int]:
    while (degree := 2 * degree) <= 8:  # A row's ranks exchange so much that they should share a machine.
        try:
            check_row_length(seq_len, degree)
            _check_split(spec, degree)
        except UserError:
            return
        yield degree


def _with_parallelism(workload: Workload, **changes: Any) -> Workload:
    parallelism = replace(workload.execution.parallelism, **changes)
    return replace(workload, execution=replace(workload.execution, parallelism=parallelism))


def _shown(figure: float) -> str:
    return f"{figure:,.1f}" if figure >= 1 else f"{figure:.2g}"


def _print_tables(figures: dict[str, Any], ranks: int) -> None:
    gpu_hours = figures["flops"] / (MFU * CARD_FLOPS) / 3600
    lines = [
        ("parameters", f"{figures['parameters']:,}"),
        ("of which are trained", f"{figures['trained_parameters']:,}"),
        ("tokens", f"{figures['tokens']:,}"),
        ("FLOPs", f"{figures['flops']:.3g}"),
        (f"H100 hours at {MFU:.0%} MFU", _shown(gpu_hours)),
        (f"hours on {ranks} of them", _shown(gpu_hours / ranks)),
        ("one checkpoint", f"{_shown(figures['checkpoint_gib'])} GiB"),
    ]
    header = ["from step", "row length", "rows at a time", "recomputing", "peak GiB", "fits 80 GB"]
    stages = [
        (
            f"{stage['start_step']:,}",
            f"{stage['seq_len']:,}",
            stage["local_batch_size"],
            stage["activation_checkpoint"],
            _shown(stage["peak_gib"]),
            "yes" if stage["to_fit"] == [] else "no",
        )
        for stage in figures["stages"]
    ]
    out = console()
    out.print(table("The run", ["", ""], lines), "", table(f"Each of {ranks} GPUs", header, stages), sep="\n")
    for stage in figures["stages"]:
        name = f"The stage from step {stage['start_step']:,}"
        if stage["to_fit"]:
            out.print(text(f"{name} fits with {' and '.join(stage['to_fit'])}."), soft_wrap=True)
        elif stage["to_fit"] is None:
            out.print(text(f"{name} needs shorter rows or a smaller model."), soft_wrap=True)
