"""The train spec that takes the place of torchtitan 0.2.2's `llama3`, and the jobs that it refuses."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.components.validate import BaseValidator
from torchtitan.distributed.utils import dist_sum
from torchtitan.experiments import _supported_experiments
from torchtitan.hf_datasets import text_datasets
from torchtitan.models import _supported_models, llama3
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
from torchtitan.tools import utils

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.sources.applying import refuse_idle_settings
from torchtitan_packing.data.sources.registry import DATASETS, register_dataset
from torchtitan_packing.errors import UserError
from torchtitan_packing.titan.config import data_config
from torchtitan_packing.titan.microbatches import Microbatches, opener_of_ranks
from torchtitan_packing.titan.model import PackedArgs, PackedLlama
from torchtitan_packing.training.plan.assemble import validation_plan
from torchtitan_packing.training.plan.defaults import batch_shape
from torchtitan_packing.training.plan.held_out import keep_apart, open_sets, sets_key
from torchtitan_packing.training.plan.model import choose_tokenizer
from torchtitan_packing.training.plan.stages import stage_requests
from torchtitan_packing.training.plan.values import Start
from torchtitan_packing.training.stages import build_loader


class PackedValidator(BaseValidator):
    """The mean over the targets of all batches and ranks, from the start of the set every time."""

    def __init__(
        self,
        job_config: Any,
        dataset: HuggingFaceTextDataset,
        *,
        parallel_dims: Any,
        loss_fn: Callable[[Tensor, Tensor], Tensor],
        validation_context: Callable[[], AbstractContextManager],
        maybe_enable_amp: AbstractContextManager,
        metrics_processor: Any,
        **pipeline: Any,
    ) -> None:
        super().__init__(job_config)
        self.dataset = dataset
        self.loss_fn = loss_fn
        self.metrics = metrics_processor
        self.context = validation_context
        self.amp = maybe_enable_amp
        self.mesh = parallel_dims.get_optional_mesh("batch")

    @torch.no_grad()
    def validate(self, model_parts: list[nn.Module], step: int) -> None:
        [model] = model_parts
        settings = self.job_config.validation
        device = utils.device_type
        rows = settings.local_batch_size
        ranks = self.dataset.dp_world_size
        steps = build_loader(self.dataset, batch_shape(rows * ranks, rows, ranks), settings.dataloader)
        losses = []
        targets = 0
        model.eval()
        with closing(Microbatches(steps, validates=True)) as batches:
            for batch, labels in islice(batches, None if settings.steps == -1 else settings.steps):
                self.metrics.ntokens_since_last_log += labels.numel()
                targets += int((labels != IGNORE_INDEX).sum())
                inputs = {key: value.to(device) for key, value in batch.items()}
                with self.context(), self.amp:
                    losses.append(self.loss_fn(model(inputs.pop("input"), **inputs), labels.to(device)))
        model.train()
        if not losses:
            raise UserError(f"validation.dataset is {settings.dataset!r}, which holds no target.")
        total = dist_sum(torch.stack(losses).double().sum(), self.mesh)
        self.metrics.log_validation(total / dist_sum(torch.tensor(targets, device=device), self.mesh), step)


_REFUSED = {
    "pipeline_parallel_degree": "torchtitan hands a batch's seq_lens and positions to the first stage only",
    "context_parallel_degree": "torchtitan replaces the positions when it splits a row",
}


def register() -> None:
    """Replaces the `llama3` spec. torchtitan's other models are refused, as they would ignore [packing]."""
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
    """The trainer calls this before the spec's other functions, so it also refuses unsupported jobs."""
    for key, reason in _REFUSED.items():
        if (degree := getattr(job_config.parallelism, key)) > 1:
            raise UserError(
                f"parallelism.{key} is {degree}, but {reason}, so packed documents would not be kept apart. "
                "Set it to 1, or use torchtitan 0.5: see docs/recipes/scale.md."
            )
    return choose_tokenizer(_config(job_config), Start(), verbatim=True)[1]


def build_dataloader(
    dp_world_size: int, dp_rank: int, tokenizer: HuggingFaceTokenizer, job_config: Any
) -> Microbatches:
    config = _config(job_config)
    data, _ = _open(config, tokenizer, dp_world_size)
    rows = config.training.local_batch_size
    global_rows = config.training.global_batch_size
    if global_rows == -1:
        global_rows = rows * dp_world_size
    if global_rows % (rows * dp_world_size):
        raise UserError(
            f"training.global_batch_size is {global_rows}; torchtitan needs a multiple of "
            f"training.local_batch_size ({rows}) times the data-parallel ranks ({dp_world_size})."
        )
    batch = batch_shape(global_rows, rows, dp_world_size)
    dataset = HuggingFaceTextDataset.of(data, dp_rank, dp_world_size)
    return Microbatches(build_loader(dataset, batch, job_config.training.dataloader))


def build_validator(
    job_config: Any, dp_world_size: int, dp_rank: int, tokenizer: HuggingFaceTokenizer, **trainer_parts: Any
) -> PackedValidator:
    config = _config(job_config)
    config = replace(config, validation=replace(config.validation, enable=True))
    _, [data] = _open(config, tokenizer, dp_world_size)
    return PackedValidator(
        job_config, HuggingFaceTextDataset.of(data, dp_rank, dp_world_size), **trainer_parts
    )


def _open(
    config: JobConfig, tokenizer: HuggingFaceTokenizer, dp_world_size: int
) -> tuple[OpenData, list[OpenData]]:
    """The training data and the validation set, kept apart as in our own trainer."""
    [request] = stage_requests(config)
    settings = request.data_settings(config)
    vocab_size = config.model.overrides["vocab_size"]
    opener = opener_of_ranks(dp_world_size)
    sources = opener.open(settings.mix)
    sets = {}
    if config.validation.enable:
        sets = open_sets(config, opener)
        sources = keep_apart(sources, sets, [], sets_key(config))
    refuse_idle_settings([*sources, *sets.values()])
    validation = [
        own.with_sources([sets[name]], tokenizer, vocab_size)
        for name, own in validation_plan(config, sets).sets.items()
    ]
    return settings.with_sources(sources, tokenizer, vocab_size), validation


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
        "'llama3'. Use that, or torchtitan 0.5: see docs/recipes/scale.md."
    )
