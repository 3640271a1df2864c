"""Planned stages. Each does what a restart with its settings and a raised `training.data_stage` would do.

A plan describes the stage in force, and its `training.stages` lists those that are still to come.
"""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.order.sources import listing_once
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.distributed.mesh import Mesh, check_row_length
from torchtitan_packing.training.distributed.ranks import Ranks
from torchtitan_packing.training.export import with_generation_defaults
from torchtitan_packing.training.plan import Plan, batch_shape, build_loader, chat_template, check_seq_len

logger = logging.getLogger(__name__)


def next_start(plan: Plan) -> int | None:
    """The first step of the next planned stage."""
    return plan.training.stages[0].start_step if plan.training.stages else None


def plan_at(plan: Plan, step: int) -> Plan:
    """The plan of the stage that trains `step`."""
    if (staged := plan.at_step(step)) is plan:
        return plan
    training = staged.training
    with _naming_stage(step):
        check_seq_len(plan.spec, "training", training.seq_len)
        batch = batch_shape(training, plan.batch.dp_size)
    data = replace(plan.training_data, mix=training.mix, seq_len=training.seq_len, stage=training.data_stage)
    return replace(staged, batch=batch, training_data=data, opened_data=None)


def later_plans(plan: Plan) -> dict[int, Plan]:
    """The plan of each later stage that the run reaches, by its first step."""
    starts = (stage.start_step for stage in plan.training.stages)
    return {step: plan_at(plan, step) for step in starts if step <= plan.training.steps}


@contextmanager
def _naming_stage(step: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(f"In the stage of training.stages that trains step {step}: {error}") from None


def _open_loader(plan: Plan, mesh: Mesh, saved: dict[str, Any] | None = None) -> StepLoader:
    dataset = plan.training_data.open(plan.tokenizer, plan.spec.vocab_size, mesh.dp_rank, mesh.dp_size, saved)
    return build_loader(dataset, plan.batch.rows, plan.batch.micro_batches, plan.training.dataloader)


def check_later_stages(plan: Plan, ranks: Ranks, mesh: Mesh) -> None:
    """Lists, tokenizes and indexes their data now, so that no mistake in the config ends the run halfway."""
    loaders = {}
    with ranks.together(), listing_once(ranks.from_first):
        for step, later in later_plans(plan).items():
            with _naming_stage(step):
                check_row_length(later.training.seq_len, mesh)
                loaders[step] = _open_loader(later, mesh)
    for step in list(loaders):
        with ranks.together(), _naming_stage(step), closing(loaders.pop(step)) as loader:
            loader.prepare()


def begin_stage(plan: Plan, ranks: Ranks, mesh: Mesh, state: RunState) -> tuple[StepLoader, RunState]:
    """Opens the loader of `plan`'s stage, and returns it with the state that checkpoints record from now on.

    `state.data` is the place of all ranks in the stage before.
    """
    with ranks.together(), listing_once(ranks.from_first):
        loader = _open_loader(plan, mesh, state.data)
    with ranks.together():
        loader.prepare()
    rows, seq_len = plan.batch.global_rows, plan.training.seq_len
    logger.info(
        "A planned stage begins at step %d, with %d rows of %d tokens.", state.step + 1, rows, seq_len
    )
    state = with_generation_defaults(state, plan, loader.dataset.plan, ranks)
    is_declared = state.context_length in (plan.spec.context_length, plan.spec.max_seq_len)
    return loader, replace(
        state,
        global_batch_size=rows,
        context_length=state.context_length if is_declared else seq_len,
        chat_template=chat_template(plan, plan.tokenizer),
        data=None,
    )
