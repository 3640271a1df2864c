"""Importing this lets Inductor's kernels be loaded with no driver, and compiled by Triton's own ptxas."""

import triton
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.backends.compiler import GPUTarget

triton_helpers.set_driver_to_cpu = lambda: None
triton_heuristics.template = lambda **options: lambda kernel: (kernel, options)


def for_h100(kernels):
    """For each name and text of a kernel: the shared memory that it takes, and whether it uses tensor cores."""
    results = []
    for name, text in kernels:
        kernel, options = getattr(PyCodeCache.load(text), name)
        meta = options["triton_meta"]
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, meta["signature"], meta["constants"], meta["configs"][0]),
            target=GPUTarget("cuda", 90, 32),
            options={key: options[key] for key in ("num_warps", "num_stages")},
        )
        results.append({"shared": compiled.metadata.shared, "tensor_cores": "wgmma" in compiled.asm["ptx"]})
    return results
