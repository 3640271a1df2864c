"""Filling a sharded transformers model with fresh or stored weights, and converting them back for an export.

Both directions use transformers' own table of renamings and conversions, which fuses a layer's experts, for
example. Neither holds the whole model.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import StoredTensors, refusing
from torchtitan_packing.model.shards import Index, fill, fitted, local_index, local_shard, whole_index
from torchtitan_packing.model.spec import saved_tensors
from torchtitan_packing.model.transformers import lora, parts


def draw_weights(lm: Any, build: Callable[[], Any], seed: int) -> None:
    """Runs the model's own initialisation on a twin from `build`, which has one block in memory at a time.

    On sharded weights it would depend on the ranks, and fail for state-space layers.
    """
    tensors = dict(lm.named_parameters()) | dict(lm.named_buffers())
    device = local_shard(next(lm.parameters())).device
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
            path = f"{names[group[0]]}."
            due = {twin, *group}
            for module, name in names.items():
                module._is_hf_initialized = not (module in due or path.startswith(f"{name}."))
            twin.initialize_weights()
            for module in group:
                if hasattr(module, "reset_lora_parameters"):
                    module.reset_lora_parameters("default", True)  # type: ignore[operator]
            for module in group:
                for name, value in _own_tensors(module).items():
                    # Of a tied weight's names, only the first is among `tensors`.
                    if (tensor := tensors.get(f"{names[module]}.{name}".lstrip("."))) is not None:
                        fill(tensor, value)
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


@dataclass(frozen=True)
class LazyWeight:
    """A weight that has to be unpacked or stacked, which a rank does for its own shard alone."""

    shape: torch.Size
    part: Callable[[Index], Tensor]


@dataclass
class StoredWeight:
    """The stored tensors that become one weight of the model, or several."""

    name: str
    converter: Any
    """transformers' `WeightConverter`, or None if one tensor is at most renamed."""
    patterns: dict[str, str] = field(default_factory=dict)
    """The pattern of the converter that each stored key matches."""
    keys: dict[str, str] = field(default_factory=dict)
    """The stored keys, by their names after renaming and before conversion."""

    def read(self, plain: Any, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: stored[max(self.patterns)]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, partial(stored.__getitem__, key))
        with refusing(f"The stored tensors do not make up {self.name}"):
            converted = converter.convert(self.name, model=plain, config=plain.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def open(self, plain: Any, stored: StoredTensors) -> Mapping[str, Tensor | LazyWeight]:
        """As `read`, but puts off the work that can be done by shards."""
        key = max(self.patterns)
        if self.converter is None and key in stored.packed:
            return {self.name: LazyWeight(stored.on_meta[key].shape, partial(_read_part, stored, key))}
        if self.converter is not None and _stacks_experts(self.converter):
            shape = self.read(plain, stored.on_meta)[self.name].shape
            return {self.name: LazyWeight(shape, partial(self._read_experts, stored))}
        return self.read(plain, stored)

    def _read_experts(self, stored: StoredTensors, index: Index) -> Tensor:
        """Each pattern gives a band of rows in every expert, as the gate and the up projection do."""
        experts, rows, *columns = index
        bands = []
        top = 0
        for pattern in self.converter.source_patterns:
            keys = [key for key, matched in self.patterns.items() if matched == pattern]
            height = len(stored.on_meta[keys[0]]) if keys else 0
            own = slice(max(rows.start - top, 0), min(rows.stop - top, height))
            if own.start < own.stop:
                bands.append(torch.stack([_read_part(stored, key, (own, *columns)) for key in keys[experts]]))
            top += height
        return torch.cat(bands, 1)

    def revert(self, plain: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `read`."""
        from transformers.core_model_loading import revert_weight_conversion

        if self.converter is None:
            return dict.fromkeys(self.patterns, weights[self.name])
        plain._weight_conversions = [self.converter]
        reverted = revert_weight_conversion(plain, weights)
        prefix = f"{plain.base_model_prefix}."
        return {self.keys[name.removeprefix(prefix)]: value for name, value in reverted.items()}


def _read_part(stored: StoredTensors, key: str, index: Index) -> Tensor:
    if key not in stored.packed:
        return stored[key][index]
    rows, *rest = index
    if len(index) == 2:
        return stored.unpack(key, rows)[:, *rest]
    # A shard can have a part of every expert in a stack, and only whole experts can be unpacked.
    experts = (stored.unpack(key, slice(row, row + 1)) for row in range(rows.start, rows.stop))
    return torch.cat([expert[:, *rest].clone() for expert in experts])


def _stacks_experts(converter: Any) -> bool:
    """Whether row `i` of the converter's one weight comes from the `i`th key of each pattern alone."""
    from transformers.core_model_loading import Concatenate, MergeModulelist

    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    stacking = (MergeModulelist, 0)
    return len(converter.target_patterns) == 1 and steps in ([stacking], [stacking, (Concatenate, 1)])


def sources(plain: Any, keys: Iterable[str]) -> list[StoredWeight]:
    """Groups stored `keys` as `from_pretrained` does. Those with no place in the model `plain` are left out."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    wanted = plain.state_dict()
    prefix = plain.base_model_prefix
    table: list[Any] = get_model_conversion_mapping(plain)
    converters = [entry for entry in table if isinstance(entry, WeightConverter)]
    renamings = [entry for entry in table if not isinstance(entry, WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    found: dict[str, StoredWeight] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name = key
            pattern = None
        if name in wanted:
            source = found.setdefault(name, StoredWeight(name, by_pattern.get(pattern)))
            source.patterns[key] = pattern
            source.keys[rename_source_key(key, renamings, [])[0].removeprefix(f"{prefix}.")] = key
    return list(found.values())


def exact_dtypes(plain: Any, stored: StoredTensors) -> dict[str, torch.dtype]:
    """For each `stored` weight of the model `plain`, a dtype that holds its values without rounding."""
    found: dict[str, torch.dtype] = {}
    for source in sources(plain, stored):
        dtype = reduce(torch.promote_types, (stored.exact_dtypes[key] for key in source.patterns))
        found |= dict.fromkeys(source.read(plain, stored.on_meta), dtype)
    return found


def needless_keys(plain: Any) -> list[str]:
    """Patterns of stored keys that the model does without: those that it lists, and buffers that it computes."""
    listed = [getattr(module, "_keys_to_ignore_on_load_unexpected", None) or () for module in plain.modules()]
    endings = {".".join(name.split(".")[-2:]) for name, _ in plain.named_buffers(remove_duplicate=False)}
    return [*set().union(*listed), *(rf"\b{re.escape(ending)}$" for ending in endings)]


def read_weights(plain: Any, stored: StoredTensors, path: str) -> Iterator[tuple[str, Tensor | LazyWeight]]:
    """Yields each weight of the model `plain` under each of its names, and refuses if one is not `stored`."""
    shapes = plain.state_dict(keep_vars=True)
    found = sources(plain, stored)
    missing = shapes.keys() - {source.name for source in found}
    for source in found:
        for name, value in source.open(plain, stored).items():
            tied = [other for other in missing if shapes[other] is shapes[name]]
            missing -= {name, *tied}
            yield from ((each, value) for each in (name, *tied))
            del value
    optional = plain._keys_to_ignore_on_load_missing or ()
    if missing := {name for name in missing if not any(re.search(pattern, name) for pattern in optional)}:
        raise UserError(f"{path} lacks {len(missing)} of the model's weights, such as {min(missing)!r}.")


@torch.no_grad()
def load_weights(
    lm: Any, weights: Iterable[tuple[str, Tensor | LazyWeight]], path: str, new_tokens: range
) -> None:
    """Copies this rank's part of `weights` into the sharded `lm`, which may have adapters."""
    tensors = {lora.plain_name(name): tensor for name, tensor in lm.state_dict(keep_vars=True).items()}
    token_rows = lora.trainable_rows(lm)
    for name, value in weights:
        if name not in tensors and name not in token_rows:
            continue
        if isinstance(value, LazyWeight):
            if name not in token_rows and value.shape == tensors[name].shape:
                _fill_share(tensors[name], value, f"{name} in {path}")
                continue
            value = value.part(whole_index(value.shape))
        if name in tensors:
            value = fitted(value, tensors[name], f"{name} in {path}", new_tokens)
            fill(tensors[name], value)
        if name in token_rows:
            fill(token_rows[name][0], value, order=token_rows[name][1])
        del value


def _fill_share(tensor: Tensor, weight: LazyWeight, name: str) -> None:
    local = local_shard(tensor)
    if local.numel():
        local.copy_(fitted(weight.part(local_index(tensor)), local, name, new_tokens=range(0)))


def stored_form(
    plain: Any, base: dict[str, Tensor], read: Callable[[str], Tensor]
) -> tuple[dict[str, Tensor], Iterator[tuple[str, Tensor]]]:
    """The layout and values of an export: the weights that `read` gives, under the keys of the `base` model.

    `plain` and `base` are on the meta device. What `base` lacks is stored as `save_pretrained` does it.
    """
    from transformers.core_model_loading import revert_weight_conversion

    shapes = plain.state_dict()
    (first_names, tied) = saved_tensors(plain)
    covered = {tied.get(name, name) for source in sources(plain, base) for name in source.read(plain, base)}
    added = {name: tensor for name, tensor in first_names.items() if name not in covered}
    stored = base | revert_weight_conversion(plain, added)
    found = sources(plain, stored)

    def convert(weight: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        for source in found:
            yield from source.revert(
                plain, {name: weight(name) for name in source.read(plain, stored)}
            ).items()

    return dict(convert(shapes.__getitem__)), convert(read)
