"""Wrappers of modules' forward passes that can be undone."""

import itertools
from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

from torch import nn

_numbers = itertools.count()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def wrap_forward(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        """Makes `module.forward(...)` call `wrapper(its old forward, ...)`.

        PEFT would bypass a hook. accelerate and TRL need a bound method with the old signature. And the
        method finds the wrapper on its own module, so that a deep copy runs the copy's weights.
        """
        name = f"_wrapped_forward_{next(_numbers)}"

        @wraps(type(module).forward)
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return getattr(self, name)(*args, **kwargs)

        self._undo.append(partial(_unwrap, module, name, forward, vars(module).get("forward")))
        setattr(module, name, partial(wrapper, module.forward))
        module.forward = MethodType(forward, module)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _unwrap(module: nn.Module, name: str, ours: Callable[..., Any], before: Any) -> None:
    if getattr(module.forward, "__func__", None) is ours:
        del module.forward
        delattr(module, name)
        if before is not None:
            module.forward = before
    else:  # another's wrapper lies on top, and stays
        setattr(module, name, getattr(module, name).args[0])
