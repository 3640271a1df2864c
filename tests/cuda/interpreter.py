"""Importing this sends CPU tensors through Inductor's CUDA templates, with an H100's tiles.

Triton's interpreter then runs the very kernels that a GPU would compile. `launch.call` imports it first of all.
"""

import gc
import os

os.environ["TRITON_INTERPRET"] = "1"
gc.set_threshold(100_000)  # The imports and the compiler make many objects and little garbage.

# ruff: noqa: E402
import importlib
import inspect
import warnings
from functools import partialmethod

import torch
import torch.utils._triton

# Inductor asks these as it is imported.
torch.utils._triton.has_triton = lambda **_: True
torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"

import torch._inductor.lowering
import triton.language
from torch._inductor import async_compile, choices, config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.nn.attention import flex_attention
from triton.language.semantic import TritonSemantic

from torchtitan_packing.model.attention import backends
from torchtitan_packing.model.decoder import model

KERNELS = {}
"""The name of each kernel that Inductor has written, by its text."""

H100 = {"multi_processor_count": 132, "cc": 90, "major": 9, "regs_per_multiprocessor": 65536}


def _forget_the_cpu(module, function):
    """Redefines `function` so that it takes its CUDA branch for every device."""
    text = inspect.getsource(getattr(module, function))
    assert '== "cpu"' in text, f"{function} no longer has a branch for the CPU"
    exec(text.replace('== "cpu"', "is None"), vars(module))


def _run_in_large_blocks(self, run, *args, **options):
    if "XBLOCK" in self.configs[0].kwargs:
        self.configs[0].kwargs["XBLOCK"] = 512
    return run(self, *args, **options)


def _install():
    _forget_the_cpu(importlib.import_module("torch._inductor.kernel.flex.flex_attention"), "flex_attention")
    _forget_the_cpu(flex_attention, "_apply_kernel_options")
    flex_attention._validate_device = lambda *args: None
    config.cpu_backend, config.force_disable_caches = "triton", True
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    choices.InductorChoices.get_config_heuristics = lambda *args, **_: choices.CUDAConfigHeuristic()
    card = DeviceProperties("cpu", None, **H100, max_threads_per_multi_processor=2048, warp_size=32)
    DeviceProperties.create = staticmethod(lambda device: card)
    warnings.simplefilter("ignore")

    # The interpreter spends its time on checks for overflow, and on programs that take one row each.
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *args: None
    CachingAutotuner.run = partialmethod(_run_in_large_blocks, CachingAutotuner.run)

    # The interpreter lacks CUDA's math library.
    triton_helpers.libdevice.tanh = lambda x: 2 / (1 + triton.language.exp(-2 * x)) - 1

    write = async_compile.AsyncCompile.triton

    def write_and_keep(self, name, text, *args, **options):
        KERNELS[text] = name
        return write(self, name, text, *args, **options)

    async_compile.AsyncCompile.triton = write_and_keep
    # Our own refusal to train with flex on the CPU.
    backends.resolve_attn_type = model.resolve_attn_type = lambda attn_type, *args, **options: attn_type


_install()
