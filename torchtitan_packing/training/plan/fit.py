"""Makes a run fit its GPU with the two unset keys that do not change its result.

The choice is not among the values that a resume keeps, because the next start may have other cards or ranks.
Trees and longer rows for them are kept, so the first start takes them only if those two keys can make them fit.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.model.transformers import anatomy
from torchtitan_packing.model.transformers.module import PackedLM
from torchtitan_packing.training.plan.assemble import execution_of
from torchtitan_packing.training.plan.defaults import Derived, batch_shape
from torchtitan_packing.training.plan.forecast import DataFacts, TreeTrial
from torchtitan_packing.training.plan.peak import Footprint, Workload
from torchtitan_packing.training.plan.sharing import best_trial
from torchtitan_packing.training.plan.stages import stage_requests
from torchtitan_packing.training.plan.values import BatchShape, StagePlan

logger = logging.getLogger(__name__)

USABLE_SHARE = 0.9
"""Of a card's memory, for live tensors. The rest goes to CUDA, NCCL, fragmentation and the estimate's error."""

_MODE = "activation_checkpoint.mode"
_ROWS = "training.local_batch_size"
FITTED_KEYS = (_MODE, _ROWS)


def fitted(derived: Derived, footprint: Footprint, card_bytes: int) -> Derived:
    """If the defaults do not fit, this recomputes every block, and then takes fewer rows at a time."""
    config = derived.config

    def peak(stage: StagePlan, batch: BatchShape) -> int:
        return footprint.peak(Workload(execution_of(config), batch, stage.data.seq_len, stage.has_trees))

    def fits(stage: StagePlan, batch: BatchShape) -> bool:
        return peak(stage, batch) <= USABLE_SHARE * card_bytes

    if not all(fits(stage, stage.batch) for stage in derived.stages if stage.steps):
        config = config.with_unset({_MODE: "full"})
    has_own_rows = {request.start_step for request in stage_requests(config) if request.local_batch_size}
    stages = []
    for stage in derived.stages:
        batch = stage.batch
        if stage.start_step not in has_own_rows:
            shapes = [batch, *with_fewer_rows(batch)]
            batch = next((shape for shape in shapes if fits(stage, shape)), shapes[-1])
        stages.append(replace(stage, batch=batch, peak_bytes=peak(stage, batch)))
    if stages[0].batch != derived.stages[0].batch:
        config = config.with_unset({_ROWS: stages[0].batch.rows})
    return replace(derived, config=config, stages=tuple(stages))


def fitted_if_possible(
    derived: Derived, spec: ModelSpec, card_bytes: int
) -> tuple[Derived, Footprint | None]:
    """A model of the user's own may not run on the meta device, and can be trained all the same."""
    try:
        footprint = Footprint(spec, execution_of(derived.config), derived.config.optimizer)
        _check_counts_what_runs(footprint.model)
        return fitted(derived, footprint, card_bytes), footprint
    except UserError as error:
        logger.info("The memory settings keep their defaults. %s", error)
        return derived, None


def trials_that_fit(
    facts: DataFacts, derive: Callable[[DataFacts], Derived], spec: ModelSpec, card_bytes: int
) -> Sequence[TreeTrial]:
    """Leaves out each trial that would be chosen and not fit. Without an estimate, rows get no longer."""
    trials = facts.tree_trials
    footprint = None
    while trials:
        derived = derive(replace(facts, tree_trials=trials))
        if not any(stage.has_trees for stage in derived.stages):
            break
        if footprint:
            derived = fitted(derived, footprint, card_bytes)
        else:
            derived, footprint = fitted_if_possible(derived, spec, card_bytes)
        if footprint is None:
            return trials[:1]
        peaks = [stage.peak_bytes or 0 for stage in derived.stages if stage.has_trees]
        if max(peaks) <= USABLE_SHARE * card_bytes:
            break
        trials = trials[: trials.index(best_trial(trials))]
    return trials


def _check_counts_what_runs(model: nn.Module) -> None:
    if isinstance(model, PackedLM) and (package := anatomy.fused_scan_package(anatomy.stack_of(model.lm))):
        raise UserError(f"The kernels of {package} need less memory than the meta device can count.")


def with_fewer_rows(batch: BatchShape) -> Iterator[BatchShape]:
    """The same step in ever smaller micro-batches."""
    while batch.rows > 1:
        batch = batch_shape(batch.global_rows, batch.rows - 1, batch.dp_size)
        yield batch
