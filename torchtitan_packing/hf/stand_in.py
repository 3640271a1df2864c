"""A model to probe in place of one that is too large for a device until it is sharded."""

import copy
import re
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn


def stand_in(model: Any, device: torch.device) -> Any:
    """`model`'s architecture on `device`, with random weights that all like layers share: a few blocks' worth."""
    with init_empty_weights(include_buffers=False):
        twin = type(model)(copy.deepcopy(model.config))
    shared: dict[tuple[str, torch.Size], nn.Parameter] = {}
    generator = torch.Generator(device).manual_seed(0)
    for name, empty in list(twin.named_parameters(remove_duplicate=False)):
        key = re.sub(r"\.\d+\.", ".", name), empty.shape
        if key not in shared:
            values = torch.ones(empty.shape, dtype=model.dtype, device=device)
            if empty.ndim > 1:
                values.normal_(0, empty.shape[-1] ** -0.5, generator=generator)
            shared[key] = nn.Parameter(values, requires_grad=False)
        owner, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(owner), attribute, shared[key])
    return twin.to(device)
