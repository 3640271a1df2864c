"""Writing a Decoder's weights as a folder that transformers loads."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.config import DecoderConfig
from torchtitan_packing.model.decoder.hf_config import to_hf_config
from torchtitan_packing.model.decoder.hf_weights import hf_name, is_rotated
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.model.hf_files import INDEX, PathLike, read_json, write_json

SHARD_BYTES = 5 * 10**9


def export_hf(
    weights: Mapping[str, Tensor],
    config: DecoderConfig,
    output: PathLike,
    *,
    context_length: int,
    tokenizer_folder: PathLike | None = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
    chat_template: str | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Writes whole `weights`, under the Decoder's names, to the new or empty folder `output`.

    The folder is written under another name and renamed when whole. Beyond `weights`, it takes the
    memory of one file of at most `SHARD_BYTES`.
    """
    output = Path(output).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists and is not an empty folder. Remove it, or choose another.")
    ids = {"bos_token_id": bos_id, "eos_token_id": eos_id}
    hf_config = {**to_hf_config(config, context_length), **ids, "dtype": str(dtype).removeprefix("torch.")}
    shards = _plan_shards(weights, config, dtype)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            write_json(folder / "config.json", hf_config)
            write_json(folder / "generation_config.json", ids)
            if tokenizer_folder is not None:
                _write_tokenizer(
                    folder, Path(tokenizer_folder), bos_id, eos_id, chat_template, context_length
                )
            _write_weights(folder, shards, weights, config, dtype)
            folder.rename(output)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error}") from None


def _plan_shards(weights: Mapping[str, Tensor], config: DecoderConfig, dtype: torch.dtype) -> list[list[str]]:
    """Checks the weights against `config`, and deals their names into files."""
    with torch.device("meta"):
        model = Decoder(config)
    unknown = weights.keys() - model.state_dict().keys()
    if unknown:
        raise UserError(
            f"The weights to export hold {min(unknown)!r}, which the model's config does not have."
        )
    shards: list[list[str]] = []
    room = 0
    for name, parameter in model.named_parameters():
        found = list(weights[name].shape) if name in weights else "missing"
        if found != list(parameter.shape):
            raise UserError(f"The weight {name} is {found}, but the config needs {list(parameter.shape)}.")
        size = parameter.numel() * dtype.itemsize
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards


def _write_weights(
    folder: Path,
    shards: list[list[str]],
    weights: Mapping[str, Tensor],
    config: DecoderConfig,
    dtype: torch.dtype,
) -> None:
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, names in enumerate(shards, start=1):
        suffix = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        file = folder / f"model{suffix}.safetensors"
        tensors = {}
        for name in names:
            tensor = weights[name].detach().to("cpu", dtype, copy=True)
            if is_rotated(name):
                tensor = tensor.unflatten(0, (-1, config.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
            tensors[hf_name(name)] = tensor.contiguous()
            total_size += tensor.nbytes
        save_file(tensors, file, metadata={"format": "pt"})
        # safetensors makes its files readable by their owner alone.
        shutil.copymode(folder / "config.json", file)
        weight_map.update(dict.fromkeys(tensors, file.name))
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def _write_tokenizer(
    folder: Path, source: Path, bos_id: int | None, eos_id: int | None, template: str | None, length: int
) -> None:
    """The tokenizer as training used it: tokenizer.json decides the ids, and nothing is cut or padded."""
    file = source / "tokenizer.json"
    if not file.is_file():
        raise UserError(f"{source} has no tokenizer.json to export.")
    tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    tokenizer.no_truncation()
    tokenizer.no_padding()

    file = source / "tokenizer_config.json"
    settings = read_json(file) if file.is_file() else {}
    # Tokens that only this list has were trained under the next free ids, whatever ids it states.
    for _, token in sorted(settings.pop("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if tokenizer.token_to_id(token["content"]) is None:
            add = tokenizer.add_special_tokens if token.get("special") else tokenizer.add_tokens
            add([token["content"]])
    for key, token_id in (("bos_token", bos_id), ("eos_token", eos_id)):
        if token_id is None:
            continue
        named = settings.get(key)
        if tokenizer.id_to_token(token_id) is None and named:
            tokenizer.add_special_tokens([named["content"] if isinstance(named, dict) else named])
        settings[key] = tokenizer.id_to_token(token_id)
        if settings[key] is None:
            raise UserError(f"The tokenizer in {source} has no token {token_id} to export as its {key}.")
    tokenizer.save(str(folder / "tokenizer.json"))

    # A class made for one model may rebuild the pipeline in its own way.
    settings.pop("auto_map", None)
    settings.update(tokenizer_class="PreTrainedTokenizerFast", model_max_length=length)
    if template is not None:
        settings["chat_template"] = template
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    write_json(folder / "tokenizer_config.json", settings)
