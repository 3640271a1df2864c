"""Importing this gives torch an H100 whose tensors have a shape, a dtype and a device, but no values.

Host tensors stay real. `launch.call` imports it first of all.
"""

import ctypes
import os

_library = ctypes.CDLL(os.environ["FAKE_DEVICE_LIBRARY"])  # before torch looks for its CUDA hooks

# ruff: noqa: E402
import contextlib
import sys
import traceback
import warnings
import weakref
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
import torch.distributed.fsdp
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.nn.attention import SDPBackend
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cuda.fake_results import maker_of, signature

aten = torch.ops.aten
MEMORY = 80 << 30


class FakeDevice(TorchDispatchMode):
    """Runs each operator that touches CUDA on fake tensors, and keeps the books of the device."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.syncs, self.operators = [], Counter()
        self.live = self.peak = 0
        self._storages = torch.utils.weak.WeakIdKeyDictionary()
        self._makers = {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not set(types) <= {torch.Tensor, torch.nn.Parameter, FakeTensor}:
            return NotImplemented  # A DTensor first comes apart into local tensors.
        if op is torch.ops.prim.device.default:
            return args[0].fake_device if isinstance(args[0], FakeTensor) else op(*args)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs)  # DTensor works out shapes on whole tensors that never exist.
        if op.name().startswith("torchtitan_packing::varlen_gathered"):
            with self:  # Its own operators are what may sync, and what takes memory.
                return OPDEFS[op.name()]._init_fn(*args, **kwargs)
        call = signature(op, args, kwargs)
        if make := self._makers.get(call):
            self.operators[op.name()] += 1
            result = make(args)
            self._count(result.untyped_storage())
            return result
        to = getattr(kwargs.get("device"), "type", None)
        if to != "cuda" and not any(isinstance(x, FakeTensor) for x in tree_leaves((args, kwargs))):
            return op(*args, **kwargs)
        self.operators[op.name()] += 1
        syncs = len(self.syncs)
        if op is torch.ops.torch_attn._varlen_attn.default:
            _check_as_flash_attention_does(*args)
        if op is aten._flash_attention_forward.default:
            _check_as_flash_attention_does(*args[:5])
        if op is aten.addmm.dtype_out and torch.__version__ < "2.13":
            return kwargs["out"]  # The CUDA kernel exists, but its fake takes the dtype for a factor.
        if op in (aten._to_copy.default, aten.copy_.default):
            ends = {to, *(x.device.type for x in args if isinstance(x, torch.Tensor))}
            if {"cpu", "cuda"} <= ends and not (kwargs.get("non_blocking") or any(args[2:])):
                self.syncs.append(_caller())
            if to == "cpu" or (op is aten.copy_.default and args[0].is_cpu):
                return op(*tree_map_only(FakeTensor, _as_read, args), **kwargs)
        try:
            with self.fake:
                result = op(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            self.syncs.append(_caller())
            result = op(*tree_map_only(FakeTensor, _as_read, args), **kwargs)
            with self.fake:
                result = tree_map_only(torch.Tensor, partial(torch.empty_like, device="cuda:0"), result)
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda":
                self._count(tensor.untyped_storage())
                if call and len(self.syncs) == syncs:
                    self._makers[call] = maker_of(result, op, args)
        return result

    def _count(self, storage):
        if storage not in self._storages:
            self._storages[storage] = size = [0]
            weakref.finalize(storage, self.resized, size, 0)
            self.resized(size, storage.nbytes())

    def resized(self, size, new):
        self.live += new - size[0]
        size[0], self.peak = new, max(self.peak, self.live)

    def resize(self, storage, nbytes):
        """FSDP frees gathered weights by resizing their storage, which is no operator."""
        if storage in self._storages:
            self.resized(self._storages[storage], nbytes)
        return torch._C.StorageBase.resize_(storage, nbytes)


def _as_read(tensor):
    """What the host reads of a tensor on the device: zeros, bar the trainer's sums, which it divides by."""
    return torch.full(tensor.shape, tensor.dtype == torch.float64, dtype=tensor.dtype, device="cpu")


def _check_as_flash_attention_does(q, k, v, cu_seq_q, cu_seq_k, *options):
    """torch's fake kernel takes anything."""
    assert SDPBackend.CUDNN_ATTENTION.value not in options[9:10], "varlen runs on cuDNN"
    # The compiler expects an output with the strides of q, and FlashAttention 3 writes a contiguous one.
    assert q.is_contiguous(), f"q has the strides {q.stride()}"
    assert all(x.is_cuda for x in (q, k, v, cu_seq_q, cu_seq_k)), "varlen got a tensor on the cpu"
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16), q.dtype
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32 and cu_seq_q.is_contiguous()
    assert q.ndim == 3 and q.shape[1] % k.shape[1] == 0 and k.shape == v.shape
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0, q.shape
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1


def _caller():
    """The innermost function of ours."""
    frames = (
        frame for frame in reversed(traceback.extract_stack()) if "/torchtitan_packing/" in frame.filename
    )
    return next(
        (f"{Path(frame.filename).name}:{frame.name}" for frame in frames if frame.filename != __file__), "?"
    )


class _Inert:
    """A stream or an event: there is nothing to wait for."""

    stream_id = device_index = device_type = 0

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _Inert


DEVICE = FakeDevice()


def _install():
    _library.install_device_guard()
    card = SimpleNamespace(name="NVIDIA H100 (fake)", total_memory=MEMORY, major=9, minor=0)
    # transformers chooses the experts' kernel by the bandwidth. These are in kHz and bits.
    card.memory_clock_rate = 2_619_000
    card.memory_bus_width = 5120
    answers = {
        "_lazy_init": lambda: None,
        "set_device": lambda device: None,
        "current_device": lambda: 0,
        "is_initialized": lambda: True,
        "get_device_properties": lambda device=None: card,
        "get_device_name": lambda device=None: card.name,
        "get_device_capability": lambda device=None: (card.major, card.minor),
        "max_memory_reserved": lambda device=None: DEVICE.peak,
        "reset_peak_memory_stats": lambda device=None: None,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: None,
        "manual_seed_all": lambda seed: None,
    }
    vars(torch.cuda).update(answers)
    torch.backends.cudnn.version = lambda: 92600  # From torch 2.15, varlen prefers a cuDNN this new.
    # Only FSDP is told that a device is available: the compiler would go looking for a driver.
    streams = {"Stream": _Inert, "Event": _Inert, "current_stream": _Inert, "stream": contextlib.nullcontext}
    handle = SimpleNamespace(**answers, **streams, is_available=lambda: True, device_count=lambda: 8)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed") and "_get_device_handle" in vars(module):
            module._get_device_handle = lambda *_: handle
    torch.accelerator.current_stream = _Inert
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.UntypedStorage.resize_ = lambda storage, nbytes: DEVICE.resize(storage, nbytes)
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    torch.Generator = type(
        "Generator", (torch.Generator,), {"__new__": _cpu_generator, "__init__": _Inert.__init__}
    )
    # Moving a module swaps its fake tensors, which the weak references of their own mode would forbid.
    torch.utils.weakref = SimpleNamespace(getweakrefs=lambda tensor: [])
    torch._C._set_only_lift_cpu_tensors(True)
    warnings.filterwarnings("ignore", "Set timeout is now only supported")
    torch.autograd.set_multithreading_enabled(False)
    torch.compile = partial(_without_inductor, torch.compile)
    dist.new_group = partial(_fake_group, dist.new_group)


def _cpu_generator(cls, device=None):
    return torch._C.Generator()


def _without_inductor(compile, function=None, *, backend="inductor", options=None, **more):
    """Graphs are traced forward and backward, and then run operator by operator."""
    return compile(function, backend="aot_eager" if backend == "inductor" else backend, **more)


def _fake_group(new_group, *args, **options):
    return new_group(*args, **options | {"backend": "fake"})


@contextlib.contextmanager
def first_of(ranks):
    """This process as rank 0 on the fake device. The other ranks seem to give what it gives."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    torch.compiler.reset()
    try:
        with DEVICE:
            yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


_install()
