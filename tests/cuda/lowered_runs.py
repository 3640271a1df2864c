"""A compiled model's CUDA kernels, written but not run. Call it through `launch.call("interpreter", ...)`."""

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tests.cuda.interpreter import KERNELS
from tests.model.reference import plain_config, random_batch
from tests.training.one_rank import build_model, make_loss, one_rank

CachingAutotuner.run = lambda *args, **options: None


def flex_kernels(head_size):
    """The attention kernels that a training step adds, and those of a validation batch of another shape."""
    config = plain_config(attn_type="flex", n_layers=1, n_heads=4, n_kv_heads=1, head_dim=head_size)
    options = {"param_dtype": torch.bfloat16, "ac_mode": "selective", "ac_option": "op"}
    found = {}
    with one_rank() as mesh:
        loss = make_loss(
            build_model(config, mesh, mesh.device, seed=0, compile_backend="inductor", **options), mesh
        )
        for stage, rows in {"training": [[100, 412]], "validation": [[100, 156]] * 2}.items():
            KERNELS.clear()
            with torch.set_grad_enabled(stage == "training"):
                total = loss(*random_batch(rows))
            if total.requires_grad:
                total.backward()
            found[stage] = [[name, text] for text, name in KERNELS.items() if "heuristics.template" in text]
    return found
