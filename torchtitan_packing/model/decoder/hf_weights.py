"""Moving a Decoder's weights from and to the files of a Llama-family model of transformers."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.config import DecoderConfig
from torchtitan_packing.model.decoder.hf_config import (
    BeyondDecoder,
    changed_hf_config,
    from_hf_config,
    to_hf_config,
)
from torchtitan_packing.model.hf_files import (
    CONFIG,
    PathLike,
    StoredTensors,
    adapter_config,
    model_folder,
    read_json,
)
from torchtitan_packing.model.hf_writing import write_model
from torchtitan_packing.model.shards import fill, fitted
from torchtitan_packing.model.unheeded import check_config, check_tensors, log_unused

_EMBEDDING = "tok_embeddings.weight"
_OUTPUT = "output.weight"
_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}


def hf_name(name: str) -> str:
    """What transformers calls the Decoder's parameter `name`."""
    match = re.fullmatch(r"(layers\.\d+\.)?(.*)\.weight", name)
    if match is None or match[2] not in _NAMES:
        raise UserError(f"The parameter {name!r} has no counterpart in a Llama model of transformers.")
    return (f"model.{match[1]}" if match[1] else "") + f"{_NAMES[match[2]]}.weight"


def _stored_keys(keys: Iterable[str], n_layers: int) -> dict[str, str]:
    """Maps the Decoder's names to the `keys` that hold them. Their `model.` prefix is optional."""
    names = [f"{name}.weight" for name in list(_NAMES)[:3]]
    names += [f"layers.{layer}.{name}.weight" for layer in range(n_layers) for name in list(_NAMES)[3:]]
    ours = {hf_name(name).removeprefix("model."): name for name in names}
    return {ours[short]: key for key in keys if (short := key.removeprefix("model.")) in ours}


def _row_order(name: str, rows: int, head_size: int) -> Tensor | None:
    """The stored row for each of ours. RoPE pairs neighbouring channels here, and a head's halves there."""
    if not name.endswith((".wq.weight", ".wk.weight")):
        return None
    return torch.arange(rows, device="cpu").view(-1, 2, head_size // 2).transpose(1, 2).flatten()


def config_from_hf(path: PathLike) -> DecoderConfig:
    """The shape of the model in a Hugging Face folder or under a hub id. No weights are fetched."""
    if adapter_config(path) is not None:
        raise BeyondDecoder(f"{path} has a peft adapter, which the Decoder lacks.")
    return from_hf_config(read_json(model_folder(path) / CONFIG), str(path))


def starting_config(path: PathLike) -> DecoderConfig:
    """As `config_from_hf`, for a model whose weights are to be loaded: all of its config must be heeded."""
    config = config_from_hf(path)
    check_config(read_json(model_folder(path) / CONFIG), "LlamaForCausalLM", path)
    return config


def tied_as_stored(config: DecoderConfig, path: PathLike) -> DecoderConfig:
    """Unties the LM head if the files hold one that differs from the embeddings, as transformers does."""
    stored = StoredTensors(path)
    keys = _stored_keys(stored, n_layers=0)
    both = config.enable_weight_tying and {_EMBEDDING, _OUTPUT} <= keys.keys()
    if not both or stored[keys[_EMBEDDING]].equal(stored[keys[_OUTPUT]]):
        return config
    if not config_from_hf(path).enable_weight_tying:
        raise UserError(f"{path} has an LM head of its own, so model.enable_weight_tying must be off.")
    return replace(config, enable_weight_tying=False)


def load_hf_weights(model: Any, path: PathLike) -> None:
    """Overwrites the weights of a Decoder. Each rank of a sharded model reads only its own rows."""
    config = model.config
    base = config_from_hf(path)
    stored = StoredTensors(path)
    if config.head_size != base.head_size:
        raise UserError(
            f"{path} has heads of width {base.head_size}, but the model's are {config.head_size}."
        )
    keys = _stored_keys(stored, config.n_layers)
    check_tensors(stored, {*_stored_keys(stored, base.n_layers).values(), hf_name(_OUTPUT)}, path)
    log_unused(stored, keys.values())
    if base.enable_weight_tying and (shared := keys.get(_EMBEDDING, keys.get(_OUTPUT))):
        keys = {_EMBEDDING: shared, _OUTPUT: shared} | keys
    for name, weight in model.named_parameters():
        if name not in keys:
            raise UserError(f"{path} lacks the weight {hf_name(name)!r}, which the model's config asks for.")
        new_tokens = range(base.vocab_size, config.vocab_size)
        value = fitted(stored[keys[name]], weight, f"{keys[name]} in {path}", new_tokens)
        fill(weight, value, _row_order(name, len(weight), config.head_size))


def export_hf_weights(
    model: Any,
    weights: Mapping[str, Tensor],
    folder: Path,
    length: int,
    dtype: torch.dtype,
    path: str | None,
    computed_in: torch.dtype | None,
) -> None:
    """Writes `weights` for `model`, which is on the meta device, in the form of the base model at `path`."""
    config = model.config
    shapes = model.state_dict()
    if unknown := set(weights) - shapes.keys():
        raise UserError(f"The weights to export hold {min(unknown)!r}, which the model's config lacks.")
    base = StoredTensors(path) if path else None
    keys = _stored_keys(base or (), config.n_layers)
    untrained = set(base or ())
    if path:
        untrained -= set(_stored_keys(untrained, config_from_hf(path).n_layers).values())
    if not (config.enable_weight_tying and _OUTPUT in keys):  # A tied matrix may be stored as the head alone.
        keys = {name: hf_name(name) for name, _ in model.named_parameters()} | keys

    def stored_form(name: str) -> Tensor:
        value = weights.get(_EMBEDDING if name == _OUTPUT and config.enable_weight_tying else name)
        if value is None or value.shape != shapes[name].shape:
            raise UserError(f"The weight {name} is missing, or is not {list(shapes[name].shape)}.")
        order = _row_order(name, len(value), config.head_size)
        return value if order is None else value[order.argsort()]

    fields = to_hf_config(config, length)
    if (folder / CONFIG).is_file():
        fields = changed_hf_config(read_json(folder / CONFIG), config, length)
    layout = {key: shapes[name].to(dtype) for name, key in keys.items()}
    values = ((key, stored_form(name)) for name, key in keys.items())
    write_model(folder, fields, dtype, layout, values, base, untrained, computed_in)
