"""The loss on held-out data: a mean over its targets, from the start of the set every time."""

from contextlib import closing
from itertools import count

import torch

from torchtitan_packing.config import JobConfig
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.build import build_loader, build_validation_dataset
from torchtitan_packing.training.distributed.context_parallel import check_row_length
from torchtitan_packing.training.distributed.ranks import SharedError
from torchtitan_packing.training.distributed.stopping import StopRequest
from torchtitan_packing.training.distributed.tally import BatchSource, sum_over_ranks
from torchtitan_packing.training.forward import LossFunction, evaluating


class Validator:
    def __init__(self, config: JobConfig, tokenizer: HuggingFaceTokenizer, batch_source: BatchSource) -> None:
        self.settings, self.batch_source = config.validation, batch_source
        check_row_length(self.settings.seq_len, batch_source.mesh, "validation.seq_len")
        try:
            self.dataset = build_validation_dataset(
                config, tokenizer, batch_source.mesh.dp_rank, batch_source.mesh.dp_size
            )
        except UserError as error:
            raise UserError(f"validation.dataset: {error}") from None

    def is_due(self, step: int) -> bool:
        return step == 1 or step % self.settings.freq == 0

    @torch.no_grad()
    def score(
        self, model: torch.nn.Module, loss_of: LossFunction, stop: StopRequest
    ) -> tuple[float, int] | None:
        """The loss and the number of targets. None if the job is told to stop: its save cannot wait."""
        settings = self.settings
        total, targets = torch.zeros(1, dtype=torch.float64, device=self.batch_source.ranks.device), 0
        loader = build_loader(self.dataset, settings.local_batch_size, 1, settings.dataloader)
        with closing(loader), evaluating(model):
            for _ in count() if settings.steps == -1 else range(settings.steps):
                step, tally = self.batch_source.draw(loader, 1, stop.is_set())
                if tally.stop:
                    return None
                if tally.rows == 0:
                    break
                total += loss_of(*step.batches[0]).total
                targets += tally.targets
        if targets == 0:
            raise SharedError(f"validation.dataset is {settings.dataset!r}, which holds no target.")
        return sum_over_ranks(total)[0] / targets, targets
