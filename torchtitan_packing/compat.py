"""Every private name of torch that we use.

Each is looked up when it is used, so a release of torch that drops one breaks that feature, not the import.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

# Blocks share their compiled graphs: one for each layer kind, gradient mode and batch shape.
_GRAPHS_A_FUNCTION = 64


def cpu_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The fused SDPA kernel on CPU. Unlike the public call, it also gives the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(*args, **kwargs)


def cpu_attention_backward(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(*args, **kwargs)


def onednn_mm(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. The public way to oneDNN copies an operand and the result."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


def flash_attention(*args: Any, reach: int, scale: float | None) -> tuple[Tensor, Tensor]:
    """The kernel behind a causal `varlen_attn`, with its first seven arguments. It also gives the log-sum-exp."""
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        *args, 0.0, reach == -1, False, scale=scale, window_size_left=reach, window_size_right=0
    )
    return out, lse


def flash_attention_backward(*args: Any, reach: int, scale: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """Unlike autograd, this lets the caller choose what the forward pass keeps."""
    rng_state = args[0].new_zeros(2, dtype=torch.uint64)  # Only dropout reads it.
    unused = args[0].new_empty(0, dtype=torch.float32)
    return torch.ops.aten._flash_attention_backward(
        *args, 0.0, reach == -1, rng_state, unused, scale=scale, window_size_left=reach, window_size_right=0
    )


def is_grouped_mm(function: Any) -> bool:
    return function is torch._grouped_mm or function is torch.nn.functional.grouped_mm


def costly_operators() -> set[Any]:
    """torch's attention on each backend, and its all-to-all."""
    from torch._higher_order_ops import flex_attention, inductor_compiled_code

    aten = torch.ops.aten
    return {
        aten._scaled_dot_product_cudnn_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        flex_attention,
        inductor_compiled_code,
        torch.ops.torch_attn._varlen_attn.default,
        torch.ops._c10d_functional.all_to_all_single.default,
    }


def dynamic_int(value: int) -> int:
    """An int that the compiler does not take for a constant."""
    from torch.fx.experimental.sym_node import DynamicInt

    return DynamicInt(value)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def compile_for_each_shape(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """By default a second shape, such as a validation batch's, gets slower kernels that take any shape."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _GRAPHS_A_FUNCTION)
    # transformers' blocks have side effects, such as noting their kernels, that recomputing need not repeat.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Before it compiles again, torch looks up the last graph's tensors to say which of them are now one.
    # Older releases crash if one is gone, as the gathered keys are when a plain row follows a tree.
    torch._dynamo.guards.recompilation_reason_for_no_tensor_aliasing_guard = _two_inputs_are_one
    return torch.compile(function, dynamic=False, **options)


def _two_inputs_are_one(guard_manager: Any, scope: Any) -> list[str]:
    return ["Two inputs that were separate tensors are now the same one"]


def after_backward(function: Callable[[], None]) -> None:
    """From inside a backward pass: calls `function` at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` made it, or a function that it wraps."""
    marker = "_torchdynamo_orig_callable"
    function = inspect.unwrap(function, stop=lambda wrapper: hasattr(wrapper, marker))
    return hasattr(function, marker) and not is_eager(function)


def is_eager(function: Any) -> bool:
    """Whether `torch.compiler.disable` made it."""
    return getattr(function, "_torchdynamo_disable", False)


def all_to_all(tensor: Tensor, group: Any) -> Tensor:
    """Exchanges equal parts of the first dimension. Gradients flow through it, and it compiles."""
    from torch.distributed._functional_collectives import all_to_all_single_autograd

    return all_to_all_single_autograd(tensor, None, None, group)


def reduce_unused_weights(sharded: Any) -> None:
    """Gives a gradient of zero to a weight that this rank left unused, so that all ranks reduce the same ones."""
    if hasattr(sharded, "set_reduce_scatter_unused_params"):  # Older releases of torch lack it.
        sharded.set_reduce_scatter_unused_params(True)


def process_groups() -> Iterable[Any]:
    return torch.distributed.distributed_c10d._world.pg_map


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    c10d = torch.distributed.distributed_c10d
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timeout, group)  # public from 2.14


def sharded_compute_dtype(model: nn.Module) -> torch.dtype | None:
    """The dtype to which FSDP casts the weights of `model`, if it does."""
    sharded: Any = next((module for module in model.modules() if hasattr(module, "_get_fsdp_state")), None)
    return None if sharded is None else sharded._get_fsdp_state()._mp_policy.param_dtype


def stagers_are_reusable() -> bool:
    """Older releases close a checkpoint's stager after one use, and crash on the next."""
    return torch.__version__ >= "2.13"


def set_torchrun_shutdown_timeout(seconds: int) -> None:
    """Older releases of torchrun have no such setting, and kill the ranks 30 seconds after a signal."""
    from torch.distributed.elastic.multiprocessing.api import PContext, SignalException
    from torch.distributed.launcher import LaunchConfig

    close = PContext.close

    def patient_close(self: PContext, death_sig: Any = None, **options: Any) -> None:
        if isinstance(sys.exception(), SignalException):
            options["timeout"] = seconds
        close(self, death_sig, **options)

    if not hasattr(LaunchConfig, "shutdown_timeout"):
        PContext.close = patient_close  # type: ignore[method-assign, assignment]


def record_cuda_memory(entries: int) -> None:
    torch.cuda.memory._record_memory_history(max_entries=entries)


def dump_cuda_memory(file: str) -> None:
    torch.cuda.memory._dump_snapshot(file)


def map_leaves(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to each value of `kind` in nested tuples, lists and dicts."""
    from torch.utils._pytree import tree_map_only

    return tree_map_only(kind, function, tree)


def register_collate(kind: type, function: Callable[[Any], Any]) -> None:
    """Has `default_collate` give a list of `kind` to `function`, in the way that its docstring shows."""
    from torch.utils.data._utils.collate import default_collate_fn_map

    default_collate_fn_map[kind] = lambda batch, collate_fn_map=None: function(batch)


def intercepting(run: Callable[..., Any]) -> Any:
    """A context in which `run(operator, *args, **kwargs)` replaces every operator, also in backward passes."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Intercepting(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(op, *args, **kwargs or {})

    return Intercepting()


def reads_on_host(op: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operator hands the values of its first argument to the host."""
    aten = torch.ops.aten
    is_copy = op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu")
    return is_copy or op is aten._local_scalar_dense.default
