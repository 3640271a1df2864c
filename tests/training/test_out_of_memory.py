import pytest
import torch

from tests.training.launch import refusal
from torchtitan_packing.config import parse_config
from torchtitan_packing.errors import UserError
from torchtitan_packing.training import trainer
from torchtitan_packing.training.memory import explaining_memory
from torchtitan_packing.training.plan import plan_preview

FULL_GPU = torch.OutOfMemoryError(
    "CUDA out of memory. Tried to allocate 3.91 GiB. GPU 0 has a total capacity of 79.19 GiB of which 1.02 GiB "
    "is free. Including non-PyTorch memory, this process has 78.16 GiB memory in use."
)


def ask_for_too_much():
    trainer.Trainer._train_step = lambda *_: torch.empty(1 << 60, dtype=torch.uint8)


def test_a_run_ends_in_one_message(tmp_path):
    message = refusal(tmp_path, "--training.local_batch_size 4", prepare=ask_for_too_much)
    assert message.startswith("The machine ran out of memory") and f"{1 << 60} bytes" in message
    assert "training.local_batch_size below 4" in message and "GPU" not in message


def explaining(flags):
    plan, inputs = plan_preview(parse_config(flags.split()), reading="listing")
    return explaining_memory(plan, plan.stages[0], inputs.spec.attn_type)


def advice(error, flags=""):
    with pytest.raises(UserError) as caught, explaining(flags):
        raise error
    return str(caught.value)


def test_only_settings_that_would_help_are_named():
    keys = ["local_batch_size", "activation_checkpoint.mode", "enable_cpu_offload", "attn_type"]
    wasteful = advice(FULL_GPU, "--training.local_batch_size 2 --model.attn_type sdpa")
    assert "3.91 GiB" in wasteful and "1.02 GiB is free)" in wasteful and all(key in wasteful for key in keys)
    flags = "--training.local_batch_size 1 --activation_checkpoint.mode full --training.enable_cpu_offload"
    thrifty = advice(FULL_GPU, flags)
    assert "context_parallel_degree" in thrifty and not any(key in thrifty for key in keys)


def test_every_allocator_is_known_and_other_errors_pass():
    for text in (
        "CUDA error: out of memory\nSearch for",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling",
    ):
        assert advice(RuntimeError(text)).startswith("The GPU ran out")
    assert advice(MemoryError()).startswith("The machine ran out")
    with pytest.raises(RuntimeError, match="illegal"), explaining(""):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
