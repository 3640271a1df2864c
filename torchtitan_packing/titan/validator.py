"""Validation on packed rows in torchtitan 0.2.2. Its own validator would build its own, unpacked loader."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.components.validate import BaseValidator
from torchtitan.distributed.utils import dist_sum
from torchtitan.tools import utils

from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.errors import UserError
from torchtitan_packing.titan.microbatches import Microbatches
from torchtitan_packing.training.build import build_loader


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
        self.dataset, self.loss_fn, self.metrics = dataset, loss_fn, metrics_processor
        self.context, self.amp = validation_context, maybe_enable_amp
        self.mesh = parallel_dims.get_optional_mesh("batch")

    @torch.no_grad()
    def validate(self, model_parts: list[nn.Module], step: int) -> None:
        (model,), settings, device = model_parts, self.job_config.validation, utils.device_type
        steps = build_loader(self.dataset, settings.local_batch_size, 1, settings.dataloader)
        losses, targets = [], 0
        model.eval()
        with closing(Microbatches(steps)) as batches:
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
