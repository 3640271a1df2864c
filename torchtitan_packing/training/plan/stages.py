"""What a config asks of each stage. The first stage, which `[training]` describes, is like any other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torchtitan_packing.config.sections import JobConfig, weights_key
from torchtitan_packing.data.open import DataSettings
from torchtitan_packing.data.packing.settings import SharePrefixes
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.errors import UserError


@dataclass(frozen=True)
class StageRequest:
    """A size is None while neither this stage nor an earlier one sets it."""

    start_step: int
    data_stage: int
    mix: tuple[SourceConfig, ...]
    has_weights: bool
    seq_len: int | None
    global_batch_size: int | None
    local_batch_size: int | None
    share_prefixes: SharePrefixes | None = None
    """None while no planned stage has set it."""

    @property
    def is_unweighted_mix(self) -> bool:
        """Whether the stage has several sources, and the config gives none of them a weight."""
        return len(self.mix) > 1 and not self.has_weights

    def data_settings(self, config: JobConfig) -> DataSettings:
        sharing = self.share_prefixes or config.packing.share_prefixes
        return DataSettings(
            mix=self.mix,
            seq_len=self.seq_len or config.training.seq_len,
            packing=replace(config.packing, share_prefixes=sharing),
            epochs=config.training.epochs,
            stage=self.data_stage,
            loss_reduction=config.training.loss_reduction,
            held_out=config.validation.fraction,
        )


def stage_requests(config: JobConfig) -> list[StageRequest]:
    training = config.training

    def if_given(name: str) -> int | None:
        return getattr(training, name) if f"training.{name}" in config.given else None

    only_source = SourceConfig(
        dataset=training.dataset, dataset_path=training.dataset_path, **vars(config.data)
    )
    request = StageRequest(
        start_step=1,
        data_stage=training.data_stage,
        mix=training.mix or (only_source,),
        has_weights=weights_key(1) in config.given,
        seq_len=if_given("seq_len"),
        global_batch_size=None if training.global_batch_size == -1 else training.global_batch_size,
        local_batch_size=if_given("local_batch_size"),
    )
    requests = [request]
    for stage in training.stages:
        changes = {key: value for key, value in vars(stage).items() if value}
        if stage.mix:
            changes["has_weights"] = weights_key(stage.start_step) in config.given
        request = replace(request, data_stage=request.data_stage + 1, **changes)
        requests.append(request)
    return requests


def from_step(requests: list[StageRequest], step: int) -> list[StageRequest]:
    """The stage that trains `step`, and the later ones."""
    begun = sum(request.start_step <= step for request in requests)
    return requests[max(begun - 1, 0) :]


@contextmanager
def naming_stage(start_step: int) -> Iterator[None]:
    """Adds to an error which of the planned stages it concerns."""
    try:
        yield
    except UserError as error:
        if start_step == 1:
            raise
        raise type(error)(f"In the stage of training.stages that trains step {start_step}: {error}") from None
