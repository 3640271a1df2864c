"""The train spec that takes the place of torchtitan 0.2.2's `llama3`, and the jobs that it refuses."""

from dataclasses import replace
from typing import Any

from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.experiments import _supported_experiments
from torchtitan.hf_datasets import text_datasets
from torchtitan.models import _supported_models, llama3
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.sources.registry import DATASETS, register_dataset
from torchtitan_packing.errors import UserError
from torchtitan_packing.titan.config import data_config
from torchtitan_packing.titan.microbatches import Microbatches, listing_on_first_rank
from torchtitan_packing.titan.model import PackedArgs, PackedLlama
from torchtitan_packing.titan.validator import PackedValidator
from torchtitan_packing.training import build

_REFUSED = {
    "pipeline_parallel_degree": "torchtitan hands a batch's seq_lens and positions to the first stage only",
    "context_parallel_degree": "torchtitan cuts rows with running positions of its own, and leaves seq_lens "
    "whole (torchtitan_packing.train has context parallelism)",
}


class PackedLoader(Microbatches, BaseDataLoader):
    pass


def register() -> None:
    """Every other model of torchtitan's gets a spec that refuses: it would ignore [packing] without a word."""
    stock = llama3.get_train_spec()
    spec = replace(
        stock,
        model_cls=PackedLlama,
        model_args={flavor: PackedArgs(**vars(args)) for flavor, args in stock.model_args.items()},
        pipelining_fn=None,
        build_tokenizer_fn=build_tokenizer,
        build_dataloader_fn=build_dataloader,
        build_validator_fn=build_validator,
    )
    register_train_spec("llama3", spec)
    for name in (_supported_models | _supported_experiments) - {"llama3"}:
        register_train_spec(name, replace(spec, build_tokenizer_fn=_refuse_model))


def build_tokenizer(job_config: Any) -> HuggingFaceTokenizer:
    """The first thing that the trainer asks of a spec, and so the place to refuse a job."""
    for key, reason in _REFUSED.items():
        if (degree := getattr(job_config.parallelism, key)) > 1:
            raise UserError(
                f"parallelism.{key} is {degree}, but {reason}, so packed documents would not be kept apart. "
                "Set it to 1."
            )
    return build.build_tokenizer(_config(job_config))


def build_dataloader(
    dp_world_size: int, dp_rank: int, tokenizer: HuggingFaceTokenizer, job_config: Any
) -> PackedLoader:
    config = _config(job_config)
    rows = config.training.local_batch_size
    micro_batches = build.global_batch_size(config, dp_world_size) // (rows * dp_world_size)
    with listing_on_first_rank(dp_world_size):
        dataset = build.build_dataset(config, tokenizer, dp_rank, dp_world_size)
    return PackedLoader(build.build_loader(dataset, rows, micro_batches, job_config.training.dataloader))


def build_validator(
    job_config: Any, dp_world_size: int, dp_rank: int, tokenizer: HuggingFaceTokenizer, **trainer_parts: Any
) -> PackedValidator:
    with listing_on_first_rank(dp_world_size):
        dataset = build.build_validation_dataset(_config(job_config), tokenizer, dp_rank, dp_world_size)
    return PackedValidator(job_config, dataset, **trainer_parts)


def _config(job: Any) -> JobConfig:
    for name, entry in text_datasets.DATASETS.items():  # the user may have added to torchtitan's own table
        if name.lower() not in DATASETS:
            register_dataset(name, entry.path, entry.loader, entry.sample_processor)
    flavors = get_train_spec(job.model.name).model_args
    if job.model.flavor not in flavors:
        raise UserError(f"model.flavor is {job.model.flavor!r}; choose one of {', '.join(flavors)}.")
    return data_config(job, flavors[job.model.flavor].vocab_size)


def _refuse_model(job_config: Any) -> None:
    raise UserError(
        f"model.name is {job_config.model.name!r}, but the plug-in gives positions and masks only to "
        "'llama3'. Use that, or run the job without torchtitan_packing.titan."
    )
