"""Begins a stage: opens its loader, and updates what the checkpoints record.

At a stage's start, each source goes on where it was, under the new mix and row length.
"""

import threading
from concurrent.futures import Future, wait
from dataclasses import replace

import torch

from torchtitan_packing.config.sections import DataLoader
from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.state import LoaderState
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.distributed.ranks import Ranks
from torchtitan_packing.training.distributed.stopping import StopRequest
from torchtitan_packing.training.generation import chat_template, find_generation_defaults
from torchtitan_packing.training.plan import Plan, StagePlan
from torchtitan_packing.training.plan.data import TrainingData
from torchtitan_packing.training.plan.values import BatchShape

_POLL_SECONDS = 1.0


def build_loader(dataset: HuggingFaceTextDataset, batch: BatchShape, settings: DataLoader) -> StepLoader:
    return StepLoader(
        dataset,
        batch.rows,
        batch.micro_batches,
        global_rows=batch.global_rows,
        num_workers=settings.num_workers,
        prefetch=settings.prefetch_factor or 2,
        pin_memory=settings.pin_memory and torch.cuda.is_available(),
    )


def open_stage(
    stage: StagePlan,
    data: TrainingData,
    saved: LoaderState | None,
    settings: DataLoader,
    ranks: Ranks,
    dp_rank: int,
) -> StepLoader:
    """One rank's batches in `stage`. `saved` is the place of all ranks, in this stage or the one before."""
    with ranks.together():
        opened, state = data.going_on(stage.data, saved)
        dataset = HuggingFaceTextDataset.of(opened, dp_rank, stage.batch.dp_size, state)
        return build_loader(dataset, stage.batch, settings)


def prepare_unless_stopped(loader: StepLoader, ranks: Ranks, stop: StopRequest) -> bool:
    """Tokenizing can take hours, and a job that is told to stop has steps to save. It then returns False."""
    prepared: Future[None] = Future()

    def prepare() -> None:
        try:
            loader.prepare()
            prepared.set_result(None)
        except BaseException as error:
            prepared.set_exception(error)

    threading.Thread(target=prepare, daemon=True).start()  # The process does not wait for it at its exit.
    is_done = False
    while not is_done:
        with ranks.together():
            for finished in wait([prepared], _POLL_SECONDS).done:
                finished.result()
        if any(ranks.gather(stop.is_set())):
            return False
        is_done = all(ranks.gather(prepared.done() and not prepared.exception()))
    return True


def state_in_stage(
    state: RunState, plan: Plan, stage: StagePlan, data: OpenData, spec: ModelSpec, ranks: Ranks
) -> RunState:
    """The state that checkpoints record during `stage`, with what an export must know of its data."""
    defaults = state.generation_defaults
    if plan.checkpoint.enable:
        earlier = defaults
        defaults = ranks.from_first(lambda: find_generation_defaults(data, plan.base_model, earlier))
    return replace(
        state,
        global_batch_size=stage.batch.global_rows,
        context_length=max(state.context_length or 0, stage.data.seq_len),
        chat_template=chat_template(stage.data.mix, data.tokenizer),
        generation_defaults=defaults,
        data=None,
    )
