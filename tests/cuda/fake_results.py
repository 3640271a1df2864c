"""Remembers what each call of a fake operator gave, as a model repeats the same calls in every block.

`FakeTensorMode` has a cache of its own, but a hit in it costs several times as much.
"""

from functools import partial

import torch
from torch._subclasses.fake_tensor import FakeTensor

_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Unusual(Exception):
    """An argument whose effect its description would not capture, such as a real tensor."""


def signature(op, args, kwargs):
    """Everything that decides the result of a call, or None for a call that must not be remembered."""
    if getattr(op, "namespace", None) != "aten":
        return None
    try:
        return op, _described(args), _described(tuple(kwargs.items())), torch.get_default_dtype()
    except _Unusual:
        return None


def _described(value):
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is FakeTensor and value.constant is None and not value.is_complex():
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device
    if kind in (list, tuple):
        return tuple(map(_described, value))
    raise _Unusual


def maker_of(result, op, args):
    """A function that gives an equal call its result, or None unless `result` is one plain tensor."""
    if type(result) is not FakeTensor or result.constant is not None or result.is_complex():
        return None
    if torch.Tag.inplace_view in op.tags or op.name().startswith(("aten::resize", "aten::set")):
        return None
    first = args[0] if args else None
    if op._schema.is_mutable:
        is_in_place = result is first and op._opname.endswith("_")
        return (lambda args: args[0]) if is_in_place else None
    wrap = partial(FakeTensor, result.fake_mode, device=result.fake_device)
    layout = (result.shape, result.stride())
    offset = result.storage_offset()
    options = {"dtype": result.dtype, "device": "meta"}
    storage = result.untyped_storage()
    if isinstance(first, FakeTensor) and storage is first.untyped_storage():
        return lambda args: wrap(torch.empty(0, **options).set_(args[0].untyped_storage(), offset, *layout))
    fresh = torch.empty_strided(*layout, **options)
    if not op.is_view and offset == 0 and storage.nbytes() == fresh.untyped_storage().nbytes():
        return lambda args: wrap(torch.empty_strided(*layout, **options))
    return None
