"""Builds the parts of a planned run. Its folders are taken over last, so a refused job harms no other."""

import gc
import json
import logging
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.errors import writing
from torchtitan_packing.model.attention.backends import resolve_attn_type
from torchtitan_packing.model.attention.kernels import use_fastest_kernel
from torchtitan_packing.model.spec import AddedTokens, ModelSpec
from torchtitan_packing.model.transformers.experts import Balancer, build_balancer
from torchtitan_packing.storage import is_url
from torchtitan_packing.training.added_tokens import find_added_tokens
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.checkpoint.save import Saver
from torchtitan_packing.training.distributed.batch_stats import BatchSource
from torchtitan_packing.training.distributed.mesh import Mesh, build_mesh
from torchtitan_packing.training.distributed.parallelize import build_model
from torchtitan_packing.training.distributed.ranks import Ranks, set_model_timeout
from torchtitan_packing.training.forward import LossFunction, make_loss
from torchtitan_packing.training.optimizer import build_optimizer, optimizer_tensors
from torchtitan_packing.training.plan import Inputs, Plan
from torchtitan_packing.training.plan.checks import attention_backend
from torchtitan_packing.training.plan.values import Execution
from torchtitan_packing.training.probe import probe_isolation
from torchtitan_packing.training.rehearsal import rehearse
from torchtitan_packing.training.reporting.console import keep_log
from torchtitan_packing.training.reporting.metric_files import (
    open_metrics_file,
    open_rank_charts,
    record_start,
)
from torchtitan_packing.training.reporting.metrics import Reporter
from torchtitan_packing.training.restore import load_tensors
from torchtitan_packing.training.stages import open_stage, state_in_stage
from torchtitan_packing.training.takeover import take_over
from torchtitan_packing.training.validation import Validator

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    """What the training loop drives."""

    state: RunState
    loader: StepLoader
    batch_source: BatchSource
    spec: ModelSpec
    model: nn.Module
    loss_of: LossFunction
    balancer: Balancer | None
    optimizer: torch.optim.Optimizer
    validator: Validator | None
    saver: Saver | None
    reporter: Reporter


def set_up(plan: Plan, inputs: Inputs, ranks: Ranks, stack: ExitStack) -> Parts:
    """Each `together` block ends before the next collective, so that none waits for a rank that failed."""
    assert inputs.data
    spec = inputs.spec
    stage = plan.stages[0]
    degrees = plan.execution.parallelism
    if not plan.start.is_own:
        ranks.from_first(lambda: _start_log(plan))
    with ranks.together():
        mesh = build_mesh(
            ranks.device.type,
            degrees.data_parallel_replicate_degree,
            degrees.data_parallel_shard_degree,
            degrees.context_parallel_degree,
        )
        set_model_timeout(plan.comm.init_timeout_seconds, but=[ranks])
        tokenizer_copy = inputs.tokenizer.files()
    loader = open_stage(stage, inputs.data, inputs.data.saved, plan.step.dataloader, ranks, mesh.dp_rank)
    stack.enter_context(closing(loader))
    with ranks.together():
        loader.prepare()
    data = loader.dataset.data
    batch_source = BatchSource(ranks, mesh, spec)
    validator = None
    if inputs.validation:
        validator = Validator(plan.validation, inputs.validation, batch_source)
        with ranks.together():
            validator.prepare()
    state = state_in_stage(plan.state, plan, stage, data, spec, ranks)
    if plan.base_model and plan.reads_base_model:
        added = AddedTokens()
        if getattr(spec, "lora", None):  # Any other run trains every row.
            added = ranks.from_first(partial(find_added_tokens, data, plan.base_model))
        with ranks.together():
            spec = spec.matched_to(plan.base_model, added)
        state = replace(state, model=spec.describe())

    if plan.debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=plan.debug.deterministic_warn_only)
    seed = state.seed or 0
    torch.manual_seed(seed)
    with ranks.together():
        model = sharded_model(spec, plan.execution, mesh, ranks.device, seed)
        is_fresh = not (spec.pretrained or state.fine_tunes)
        balancer = build_balancer(model, plan.moe, is_fresh, state.step, state.expert_counts)
        optimizer = build_optimizer(model, plan.optimizer, spec.blocks(model))
        load_tensors(plan.start, spec, model, optimizer_tensors(optimizer, model))
    if plan.start.is_own:  # Only now is it known that this job fits the run in the dump folder.
        ranks.from_first(lambda: _start_log(plan))
    size = f"{sum(weight.numel() for weight in model.parameters()):,}"
    backend = attention_backend(spec, plan.execution, ranks.device)
    place = f"{ranks.size} {ranks.device.type} rank(s)"
    logger.info("Model: %s parameters, %s attention, on %s, seed %d.", size, backend, place, seed)
    with ranks.together():
        error = probe_isolation(spec, model, mesh, data.seq_len, stage.batch.rows, plan.has_trees)
        logger.info("Probe: a packed document gives its own logits (relative error %.1e).", error)
        if not data.packing.mask_documents:
            logger.info("packing.mask_documents is off, so the documents in a row attend to each other.")
    loss_of = make_loss(model, mesh, plan.execution.compiler_of("loss"), plan.step.z_loss)
    rehearse(plan, spec, model, loss_of, ranks)

    charts = stack.enter_context(ExitStack())
    with ranks.together():
        sinks = open_rank_charts(plan.metrics, plan.dump.local, plan.record, ranks.rank, state.step, charts)

    take_over(plan, inputs.saved_steps, ranks)
    stack.enter_context(plan.dump.uploading())
    stack.callback(charts.close)  # so that the last upload has their last events
    with ranks.together():
        if ranks.rank == 0:
            keep_log(plan.dump)
            sinks.append(open_metrics_file(plan.dump.local, state.step))
            if not plan.is_finished:
                record_start(plan.dump.local, plan.record, ranks, state.step, seed)
    saver = None
    if plan.checkpoint.enable and not plan.checkpoint.load_only:
        saver = Saver(
            plan.checkpoint_folder,
            plan.checkpoint,
            ranks,
            state.step,
            tokenizer_copy,
            plan.dump.try_upload,
            plan.dump.local,
            inputs.saved_steps,
        )
        stack.callback(saver.close)
    gc.disable()
    stack.callback(gc.enable)
    sources = loader.dataset.source_names
    return Parts(
        state=state,
        loader=loader,
        batch_source=batch_source,
        spec=spec,
        model=model,
        loss_of=loss_of,
        balancer=balancer,
        optimizer=optimizer,
        validator=validator,
        saver=saver,
        reporter=Reporter(
            plan.metrics, ranks, mesh.dp_size, stage.batch.global_rows, data.seq_len, sources, sinks
        ),
    )


def _start_log(plan: Plan) -> None:
    if not is_url(plan.dump.folder):  # The log in a bucket is another job's until the takeover.
        keep_log(plan.dump)
    logger.info("%s. Results go to %s.", plan.job.description.rstrip("."), plan.dump.folder)
    settings = json.dumps(plan.record, indent=2, ensure_ascii=False)
    if plan.job.print_config:
        logger.info("Settings: %s", settings)
    if plan.job.save_config_file:
        file = plan.dump.local / plan.job.save_config_file
        file.parent.mkdir(parents=True, exist_ok=True)
        with writing(file):
            file.write_text(settings + "\n", encoding="utf-8")


def sharded_model(
    spec: ModelSpec, execution: Execution, mesh: Mesh, device: torch.device, seed: int
) -> nn.Module:
    dtype = getattr(torch, execution.compute_dtype(device.type))
    attn_type = resolve_attn_type(spec.attn_type_on(device.type), device.type, dtype, False, spec.head_size)
    logger.info("Attention runs on %s.", use_fastest_kernel(attn_type, device, dtype, spec.head_size))
    return build_model(
        spec,
        mesh,
        device,
        seed=seed,
        dtype=getattr(torch, execution.dtype),
        param_dtype=dtype,
        reduce_dtype=getattr(torch, execution.reduce_dtype),
        reshard_after_forward=execution.parallelism.fsdp_reshard_after_forward,
        cpu_offload=execution.cpu_offload,
        ac_mode=execution.activation_checkpoint.mode,
        ac_option=execution.activation_checkpoint.selective_ac_option,
        compile_backend=execution.compiler_of("model"),
    )
