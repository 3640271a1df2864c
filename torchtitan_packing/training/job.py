"""Builds the parts of a planned run. Cheap checks come first, and the metrics files are touched last."""

import gc
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn

from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.order.sources import listing_once
from torchtitan_packing.errors import UserError, writing
from torchtitan_packing.model.attention.backends import resolve_attn_type
from torchtitan_packing.model.attention.kernels import use_fastest_kernel
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.model.transformers.experts import Balancer, build_balancer
from torchtitan_packing.training import resume
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.checkpoint.save import Saver
from torchtitan_packing.training.distributed.batch_stats import BatchSource
from torchtitan_packing.training.distributed.mesh import Mesh, build_mesh
from torchtitan_packing.training.distributed.parallelize import build_model, check_compile_backend
from torchtitan_packing.training.distributed.ranks import Ranks, set_model_timeout
from torchtitan_packing.training.export import special_ids_in_use, with_generation_defaults
from torchtitan_packing.training.forward import LossFunction, make_loss
from torchtitan_packing.training.optimizer import build_optimizer, optimizer_tensors
from torchtitan_packing.training.plan import Plan, tokenizer_files
from torchtitan_packing.training.probe import probe_isolation
from torchtitan_packing.training.reporting.console import keep_log
from torchtitan_packing.training.reporting.metric_files import open_sinks, record_start
from torchtitan_packing.training.reporting.metrics import Reporter
from torchtitan_packing.training.stages import check_later_stages
from torchtitan_packing.training.validation import Validator

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """The parts that the training loop drives."""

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


def set_up(plan: Plan, ranks: Ranks, stack: ExitStack) -> Job:
    """Each `together` block ends before the next collective, so that none waits for a rank that failed."""
    degrees, spec, state = plan.parallelism, plan.spec, plan.state
    if not plan.start.is_own:
        ranks.from_first(lambda: _start_log(plan))
    with ranks.together(), listing_once(ranks.from_first):
        mesh = build_mesh(
            ranks.device.type,
            degrees.data_parallel_replicate_degree,
            degrees.data_parallel_shard_degree,
            degrees.context_parallel_degree,
        )
        set_model_timeout(plan.comm.init_timeout_seconds, but=[ranks])
        if plan.compile.enable:
            check_compile_backend(plan.compile.backend)
        backend = attention_backend(plan, ranks)
        tokenizer_copy = tokenizer_files(plan.tokenizer)
        loader = stack.enter_context(closing(plan.open_loader(mesh.dp_rank)))
        batch_source = BatchSource(ranks, mesh, spec)
        validator = Validator(plan, batch_source, mesh.dp_size) if plan.validation.enable else None
    check_later_stages(plan, ranks, mesh)
    with ranks.together():  # This may take hours, so every rank first passes the cheap checks.
        loader.prepare()
    state = with_generation_defaults(state, plan, loader.dataset.plan, ranks)
    if plan.base_model and plan.reads_base_model:
        special_ids = ranks.from_first(lambda: special_ids_in_use(loader.dataset.plan))
        with ranks.together():
            spec = spec.matched_to(plan.base_model, special_ids)
        state = replace(state, model=spec.describe())
    if plan.debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=plan.debug.deterministic_warn_only)
    seed = state.seed or 0
    torch.manual_seed(seed)
    with ranks.together():
        model = sharded_model(plan, ranks, mesh, spec, seed)
        is_fresh = not (spec.pretrained or state.fine_tunes)
        balancer = build_balancer(model, plan.moe, is_fresh, state.step, state.expert_counts)
        optimizer = build_optimizer(model, plan.optimizer, spec.blocks(model))
        resume.load_tensors(plan.start, spec, model, optimizer_tensors(optimizer, model))
    if plan.start.is_own:  # Only now is it known that this job fits the run in the dump folder.
        ranks.from_first(lambda: _start_log(plan))
    size = f"{sum(weight.numel() for weight in model.parameters()):,}"
    place = f"{ranks.size} {ranks.device.type} rank(s)"
    logger.info("Model: %s parameters, %s attention, on %s, seed %d.", size, backend, place, seed)
    with ranks.together():
        error = probe_isolation(spec, model, mesh, plan.training.seq_len, plan.batch.rows)
        logger.info("Probe: a packed document gives its own logits (relative error %.1e).", error)
        if not plan.packing.mask_documents:
            logger.info("packing.mask_documents is off, so the documents in a row attend to each other.")

    saver = None
    if plan.checkpoint.enable and not plan.checkpoint.load_only:
        saver = Saver(
            plan.checkpoint_folder, plan.checkpoint, ranks, state.step, tokenizer_copy, plan.dump.upload
        )
        stack.callback(saver.close)
    with ranks.together():
        folder, settings = plan.dump.local, plan.as_dict()
        sinks = open_sinks(plan.metrics, folder, settings, ranks.rank, state.step, stack)
        if ranks.rank == 0 and not plan.is_finished:
            record_start(folder, settings, ranks, state.step, seed)
    gc.disable()
    stack.callback(gc.enable)
    sources, rows = loader.dataset.source_names, plan.batch.global_rows
    return Job(
        state=state,
        loader=loader,
        batch_source=batch_source,
        spec=spec,
        model=model,
        loss_of=make_loss(model, mesh, _compiler(plan, "loss"), plan.training.z_loss),
        balancer=balancer,
        optimizer=optimizer,
        validator=validator,
        saver=saver,
        reporter=Reporter(plan.metrics, ranks, mesh.dp_size, rows, plan.training.seq_len, sources, sinks),
    )


def _start_log(plan: Plan) -> None:
    keep_log(plan.dump)
    logger.info("%s. Results go to %s.", plan.job.description.rstrip("."), plan.dump.folder)
    settings = json.dumps(plan.as_dict(), indent=2, ensure_ascii=False)
    if plan.job.print_config:
        logger.info("Settings: %s", settings)
    if plan.job.save_config_file:
        file = plan.dump.local / plan.job.save_config_file
        file.parent.mkdir(parents=True, exist_ok=True)
        with writing(file):
            file.write_text(settings + "\n", encoding="utf-8")


def compute_dtype(plan: Plan, ranks: Ranks) -> torch.dtype:
    name: str = plan.training.mixed_precision_param
    if name == "auto":
        name = "bfloat16" if ranks.device.type == "cuda" else plan.training.dtype
    return getattr(torch, name)


def attention_backend(plan: Plan, ranks: Ranks) -> str:
    spec, dtype = plan.spec, compute_dtype(plan, ranks)
    return resolve_attn_type(spec.attn_type, ranks.device.type, dtype, True, spec.head_size)


def _compiler(plan: Plan, component: str) -> str | None:
    return plan.compile.backend if plan.compile.enable and component in plan.compile.components else None


def sharded_model(plan: Plan, ranks: Ranks, mesh: Mesh, spec: ModelSpec, seed: int) -> nn.Module:
    dtype = compute_dtype(plan, ranks)
    attn_type = resolve_attn_type(spec.attn_type, ranks.device.type, dtype, False, spec.head_size)
    logger.info("Attention runs on %s.", use_fastest_kernel(attn_type, ranks.device, dtype, spec.head_size))
    return build_model(
        spec,
        mesh,
        ranks.device,
        seed=seed,
        dtype=getattr(torch, plan.training.dtype),
        param_dtype=dtype,
        reduce_dtype=getattr(torch, plan.training.mixed_precision_reduce),
        reshard_after_forward=plan.parallelism.fsdp_reshard_after_forward,
        cpu_offload=plan.training.enable_cpu_offload,
        ac_mode=plan.activation_checkpoint.mode,
        ac_option=plan.activation_checkpoint.selective_ac_option,
        compile_backend=_compiler(plan, "model"),
    )


# Only torch's CUDA allocator raises OutOfMemoryError. The driver, cuBLAS, NCCL and the CPU's give text.
_ON_GPU = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED", re.IGNORECASE)
_ON_HOST = re.compile(r"DefaultCPUAllocator: .*")


@contextmanager
def explaining_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_host = _ON_HOST.search(str(error))
        on_gpu = not (on_host or isinstance(error, MemoryError))
        if on_gpu and not _ON_GPU.search(str(error)):
            raise
        # torch's first sentences say how much was asked for, and how much was free.
        facts = ". ".join((on_host[0] if on_host else str(error)).partition("\n")[0].split(". ")[:3])
        remedies = "".join(f"\n  {remedy}" for remedy in _remedies(plan, on_gpu))
        raise UserError(
            f"The {'GPU' if on_gpu else 'machine'} ran out of memory ({facts.rstrip('.') or 'in Python'}).\n"
            f"Each of these saves some:{remedies}"
        ) from None


def _remedies(plan: Plan, on_gpu: bool) -> list[str]:
    """Settings that would save memory. Those that do not change the results come first."""
    training, degrees = plan.training, plan.parallelism
    applies = {
        f"a training.local_batch_size below {training.local_batch_size}, with training.global_batch_size "
        "set to keep the step's rows": training.local_batch_size > 1,
        "a smaller validation.local_batch_size": (
            plan.validation.enable and plan.validation.local_batch_size > 1
        ),
        "activation_checkpoint.mode = 'full'": plan.activation_checkpoint.mode != "full",
        "model.attn_type = 'auto', which needs no dense mask": (
            plan.model.overrides.get("attn_type") == "sdpa"
        ),
        "parallelism.fsdp_reshard_after_forward = 'always'": degrees.fsdp_reshard_after_forward == "never",
        "a smaller parallelism.data_parallel_replicate_degree": degrees.data_parallel_replicate_degree > 1,
        "more GPUs, and with them a larger parallelism.context_parallel_degree for long rows": on_gpu,
        "training.enable_cpu_offload = true": on_gpu and not training.enable_cpu_offload,
        "checkpoint.async_mode = 'disabled'": not on_gpu and plan.checkpoint.async_mode != "disabled",
        "training.mixed_precision_param = 'bfloat16'": on_gpu and training.mixed_precision_param == "float32",
        f"a training.seq_len below {training.seq_len}, or a smaller model": True,
    }
    return [remedy for remedy, helps in applies.items() if helps]
