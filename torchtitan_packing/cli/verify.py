"""`torchtitan-packing verify` checks isolation, targets and resuming with the user's config and device."""

import argparse
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from torchtitan_packing.cli.checks import (
    BackendTimer,
    check_isolation,
    check_positions,
    check_resume,
    check_stored_tokens,
    check_targets,
    take_sample,
)
from torchtitan_packing.cli.survey import survey
from torchtitan_packing.cli.terminal import console, table, text
from torchtitan_packing.config import JobConfig
from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.packing.rows import Row
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention.backends import resolve_attn_type
from torchtitan_packing.model.attention.kernels import use_fastest_kernel
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.model.transformers.layout import TreesRefused
from torchtitan_packing.training.distributed.mesh import build_mesh
from torchtitan_packing.training.distributed.ranks import connect, local_device
from torchtitan_packing.training.job import sharded_model
from torchtitan_packing.training.memory import explaining_memory
from torchtitan_packing.training.plan import Plan, plan_preview
from torchtitan_packing.training.plan.checks import attention_backend

logger = logging.getLogger(__name__)

_DENSE_MASK_TOKENS = 16_384
_STYLES = {"pass": "green", "FAIL": "bold red", "not run": "yellow"}


class Line(NamedTuple):
    check: str
    result: str
    detail: str


def main(options: argparse.Namespace, config: JobConfig) -> int:
    plan, inputs = plan_preview(config, reading="as needed")
    stage = plan.stages[0]
    data = inputs.listed(stage)
    sample = take_sample(data, options.max_tokens or 2 * data.packing.window_rows * data.seq_len)
    timer = BackendTimer(HuggingFaceTextDataset.of(sample.data), stage.batch.rows)

    with connect(local_device(), plan.comm.init_timeout_seconds) as ranks:
        if ranks.size > 1:
            raise UserError("verify runs as one process. Give the run's world size with --ranks.")
        own = attention_backend(inputs.spec, plan.execution, ranks.device)
        lines = list(
            _model_lines(plan, inputs.spec, sample.data, ranks.device, timer, [own, *options.backends])
        )
    lines.append(_line("every target comes once", partial(check_targets, sample)))
    lines.append(_line("token stores and the cache are intact", partial(check_stored_tokens, data)))
    for new in (options.ranks, options.ranks + 1):
        check = partial(check_resume, sample, options.ranks, new)
        lines.append(_line(f"resume is exact, {options.ranks} to {new} ranks", check))

    device = torch.cuda.get_device_name() if ranks.device.type == "cuda" else "CPU"
    cells = [(name, text(result, _STYLES[result]), detail) for name, result, detail in lines]
    title = f"{device}, torch {torch.__version__}. {timer.advice(own)}"
    console().print(table(title, Line._fields, cells, numbers=False))
    return int(any(line.result == "FAIL" for line in lines))


def _line(name: str, check: Callable[[], str]) -> Line:
    logger.info("Checking: %s.", name)
    try:
        return Line(name, "pass", check())
    except TreesRefused:
        raise  # The backend cannot run, which is no fault unless it is the run's own.
    except UserError as fault:
        return Line(name, "FAIL", str(fault))


def _model_lines(
    plan: Plan,
    spec: ModelSpec,
    data: OpenData,
    device: torch.device,
    timer: BackendTimer,
    backends: list[str],
) -> Iterator[Line]:
    """Checks and times a small copy of the model on each backend. The first backend is the run's own."""
    dtype = getattr(torch, plan.execution.compute_dtype(device.type))
    rows = survey(data, 1, lambda _: None).first_rows
    row = max(rows, key=lambda row: (any(row.shared_lens), len(row)), default=Row())
    own = backends[0]
    mesh = build_mesh(device.type)

    def check_and_time(backend: str, small: ModelSpec, model: nn.Module) -> str:
        seen = check_isolation(small, model, mesh, row, data, plan.has_trees)
        if (backend, device.type) == ("flex", "cpu"):
            return f"{seen}; not timed, as it cannot train on CPU"
        kernel = use_fastest_kernel(backend, device, dtype, spec.head_size)
        return f"{seen}; {timer.run(backend, small, model, mesh)} on {kernel}"

    for backend in dict.fromkeys(backends):
        name = f"packed equals alone: {backend}" + (" (in use)" if backend == own else "")
        try:
            with explaining_memory(plan, plan.stages[0], spec.attn_type):
                resolve_attn_type(backend, device.type, dtype, training=False, head_size=spec.head_size)
                if backend == "sdpa" and own != "sdpa" and data.seq_len > _DENSE_MASK_TOKENS:
                    raise UserError("its mask would take seq_len² bytes a row")
                small = spec.miniature(spec.attn_type if backend == own else backend)
                model = sharded_model(small, plan.execution, mesh, device, seed=0)
                yield _line(name, partial(check_and_time, backend, small, model))
        except (UserError, RuntimeError) as error:  # such as a missing compiler
            message = str(error).strip()
            first_line = message.partition("\n")[0]
            yield Line(name, "FAIL", message) if backend == own else Line(name, "not run", first_line)
        else:
            if backend == own and small.position_encoder(model):
                check = partial(check_positions, small, model, mesh, row, data)
                yield _line("positions reach RoPE", check)
