"""The tokenizer, model and datasets that a `JobConfig` describes. No process group is needed."""

import importlib
import logging
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from torchtitan_packing.config.sections import DataLoader, JobConfig, ValidationSet
from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.data.documents.template import template_text
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.sources.registry import DATASETS
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.hf_config import BeyondDecoder
from torchtitan_packing.model.decoder.spec import DecoderSpec
from torchtitan_packing.model.hf_files import is_hf_model
from torchtitan_packing.model.spec import MODELS, ModelSettings, ModelSpec, unknown_model
from torchtitan_packing.model.transformers.spec import TransformersSpec
from torchtitan_packing.training.checkpoint.folder import RunState, read_state

logger = logging.getLogger(__name__)

MODELS.setdefault("llama3", DecoderSpec)
MODELS.setdefault("transformers", TransformersSpec)


def import_custom(config: JobConfig) -> None:
    """Imports `experimental.custom_import`, which may lie in the working folder under any entry point."""
    name = config.experimental.custom_import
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


def initial_hf_model(config: JobConfig) -> str | None:
    """The Hugging Face model that the run starts from, if it does."""
    path = config.checkpoint.initial_load_path
    if config.checkpoint.initial_load_in_hf:
        return path or config.model.hf_assets_path
    return path if path and is_hf_model(path) else None


def _continued_run(config: JobConfig) -> RunState | None:
    """The state at `checkpoint.initial_load_path`, if that is a checkpoint of a transformers model."""
    path = config.checkpoint.initial_load_path
    try:
        state = read_state(Path(path)) if path else None
    except (ValueError, KeyError):  # Loading it says what is wrong.
        return None
    return state if state and state.model_name == "transformers" else None


def tokenizer_path(config: JobConfig) -> str:
    """A pretrained model's own tokenizer stands in for the built-in one, whose ids mean nothing to it."""
    path = config.model.tokenizer_path or config.model.hf_assets_path
    if path != "builtin":
        is_architecture = config.model.name == "transformers" and not config.model.tokenizer_path
        return "builtin" if is_architecture and _is_bare_config(Path(path)) else path
    if continued := _continued_run(config):
        return continued.tokenizer_path or path
    pretrained = initial_hf_model(config)
    if pretrained is None:
        return path
    lacks_tokenizer = Path(pretrained).is_dir() and not Path(pretrained, "tokenizer.json").is_file()
    return path if lacks_tokenizer else pretrained


def _is_bare_config(path: Path) -> bool:
    """Whether it is a config.json, or a folder that has one and no tokenizer."""
    names = [file.name for file in (path.iterdir() if path.is_dir() else [path])]
    return "config.json" in names and not any(name.startswith(("tokenizer", "vocab")) for name in names)


def build_tokenizer(config: JobConfig) -> HuggingFaceTokenizer:
    import_custom(config)
    model = config.model
    return HuggingFaceTokenizer(
        tokenizer_path(config),
        bos_token=model.bos_token,
        eos_token=model.eos_token,
        engine=model.tokenizer_engine,
    )


def trained_tokenizer(config: JobConfig, state: RunState, checkpoint: Path) -> HuggingFaceTokenizer:
    """The tokenizer of a checkpoint. The config need not name it, and may not name another."""
    if state.tokenizer_path and tokenizer_path(config) == "builtin":
        config = replace(config, model=replace(config.model, hf_assets_path=state.tokenizer_path))
    tokenizer = build_tokenizer(config)
    if state.tokenizer_fingerprint not in (None, tokenizer.fingerprint):
        raise UserError(
            f"{checkpoint} was trained with the tokenizer {state.tokenizer_path}, and "
            f"{tokenizer_path(config)} is another. Set model.hf_assets_path, bos_token and "
            "eos_token as the run did."
        )
    return tokenizer


def spec_class(name: str) -> type[ModelSpec]:
    if name not in MODELS:
        raise unknown_model(name, MODELS)
    return MODELS[name]


def spec_name(spec: ModelSpec) -> str:
    return next(name for name, registered in MODELS.items() if registered is type(spec))


def saved_spec(state: RunState) -> ModelSpec | None:
    """The model that a checkpoint describes. torchtitan's describe none."""
    return None if state.model is None else spec_class(state.model_name).from_description(state.model)


def model_spec(config: JobConfig, tokenizer: HuggingFaceTokenizer) -> ModelSpec:
    model, continued = config.model, _continued_run(config)
    settings = ModelSettings(
        flavor=model.flavor,
        vocab_size=tokenizer.vocab_size,
        overrides=model.overrides,
        assets=model.hf_assets_path,
        pretrained=initial_hf_model(config),
        continued=continued.model if continued else None,
        lora=config.lora if config.lora.rank else None,
        one_document_a_row=config.packing.strategy == "none",
    )
    spec = _choose_spec(spec_class(model.name), settings)
    check_seq_len(spec, "training", config.training.seq_len)
    if config.validation.enable:
        check_seq_len(spec, "validation", config.validation.seq_len)
    return spec


def _choose_spec(named: type[ModelSpec], settings: ModelSettings) -> ModelSpec:
    """The default, the Decoder, gives way to transformers for a model that it cannot hold, and for LoRA."""
    if named is DecoderSpec and (settings.continued or (settings.pretrained and settings.lora)):
        named = TransformersSpec
    if settings.lora and not issubclass(named, TransformersSpec):
        raise UserError(
            "lora.rank needs a transformers model. Name a pretrained one, or an export, in "
            "checkpoint.initial_load_path."
        )
    try:
        return named.from_settings(settings)
    except BeyondDecoder as reason:
        if named is not DecoderSpec:
            raise
        logger.info("%s transformers builds it.", reason)
        return TransformersSpec.from_settings(settings)


def check_seq_len(spec: ModelSpec, section: str, seq_len: int) -> None:
    if spec.max_seq_len is not None and seq_len > spec.max_seq_len:
        raise UserError(
            f"{section}.seq_len is {seq_len}, beyond the model's {spec.max_seq_len} positions. "
            "Lower it, or raise model.max_seq_len."
        )


def chat_template(config: JobConfig, tokenizer: HuggingFaceTokenizer) -> str | None:
    """The template that the model learns: the first that a source sets, or else the tokenizer's."""
    settings = (source.chat_template for source in config.training.mix or [config.data])
    given = (template_text(setting, tokenizer) for setting in settings if setting)
    return next(filter(None, given), tokenizer.chat_template)


def build_dataset(
    config: JobConfig, tokenizer: HuggingFaceTokenizer, dp_rank: int = 0, dp_size: int = 1, **overrides: Any
) -> HuggingFaceTextDataset:
    """The training data. `overrides` replace keyword arguments of `HuggingFaceTextDataset`."""
    import_custom(config)
    training = config.training
    arguments: dict[str, Any] = {
        "dataset_name": training.dataset,
        "dataset_path": training.dataset_path,
        "seq_len": training.seq_len,
        "infinite": training.epochs is None,
        "packing": config.packing,
        "mix": training.mix,
        "epochs": training.epochs or 1,
        "stage": training.data_stage,
    }
    arguments |= asdict(config.data) | overrides
    if "vocab_size" not in arguments:
        arguments["vocab_size"] = model_spec(config, tokenizer).vocab_size
    return HuggingFaceTextDataset(tokenizer=tokenizer, dp_rank=dp_rank, dp_world_size=dp_size, **arguments)


def build_unprepared_dataset(config: JobConfig, tokenizer: HuggingFaceTokenizer) -> HuggingFaceTextDataset:
    """The training data in stream order, for a command that needs its sources and no cache."""
    return build_dataset(config, tokenizer, packing=replace(config.packing, order="stream"), advise=False)


def validation_sets(config: JobConfig) -> tuple[ValidationSet, ...]:
    validation = config.validation
    return validation.sets or (
        ValidationSet(dataset=validation.dataset, dataset_path=validation.dataset_path),
    )


def build_validation_dataset(
    config: JobConfig,
    tokenizer: HuggingFaceTokenizer,
    dp_rank: int = 0,
    dp_size: int = 1,
    entry: ValidationSet | None = None,
    **overrides: Any,
) -> HuggingFaceTextDataset:
    """One pass over a set, by default the first. It is one lane, so any batch size and any file will do."""
    validation, entry = config.validation, entry or validation_sets(config)[0]
    # A registered name's own options win over [data], whose `split` would make it the training data.
    registered = DATASETS.get(entry.dataset.lower())
    options = (registered.read_options if registered else {}) | validation.overrides | entry.overrides
    return build_dataset(
        replace(config, data=replace(config.data, **options)),
        tokenizer,
        dp_rank,
        dp_size,
        dataset_name=entry.dataset,
        dataset_path=entry.dataset_path,
        seq_len=validation.seq_len,
        infinite=False,
        packing=replace(config.packing, order="stream", lanes=1, group_rows=0, balance=False),
        advise=False,
        mix=(),
        epochs=1,
        stage=1,
        **overrides,
    )


def build_loader(
    dataset: HuggingFaceTextDataset, rows: int, micro_batches: int, settings: DataLoader
) -> StepLoader:
    return StepLoader(
        dataset,
        rows,
        micro_batches,
        num_workers=settings.num_workers,
        prefetch=settings.prefetch_factor or 2,
        pin_memory=settings.pin_memory and torch.cuda.is_available(),
    )


def global_batch_size(config: JobConfig, dp_size: int) -> int:
    """The rows in a step of a fresh run on `dp_size` data-parallel ranks."""
    local, wanted = config.training.local_batch_size, config.training.global_batch_size
    if wanted == -1:
        return local * dp_size
    if wanted % (local * dp_size):
        raise UserError(
            f"training.global_batch_size is {wanted}; it must be a multiple of {local * dp_size}, which is "
            f"training.local_batch_size ({local}) times the data-parallel ranks ({dp_size})."
        )
    return wanted
