"""Turns running out of memory into a message that lists the settings that would help."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torchtitan_packing.errors import UserError
from torchtitan_packing.training.plan import Plan, StagePlan

# Only torch's CUDA allocator raises OutOfMemoryError. The driver, cuBLAS, NCCL and the CPU's give text.
_ON_GPU = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED", re.IGNORECASE)
_ON_HOST = re.compile(r"DefaultCPUAllocator: .*")


@contextmanager
def explaining_memory(plan: Plan, stage: StagePlan, attn_type: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_host = _ON_HOST.search(str(error))
        on_gpu = not (on_host or isinstance(error, MemoryError))
        if on_gpu and not _ON_GPU.search(str(error)):
            raise
        # torch's first sentences say how much was asked for, and how much was free.
        facts = ". ".join((on_host[0] if on_host else str(error)).partition("\n")[0].split(". ")[:3])
        remedies = "".join(f"\n  {remedy}" for remedy in _remedies(plan, stage, attn_type, on_gpu))
        raise UserError(
            f"The {'GPU' if on_gpu else 'machine'} ran out of memory ({facts.rstrip('.') or 'in Python'}).\n"
            f"Each of these saves some:{remedies}"
        ) from None


def _remedies(plan: Plan, stage: StagePlan, attn_type: str, on_gpu: bool) -> list[str]:
    """Settings that would save memory. Those that do not change the results come first."""
    execution = plan.execution
    degrees = execution.parallelism
    applies = {
        f"a training.local_batch_size below {stage.batch.rows}, with training.global_batch_size "
        "set to keep the step's rows": stage.batch.rows > 1,
        "a smaller validation.local_batch_size": bool(plan.validation.sets) and plan.validation.rows > 1,
        "activation_checkpoint.mode = 'full'": execution.activation_checkpoint.mode != "full",
        "model.attn_type = 'auto', which needs no dense mask": attn_type == "sdpa",
        "parallelism.fsdp_reshard_after_forward = 'always'": degrees.fsdp_reshard_after_forward == "never",
        "a smaller parallelism.data_parallel_replicate_degree": degrees.data_parallel_replicate_degree > 1,
        "more GPUs, and with them a larger parallelism.context_parallel_degree for long rows": on_gpu,
        "training.enable_cpu_offload = true": on_gpu and not execution.cpu_offload,
        "checkpoint.async_mode = 'disabled'": not on_gpu and plan.checkpoint.async_mode != "disabled",
        "training.mixed_precision_param = 'bfloat16'": on_gpu and execution.param_dtype == "float32",
        f"a training.seq_len below {stage.data.seq_len}, or a smaller model": True,
    }
    return [remedy for remedy, helps in applies.items() if helps]
