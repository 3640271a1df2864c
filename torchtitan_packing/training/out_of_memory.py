"""Running out of memory, as a message that names the settings which would still help."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torchtitan_packing.config import JobConfig
from torchtitan_packing.errors import UserError

# Only torch's CUDA allocator raises OutOfMemoryError. The driver, cuBLAS, NCCL and the CPU's give text.
_ON_GPU = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED", re.IGNORECASE)
_ON_HOST = re.compile(r"DefaultCPUAllocator: .*")


@contextmanager
def explaining_memory(config: JobConfig) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_host = _ON_HOST.search(str(error))
        on_gpu = not (on_host or isinstance(error, MemoryError))
        if on_gpu and not _ON_GPU.search(str(error)):
            raise
        # torch's first sentences say how much was asked for, and how much was free.
        facts = ". ".join((on_host[0] if on_host else str(error)).partition("\n")[0].split(". ")[:3])
        remedies = "".join(f"\n  {remedy}" for remedy in _remedies(config, on_gpu))
        raise UserError(
            f"The {'GPU' if on_gpu else 'machine'} ran out of memory ({facts.rstrip('.') or 'in Python'}).\n"
            f"Each of these saves some:{remedies}"
        ) from None


def _remedies(config: JobConfig, on_gpu: bool) -> list[str]:
    """Those that leave the run's results as they are come first."""
    training, degrees = config.training, config.parallelism
    applies = {
        f"a training.local_batch_size below {training.local_batch_size}, with training.global_batch_size "
        "set to keep the step's rows": training.local_batch_size > 1,
        "a smaller validation.local_batch_size": (
            config.validation.enable and config.validation.local_batch_size > 1
        ),
        "activation_checkpoint.mode = 'full'": config.activation_checkpoint.mode != "full",
        "model.attn_type = 'auto', which needs no dense mask": (
            config.model.overrides.get("attn_type") == "sdpa"
        ),
        "parallelism.fsdp_reshard_after_forward = 'always'": degrees.fsdp_reshard_after_forward == "never",
        "a smaller parallelism.data_parallel_replicate_degree": degrees.data_parallel_replicate_degree > 1,
        "more GPUs, and with them a larger parallelism.context_parallel_degree for long rows": on_gpu,
        "training.enable_cpu_offload = true": on_gpu and not training.enable_cpu_offload,
        "checkpoint.async_mode = 'disabled'": not on_gpu and config.checkpoint.async_mode != "disabled",
        "training.mixed_precision_param = 'bfloat16'": on_gpu and training.mixed_precision_param == "float32",
        f"a training.seq_len below {training.seq_len}, or a smaller model": True,
    }
    return [remedy for remedy, helps in applies.items() if helps]
