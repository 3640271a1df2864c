"""Chooses the tokenizer and the model. A resumed run takes both from its checkpoint, and needs no other file."""

import importlib
import logging
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.documents.tokenizer_folder import holds_tokenizer
from torchtitan_packing.errors import UserError
from torchtitan_packing.model import hf_files
from torchtitan_packing.model.decoder.config import FLAVORS
from torchtitan_packing.model.decoder.hf_config import BeyondDecoder
from torchtitan_packing.model.decoder.spec import DecoderSpec
from torchtitan_packing.model.spec import (
    BUILT_BY_TRANSFORMERS,
    MODELS,
    ModelSettings,
    ModelSpec,
    unknown_model,
)
from torchtitan_packing.model.transformers.spec import TransformersSpec
from torchtitan_packing.storage import as_path
from torchtitan_packing.training.checkpoint.folder import TOKENIZER_FOLDER, RunState
from torchtitan_packing.training.plan.start import base_model
from torchtitan_packing.training.plan.tokenizer import beside_model, open_tokenizer
from torchtitan_packing.training.plan.values import Start

logger = logging.getLogger(__name__)

MODELS.setdefault("llama3", DecoderSpec)
MODELS.setdefault("transformers", TransformersSpec)


@dataclass(frozen=True)
class ChosenModel:
    tokenizer: HuggingFaceTokenizer
    spec: ModelSpec
    state: RunState
    """The start's state, with what a checkpoint records of this tokenizer and model."""

    reads_base_model: bool

    def with_tokenizer(self, tokenizer: HuggingFaceTokenizer) -> "ChosenModel":
        state = replace(self.state, tokenizer_fingerprint=tokenizer.fingerprint)
        return replace(self, tokenizer=tokenizer, state=state)


def choose_model(
    config: JobConfig, start: Start, as_trained: bool = False, reads_data: bool = True
) -> ChosenModel:
    """With `as_trained`, the checkpoint's model is binding."""
    saved = start.state
    try:
        _import_custom(config.experimental.custom_import)
    except UserError:
        if reads_data or saved.model_name not in MODELS:  # Otherwise nothing in that module is needed.
            raise
    tokenizer_name, tokenizer = choose_tokenizer(config, start)
    if as_trained:
        spec = _trained_spec(config, start, tokenizer_name, tokenizer)
    else:
        spec = choose_spec(config, start, tokenizer)
        _check_tokenizer_is_named(config, start, spec, tokenizer_name, tokenizer)
    if not start.checkpoint:
        tokenizer = beside_model(tokenizer, spec)
    # Weights keep the context that they were trained on, although the files that declared it may be gone.
    context_length = spec.context_length or saved.context_length
    bos_token, eos_token = _framing_tokens(config, saved, tokenizer_name)
    state = replace(
        saved,
        model_name=next(name for name, registered in MODELS.items() if registered is type(spec)),
        model=spec.describe(),
        model_path=_model_path(config) or saved.model_path,
        context_length=context_length,
        tokenizer_path=tokenizer_name,
        tokenizer_fingerprint=tokenizer.fingerprint,
        bos_token=bos_token,
        eos_token=eos_token,
    )
    reads_base_model = start.hf_model or (base_model(config) and _names_other_files(config, start))
    return ChosenModel(tokenizer, spec, state, bool(reads_base_model))


def _check_tokenizer_is_named(
    config: JobConfig, start: Start, spec: ModelSpec, name: str, tokenizer: HuggingFaceTokenizer
) -> None:
    """Refuses to train fresh weights of a real size on the user's data with the demo's tokenizer, unasked."""
    named = {key for key in ("model.hf_assets_path", "model.tokenizer_path") if key in config.given}
    is_asked_for = "builtin" in map(config.value, named)
    if name != "builtin" or is_asked_for or start.checkpoint or start.hf_model or not config.names_data:
        return
    vocab_size = spec.vocab_size
    if type(spec) is DecoderSpec:  # An override says nothing about the size of the rest.
        vocab_size = FLAVORS[config.model.flavor].vocab_size
    key = "model.tokenizer_path" if _model_path(config) else "model.hf_assets_path"
    if vocab_size > FLAVORS["debugmodel"].vocab_size:
        raise UserError(
            f"This model has room for {vocab_size:,} tokens, and no tokenizer is named. The built-in one has "
            f"only {tokenizer.vocab_size:,}, for the demo's text. Set {key} to a tokenizer's folder or hub id, "
            "or to builtin to use that one all the same."
        )


def _import_custom(name: str) -> None:
    """Imports `experimental.custom_import`, which may lie in the working folder under any entry point."""
    if not name:
        return
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        importlib.import_module(name)
    except (ImportError, TypeError) as error:  # A path such as ./x.py raises the latter.
        raise UserError(
            f"experimental.custom_import is {name!r}, which cannot be imported: {error}. "
            "Give the dotted name of a module in the working folder or on PYTHONPATH."
        ) from None


def _model_path(config: JobConfig) -> str | None:
    """Where a first start reads the architecture, unless that is a flavor."""
    assets = config.model.hf_assets_path
    reads_assets = config.checkpoint.initial_load_in_hf or config.model.name in BUILT_BY_TRANSFORMERS
    return config.checkpoint.initial_load_path or (assets if reads_assets and assets != "builtin" else None)


def _names_other_files(config: JobConfig, start: Start) -> bool:
    """Whether a resumed run's config names model files that exist, and are not those that it recorded."""
    path = _model_path(config)
    if not start.is_own or path is None or path == start.state.model_path:
        return False
    return hf_files.is_hf_model(path) or Path(path).is_file()


def choose_tokenizer(
    config: JobConfig, start: Start, verbatim: bool = False
) -> tuple[str, HuggingFaceTokenizer]:
    """The tokenizer and its name: the one that the config names, else the checkpoint's, else the base model's."""
    model = config.model
    saved = start.state
    name = model.tokenizer_path or model.hf_assets_path
    is_unset = name == "builtin" and not {"model.hf_assets_path", "model.tokenizer_path"} & config.given
    if model.name in BUILT_BY_TRANSFORMERS and not model.tokenizer_path and _is_bare_config(as_path(name)):
        name = "builtin"
        is_unset = True
    is_gone = name in (saved.tokenizer_path, saved.model_path) and not holds_tokenizer(Path(name))
    names_none = name == "builtin" and not _names_other_files(config, start)
    if start.checkpoint and saved.tokenizer_path and (names_none or is_gone):
        name = saved.tokenizer_path
        copy = start.checkpoint / TOKENIZER_FOLDER
        path = str(copy) if copy.is_dir() else name  # Formats 1 and 2 hold no copy.
    elif name == "builtin" and (own := _own_tokenizer(base_model(config))):
        name = path = own
    elif is_unset and (weights := base_model(config) or start.checkpoint) and not saved.tokenizer_path:
        raise UserError(
            f"{weights} has no tokenizer. Name the one that it was trained with in model.hf_assets_path."
        )
    else:
        path = name
    bos_token, eos_token = _framing_tokens(config, saved, name)
    options: dict[str, Any] = {
        "bos_token": bos_token,
        "eos_token": eos_token,
        "engine": model.tokenizer_engine,
    }
    if verbatim:
        return name, HuggingFaceTokenizer(path, verbatim=True, **options)
    is_of_base = bool(start.hf_model) and _is_same_place(name, _own_tokenizer(start.hf_model))
    return name, open_tokenizer(path, start, is_of_base, **options)


def _is_same_place(path: str, other: str | None) -> bool:
    return other is not None and as_path(path).resolve() == as_path(other).resolve()


def _framing_tokens(config: JobConfig, saved: RunState, tokenizer_name: str) -> tuple[str | None, str | None]:
    """The BOS and EOS that the config sets, or that the run set for this tokenizer."""
    model = config.model
    if tokenizer_name != saved.tokenizer_path:
        return model.bos_token, model.eos_token
    return model.bos_token or saved.bos_token, model.eos_token or saved.eos_token


def _own_tokenizer(pretrained: str | None) -> str | None:
    """Where a pretrained model's tokenizer is. An adapter that has none uses its base model's."""
    places = [pretrained, hf_files.base_model(pretrained)] if pretrained else []
    return next((place for place in places if holds_tokenizer(hf_files.model_folder(place))), None)


def _is_bare_config(path: Path) -> bool:
    """Whether `path` is a model's config file of any name, or a folder that has one and no tokenizer."""
    return (path.is_file() or (path / hf_files.CONFIG).is_file()) and not holds_tokenizer(path)


def choose_spec(config: JobConfig, start: Start, tokenizer: HuggingFaceTokenizer) -> ModelSpec:
    """The checkpoint's architecture, unless the config names another. The keys of `[model]` apply on top."""
    model = config.model
    saved = start.state
    base = base_model(config)
    if start.is_own and _model_path(config):
        names_another = _names_other_files(config, start)
    else:
        names_another = "model.flavor" in config.given and (start.is_own or saved.model_name == "llama3")
    saved_class = None if names_another or saved.model is None else MODELS.get(saved.model_name)
    chosen = _spec_class(model.name)
    lora = config.lora if config.lora.rank else None
    # The Decoder is only the default. transformers takes over for LoRA, and for models that it cannot hold.
    if chosen is DecoderSpec and (saved_class is TransformersSpec or (base and lora)):
        chosen = TransformersSpec
    if lora and not issubclass(chosen, TransformersSpec):
        raise UserError(
            "lora.rank needs a transformers model. Name a pretrained one, or an export, in "
            "checkpoint.initial_load_path."
        )
    settings = ModelSettings(
        flavor=model.flavor,
        vocab_size=tokenizer.vocab_size,
        overrides=model.overrides,
        assets=model.hf_assets_path,
        pretrained=base,
        new_tokenizer=(model.tokenizer_path or model.hf_assets_path) not in ("builtin", base),
        continued=saved.model if saved_class and issubclass(chosen, saved_class) else None,
        lora=lora,
        one_document_a_row=config.packing.strategy == "none",
    )
    try:
        return chosen.from_settings(settings)
    except BeyondDecoder as reason:
        if chosen is not DecoderSpec:
            raise
        logger.info("%s transformers builds it.", reason)
        return TransformersSpec.from_settings(settings)


def _trained_spec(config: JobConfig, start: Start, name: str, tokenizer: HuggingFaceTokenizer) -> ModelSpec:
    """The model exactly as the checkpoint describes it. The config may choose only the attention backend."""
    saved = start.state
    if saved.tokenizer_fingerprint not in (None, tokenizer.fingerprint):
        raise UserError(
            f"{start.checkpoint} was trained with the tokenizer {saved.tokenizer_path}, and {name} is "
            "another. Set model.hf_assets_path, bos_token and eos_token as the run did."
        )
    if saved.model is None:  # a Hugging Face model, or a checkpoint of torchtitan
        return choose_spec(config, start, tokenizer)
    backend = {key: value for key, value in config.model.overrides.items() if key == "attn_type"}
    return _spec_class(saved.model_name).from_description(saved.model | backend)


def _spec_class(name: str) -> type[ModelSpec]:
    names = dict.fromkeys(["llama3", *BUILT_BY_TRANSFORMERS, *MODELS])
    if name not in names:
        raise unknown_model(name, names)
    return MODELS.get(name, TransformersSpec)
