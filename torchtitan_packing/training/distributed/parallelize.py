"""Building a model from meta, with checkpointing, compiling and FSDP2 applied from outside."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Shard

from torchtitan_packing import compat
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention.backends import resolve_attn_type
from torchtitan_packing.model.shards import shard_dim
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.distributed.blocks import wrap_blocks
from torchtitan_packing.training.distributed.mesh import Mesh, row_split


def build_model(
    spec: ModelSpec,
    mesh: Mesh,
    device: torch.device,
    *,
    seed: int,
    dtype: torch.dtype = torch.float32,
    param_dtype: torch.dtype = torch.float32,
    reduce_dtype: torch.dtype = torch.float32,
    reshard_after_forward: str = "default",
    cpu_offload: bool = False,
    ac_mode: str = "none",
    ac_option: str = "2",
    compile_backend: str | None = None,
) -> nn.Module:
    """A sharded, initialised model whose gradients are summed over all ranks.

    Weights are stored in `dtype`, computed with in `param_dtype`, and their gradients reduced in
    `reduce_dtype`. They depend on `seed`, and not on the number of ranks. Under mixed precision, a frozen
    weight that was released in 16 bits stays in those.
    """
    resolve_attn_type(
        spec.attn_type_on(device.type), device.type, param_dtype, training=False, head_size=spec.head_size
    )
    if reshard_after_forward not in ("default", "always", "never"):
        raise UserError(
            "parallelism.fsdp_reshard_after_forward must be default, always or never, "
            f"not {reshard_after_forward!r}."
        )
    model = meta_model(spec, dtype, param_dtype)
    groups = spec.shard_groups(model)
    holder, in_float32 = _float32_weights(spec, model, param_dtype)
    if mesh.cp_size > 1:
        spec.split_rows(model, row_split(mesh))
    wrap_blocks(spec, model, ac_mode, ac_option, compile_backend)
    # Casting a block's inputs would round RoPE's cosines and sines. Its activations need no cast.
    precision = MixedPrecisionPolicy(param_dtype, reduce_dtype, cast_forward_inputs=False)
    offload = CPUOffloadPolicy() if cpu_offload and device.type != "cpu" else OffloadPolicy()
    shard = partial(_shard, mesh=mesh, offload=offload)
    # Outer units come first, as FSDP does not look inside a module that already is one. The root keeps the
    # last norm and the LM head, which the backward pass needs at once, so by default it does not reshard them.
    outside = set(model.parameters()) - set(nn.ModuleList(groups).parameters()) - in_float32
    shard(model, outside, precision, reshard_after_forward == "always")
    # A unit has one dtype, so float32 weights leave the groups that also have others, for a unit of their own.
    whole = [group for group in groups if in_float32.issuperset(group.parameters())]
    full_precision = replace(precision, param_dtype=torch.float32)
    if loose := in_float32 - set(nn.ModuleList(whole).parameters()):
        shard(holder, loose, full_precision, False)
    for group in groups:
        left = {weight for weight in group.parameters() if not isinstance(weight, DTensor)}
        shard(group, left, full_precision if group in whole else precision, reshard_after_forward != "never")
    model.to_empty(device="cpu" if cpu_offload else device)
    spec.init_weights(model, seed)
    for module in model.modules():  # FSDP fetches offloaded weights, but no buffers, such as a router's bias.
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return model


def meta_model(spec: ModelSpec, dtype: torch.dtype, param_dtype: torch.dtype) -> nn.Module:
    """The whole model on the meta device, with each weight in the dtype in which a rank holds it."""
    with torch.device("meta"):
        model = spec.build()
    _, in_float32 = _float32_weights(spec, model, param_dtype)
    stored = {} if param_dtype == torch.float32 else spec.stored_dtypes(model)
    for weight in set(model.parameters()) - in_float32:  # Buffers, such as RoPE's, keep their precision too.
        weight.data = weight.data.to(dtype if weight.requires_grad else stored.get(weight, dtype))
    return model


def _float32_weights(
    spec: ModelSpec, model: nn.Module, param_dtype: torch.dtype
) -> tuple[nn.Module, set[nn.Parameter]]:
    """The weights that mixed precision leaves out, and the module that holds them."""
    return (model, set()) if param_dtype == torch.float32 else spec.float32_weights(model)


def _shard(
    module: nn.Module,
    weights: set[nn.Parameter],
    precision: MixedPrecisionPolicy,
    reshard: bool,
    *,
    mesh: Mesh,
    offload: OffloadPolicy,
) -> None:
    """Makes an FSDP unit of `weights`, which are gathered when `module` is called."""
    ranks = mesh.weights.shape[-1]  # HSDP's replicas come first.
    sharded = fully_shard(
        module,
        mesh=mesh.weights,
        shard_placement_fn=lambda weight: Shard(shard_dim(weight.shape, ranks)),
        mp_policy=precision,
        offload_policy=offload,
        reshard_after_forward=reshard,
        ignored_params=set(module.parameters()) - weights,
    )
    # The loss is already divided by the targets of all ranks. On one rank, a factor costs a copy.
    if mesh.weights.size() > 1:
        sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    compat.reduce_unused_weights(sharded)


def reshard(model: nn.Module) -> None:
    """Frees the whole weights that a forward pass left gathered for a backward pass that will not come."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def sum_over_replicas(model: nn.Module, now: bool) -> None:
    """Whether the next backward pass all-reduces over HSDP's replicas. Until one does, each keeps its sums."""
    cast(FSDPModule, model).set_requires_all_reduce(now)


def clip_gradients(model: nn.Module, max_norm: float) -> Tensor:
    """Gives the gradients' global norm, and scales them down to `max_norm` if that is positive."""
    parameters = list(model.parameters())
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    if isinstance(norm, DTensor):
        norm = norm.full_tensor()
    if max_norm > 0:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
