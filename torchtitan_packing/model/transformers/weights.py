"""Filling a sharded transformers model, with fresh weights or stored ones. No rank ever holds all of them."""

import copy
import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import INDEX, files_by_tensor, model_folder, open_tensors
from torchtitan_packing.model.shards import local_rows
from torchtitan_packing.model.transformers import lora, parts
from torchtitan_packing.model.transformers.config import refusing

logger = logging.getLogger(__name__)

_MUST_MATCH = "model.overrides must keep the sizes of its config.json."


def _fill(tensor: Tensor, whole: Any) -> None:
    """Copies this rank's rows of `whole`, which is a tensor or a slice of a file."""
    local, first = local_rows(tensor)
    if local.numel():
        local.copy_(whole[first : first + len(local)] if local.ndim else whole[...])


def draw_weights(lm: Any, build: Callable[[], Any], seed: int) -> None:
    """Runs the model's own initialisation on a twin from `build`, which has one block in memory at a time.

    On sharded weights it would depend on the ranks, and fail for state-space layers.
    """
    tensors = dict(lm.named_parameters()) | dict(lm.named_buffers())
    device = local_rows(next(lm.parameters()))[0].device
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        # Some vectors and buffers get their values only from a constructor.
        with register_module_parameter_registration_hook(_matrix_to_meta):
            twin = build()
        names = {module: name for name, module in twin.named_modules()}
        groups = [list(unit.modules()) for unit in parts.units(twin)]
        inside = {module for group in groups for module in group}
        for group in groups + [[module] for module in names if module not in inside and _own_tensors(module)]:
            for module in group:
                _materialize(module, device)
            # The rule for a module may also set the weights of those inside it.
            path, due = f"{names[group[0]]}.", {twin, *group}
            for module, name in names.items():
                module._is_hf_initialized = not (module in due or path.startswith(f"{name}."))
            twin.initialize_weights()
            lora.reset(group)
            for module in group:
                for name, value in _own_tensors(module).items():
                    # Of a tied weight's names, only the first is among `tensors`.
                    if (tensor := tensors.get(f"{names[module]}.{name}".lstrip("."))) is not None:
                        _fill(tensor, value)
                module.to_empty(device="meta", recurse=False)


def _matrix_to_meta(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
    if weight.is_meta or weight.squeeze().ndim < 2:
        return None
    return nn.Parameter(weight.to("meta"), weight.requires_grad)


def _materialize(module: nn.Module, device: torch.device) -> None:
    """A matrix that no rule sets stays NaN, which the start-up probe refuses."""
    known = {name: tensor.detach() for name, tensor in _own_tensors(module).items() if not tensor.is_meta}
    for name, tensor in _own_tensors(module.to_empty(device=device, recurse=False)).items():
        tensor.copy_(known.get(name, torch.tensor(torch.nan)))


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


@torch.no_grad()
def load_weights(lm: Any, plain: Any, path: str) -> None:
    """Overwrites the weights of `lm` with those at `path`. `plain` is the model on meta, with no adapters."""
    tensors = {lora.plain_name(name): tensor for name, tensor in lm.state_dict(keep_vars=True).items()}
    shapes = {name: list(tensor.shape) for name, tensor in plain.state_dict().items()}
    loaded: dict[int, str] = {}
    for name, shape, stored in _stored_tensors(plain, path):
        if shape != shapes[name]:
            raise UserError(f"{name} in {path} is {shape}, but the model's is {shapes[name]}. {_MUST_MATCH}")
        tensor = tensors[name]
        first_row = local_rows(tensor)[0][:1].clone() if id(tensor) in loaded else None
        _fill(tensor, stored)
        if first_row is not None and not first_row.equal(local_rows(tensor)[0][:1]):
            raise UserError(
                f"In {path}, {name} differs from {loaded[id(tensor)]}, to which its config ties it. "
                "Set tie_word_embeddings = false in model.overrides."
            )
        loaded[id(tensor)] = name
    absent = [name for name in shapes if id(tensors[name]) not in loaded]
    if missing := _not_matching(absent, plain._keys_to_ignore_on_load_missing):
        raise UserError(f"{path} lacks {len(missing)} of the weights, such as {missing[0]!r}. {_MUST_MATCH}")


def _stored_tensors(plain: Any, path: str) -> Iterator[tuple[str, list[int], Any]]:
    """Each stored tensor under the model's name for it, with its shape, and still in its file where possible.

    The table of renamings and conversions is transformers' own. It fuses a layer's experts, for one.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    files = files_by_tensor(model_folder(path, ["model*.safetensors", INDEX]))
    wanted, prefix = plain.state_dict(), plain.base_model_prefix
    table: list[Any] = get_model_conversion_mapping(plain)
    converters = [entry for entry in table if isinstance(entry, WeightConverter)]
    renamings = [entry for entry in table if not isinstance(entry, WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    conversions: dict[str, Any] = {}
    unused = []
    for key in sorted(files, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            unused.append(key)
        elif pattern is None:
            with open_tensors(files[key]) as file:
                yield name, file.get_slice(key).get_shape(), file.get_slice(key)
        else:
            if name not in conversions:
                conversions[name] = copy.deepcopy(by_pattern[pattern])
            conversions[name].add_tensor(name, key, pattern, partial(_read, files[key], key))
    for first_name, conversion in conversions.items():
        with refusing(f"The tensors in {path} do not make up {first_name}"):
            converted = conversion.convert(first_name, model=plain, config=plain.config)
        while converted:
            name, value = converted.popitem()
            value = value[0] if isinstance(value, list) else value
            yield name, list(value.shape), value
            del value
    if unused:
        expected = not _not_matching(unused, plain._keys_to_ignore_on_load_unexpected)
        logger.log(
            logging.INFO if expected else logging.WARNING,
            "%s has no place for %d of the tensors in %s, such as %s. They will not be in an export.",
            *(type(plain).__name__, len(unused), path, unused[0]),
        )


def _read(file: Path, key: str) -> Tensor:
    with open_tensors(file) as opened:
        return opened.get_tensor(key)


def _not_matching(names: list[str], patterns: Any) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns or ())]
