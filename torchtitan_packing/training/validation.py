"""The validation loss: the mean over each set's targets. Every validation reads a set from its start.

Each target counts once, whatever its weight, and the sets' rows share no prefixes.
"""

import math
from collections.abc import Mapping
from contextlib import closing
from itertools import chain, count, takewhile
from typing import Any, NamedTuple

import torch
from torch import nn

from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.model.spec import evaluating
from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.training.distributed.batch_stats import BatchSource, reduce_by_name
from torchtitan_packing.training.distributed.mesh import check_row_length
from torchtitan_packing.training.distributed.ranks import SharedError
from torchtitan_packing.training.distributed.stopping import StopRequest
from torchtitan_packing.training.forward import LossFunction
from torchtitan_packing.training.plan.values import BatchShape, ValidationPlan
from torchtitan_packing.training.stages import build_loader


class _Sums(NamedTuple):
    loss: float
    targets: float
    text_bytes: float

    def figures(self) -> dict[str, Any]:
        return {
            "loss": self.loss / self.targets,
            "targets": int(self.targets),
            "bits_per_byte": self.loss / math.log(2) / self.text_bytes if self.text_bytes else None,
        }


class Validator:
    """Owns the validation sets."""

    def __init__(
        self, settings: ValidationPlan, sets: Mapping[str, OpenData], batch_source: BatchSource
    ) -> None:
        self.settings = settings
        self.batch_source = batch_source
        mesh = batch_source.mesh
        check_row_length(settings.seq_len, mesh.cp_size, "validation.seq_len")
        self.batch = BatchShape(settings.rows * mesh.dp_size, settings.rows, 1, mesh.dp_size)
        self.most_rows = settings.most_rows(mesh.dp_size)
        self.sets = {
            name: HuggingFaceTextDataset.of(data, mesh.dp_rank, mesh.dp_size) for name, data in sets.items()
        }

    def prepare(self) -> None:
        """Tokenizes the sets in global order, so that no validation waits for the slowest machine to do so."""
        for dataset in self.sets.values():
            with closing(build_loader(dataset, self.batch, self.settings.dataloader)) as loader:
                loader.prepare()

    def is_due(self, step: int) -> bool:
        return step == 1 or step % self.settings.freq == 0

    def score(self, model: nn.Module, loss_of: LossFunction, stop: StopRequest) -> dict[str, Any] | None:
        """Returns the figures of a validation line, or None if the job is told to stop and must save first."""
        sums = {}
        with torch.no_grad(), evaluating(model):
            for name, dataset in self.sets.items():
                if (own := self._score_set(dataset, loss_of, stop)) is None:
                    return None
                if own.targets == 0:
                    raise SharedError(f"{self.settings.key} has {name!r}, which holds no target.")
                sums[name] = own
        overall = _Sums(*map(sum, zip(*sums.values()))).figures()
        return {
            "val_loss": overall["loss"],
            "val_targets": overall["targets"],
            "sets": {name: own.figures() for name, own in sums.items()},
        }

    def _score_set(
        self, dataset: HuggingFaceTextDataset, loss_of: LossFunction, stop: StopRequest
    ) -> _Sums | None:
        mesh = self.batch_source.mesh
        batch_size = self.settings.rows
        batch = self.batch
        loss = torch.zeros((), dtype=torch.float64, device=mesh.device)
        targets = text_bytes = 0
        with closing(build_loader(dataset, batch, self.settings.dataloader)) as loader:
            for first in takewhile(lambda row: row < self.most_rows, count(0, batch.global_rows)):
                step, stats = self.batch_source.draw(loader, 1, stop.is_set())
                if stats.stop:
                    return None
                if not stats.has_data:
                    break
                # Rows go to the ranks in turn. Those past the limit keep their place, and lose their targets.
                kept = sum(
                    first + mesh.dp_rank + i * mesh.dp_size < self.most_rows for i in range(batch_size)
                )
                [(input_dict, labels)] = step.batches
                input_dict.pop("loss_weights", None)
                labels[kept:] = IGNORE_INDEX
                loss += loss_of(input_dict, labels).total
                if mesh.cp_rank == 0:  # The other ranks of its group hold the same rows.
                    for piece in chain.from_iterable(step.rows[:kept]):
                        targets += piece.targets
                        text_bytes += piece.target_bytes(dataset.data.tokenizer)
        own = {"loss": loss, "targets": loss.new_tensor(targets), "bytes": loss.new_tensor(text_bytes)}
        [totals] = reduce_by_name(own)
        return _Sums(*(totals[name].item() for name in own))
