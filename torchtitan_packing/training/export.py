"""A trained model as a folder that transformers loads. The spec writes the model, and this the rest."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import PathLike, read_json, write_json
from torchtitan_packing.model.spec import ModelSpec


def export_hf(
    weights: Mapping[str, Tensor],
    spec: ModelSpec,
    output: PathLike,
    *,
    context_length: int,
    tokenizer_folder: PathLike | None = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
    chat_template: str | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Writes the new or empty folder `output`: under another name first, and renamed when it is whole."""
    output = Path(output).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists and is not an empty folder. Remove it, or choose another.")
    ids = {"bos_token_id": bos_id, "eos_token_id": eos_id}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            spec.export(weights, folder, context_length, dtype)
            write_json(folder / "config.json", read_json(folder / "config.json") | ids)
            write_json(folder / "generation_config.json", ids)
            if tokenizer_folder is not None:
                _write_tokenizer(
                    folder, Path(tokenizer_folder), bos_id, eos_id, chat_template, context_length
                )
            folder.rename(output)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error}") from None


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
