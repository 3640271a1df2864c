"""The plan of a run. The trainer and every command start here, and no other part reads the config.

1. Find the start: the run's checkpoint, or the weights that it begins with.
2. Make every check that is cheap. That includes listing the data.
3. Measure the data, which may take hours.
4. Derive the unset keys. On a GPU, some of them follow from an estimate of the memory.

The trainer builds what the plan says, and only then takes a folder in a bucket over.

A `Plan` is plain data. The tokenizer, the model's spec and the open sources come beside it, as `Inputs`.
"""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

import torch

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.dataset import tokenizer_of_stores
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.storage import is_url, locked
from torchtitan_packing.training.checkpoint.folder import checkpoints, saved_states
from torchtitan_packing.training.distributed.ranks import ALONE, Ranks
from torchtitan_packing.training.plan import checks, finished, table
from torchtitan_packing.training.plan.assemble import assemble, execution_of
from torchtitan_packing.training.plan.data import TrainingData, open_data, open_sets_alone, with_held_out_sets
from torchtitan_packing.training.plan.defaults import ModelFacts, derive, with_job_defaults
from torchtitan_packing.training.plan.fit import fitted_if_possible, trials_that_fit
from torchtitan_packing.training.plan.forecast import DataFacts
from torchtitan_packing.training.plan.kept import Kept, with_kept_values
from torchtitan_packing.training.plan.measure import Derive, measure_data
from torchtitan_packing.training.plan.model import ChosenModel, choose_model
from torchtitan_packing.training.plan.peak import Footprint
from torchtitan_packing.training.plan.split_sources import SPLIT_SOURCES
from torchtitan_packing.training.plan.start import preview_start, training_start, weights_start
from torchtitan_packing.training.plan.tokenizer import check_exported_ids
from torchtitan_packing.training.plan.values import Plan, StagePlan, Start
from torchtitan_packing.training.reporting.metric_files import is_validated

__all__ = ["Inputs", "Plan", "StagePlan", "plan_preview", "plan_training", "plan_weights"]

Reading = Literal["all", "as needed", "listing"]
"""What a plan reads: every source's size, the sizes that unset keys need, or only the lists of files."""


@dataclass(frozen=True)
class Inputs:
    """What planning has opened, so that the run does not open it a second time."""

    tokenizer: HuggingFaceTokenizer
    spec: ModelSpec
    data: TrainingData | None = None
    """None if there is nothing to train or to validate, and for a plan of the weights alone."""

    validation: dict[str, OpenData] = field(default_factory=dict)
    footprint: Footprint | None = None
    """What the plan's estimate of a GPU's memory came from, if it has one."""

    saved_steps: tuple[int, ...] = ()
    """The checkpoints that a training run had when its planning began. Another job may add to them."""

    def listed(self, stage: StagePlan) -> OpenData:
        """A stage's data with all its files, as if no stage had come before."""
        assert self.data
        return self.data.listed(stage.data)


@contextmanager
def plan_training(config: JobConfig, ranks: Ranks) -> Iterator[tuple[Plan, Inputs]]:
    """Plans a training run, and keeps other jobs out of its local folders until the block ends."""
    config = with_job_defaults(config)
    folders = [config.dump.folder]
    if config.checkpoint.enable and not config.checkpoint.load_only:
        # Jobs with two dump folders can still name one checkpoint folder.
        folders.append(config.checkpoint_folder.resolve())
    with ExitStack() as stack:
        # A local lock harms no other job, so it comes first. A claim in a bucket does, so `take_over` comes last.
        ranks.from_first(lambda: _lock(folders, stack))
        saved_steps = ranks.from_first(lambda: tuple(checkpoints(config.checkpoint_folder)))
        plan, inputs = _plan_training(config, ranks)
        yield plan, replace(inputs, saved_steps=saved_steps)


def plan_preview(
    config: JobConfig,
    dp_size: int = 1,
    *,
    step: int | None = None,
    reading: Reading = "all",
    card_bytes: int | None = None,
) -> tuple[Plan, Inputs]:
    """The trainer's plan from the run's beginning, or from the last checkpoint before `step`.

    `card_bytes` is the memory of the GPU that the run is planned for.
    """
    config = with_job_defaults(config)
    start = preview_start(config, step)
    config, kept = with_kept_values(config, start.state)
    if not start.parts:
        kept = replace(kept, step=0)
    model = choose_model(config, start)
    derive_from = _deriving(config, kept, model, dp_size)
    plan, inputs = _plan_data(config, start, model, derive_from, ALONE, reading, card_bytes, is_preview=True)
    table.log_run(plan, model.spec, model.tokenizer.vocab_size, config.given)
    return plan, inputs


def plan_weights(
    config: JobConfig, step: int | Literal["best"] | None, ranks: Ranks = ALONE, *, evaluates: bool = False
) -> tuple[Plan, Inputs]:
    """The plan of the model that the run saved at `step`, by default its newest. It needs no training data.

    A command that `evaluates` gets the validation sets, and takes the run's initial weights for step 0.
    """
    with ranks.together():
        start = weights_start(config, step, ranks, or_initial=evaluates)
    with ranks.together():
        state = start.state
        if not start.is_own and (saved := saved_states(config.checkpoint_folder)):
            _, state = saved[max(saved)]  # Step 0 is scored as the run's later steps are.
        config, kept = with_kept_values(config, state)
        model = choose_model(config, start, as_trained=True, reads_data=evaluates)
        derived = derive(config, kept, _facts_of(model), DataFacts(), dp_size=1)
    sets = {}
    if evaluates:
        with ranks.together():
            checks.check_seq_len(model.spec, "validation", derived.config.validation.seq_len)
            sets = open_sets_alone(derived, state, model.tokenizer, model.spec.vocab_size, ranks.from_first)
    plan = assemble(start, model, derived, sets)
    table.log_weights(plan, model.spec, model.tokenizer.vocab_size)
    return plan, _inputs(plan, model, None, sets)


def _plan_training(config: JobConfig, ranks: Ranks) -> tuple[Plan, Inputs]:
    with ranks.together():
        start = training_start(config, ranks)
    if start.state.seed is None:
        seed = ranks.from_first(lambda: secrets.randbits(31))
        start = replace(start, state=replace(start.state, seed=seed))
    config, kept = with_kept_values(config, start.state)
    dp_size = max(ranks.size // config.parallelism.context_parallel_degree, 1)
    with ranks.together():
        checks.check_keep_best(config)
        model = choose_model(config, start)
        checks.check_machine(model.spec, execution_of(config), ranks)
        derive_from = _deriving(config, kept, model, dp_size)

    def lacks_last_validation() -> bool:
        folder = config.dump.folder
        if not config.validation.enable or is_validated(folder, start.state.step):
            return False
        # In a bucket, no lock shows whether a job with more steps still runs, and validating would take it over.
        return not (is_url(folder) and finished.lowers_steps(config))

    draft = derive_from(DataFacts())
    if finished.is_at_last_step(config, start, draft):
        plan = assemble(start, model, draft, {}, is_finished=True)
        inputs = Inputs(model.tokenizer, model.spec)
    else:
        plan, inputs = _plan_data(config, start, model, derive_from, ranks, "all", _smallest_card(ranks))
    table.log_run(plan, model.spec, model.tokenizer.vocab_size, config.given)
    if plan.is_finished:
        ranks.from_first(lambda: finished.report_finished(plan, config.given))
        if not ranks.from_first(lacks_last_validation):
            return plan, Inputs(model.tokenizer, model.spec)
        if inputs.data is None:
            return _plan_data(config, start, model, derive_from, ranks, "listing")
    return plan, inputs


def _plan_data(
    config: JobConfig,
    start: Start,
    model: ChosenModel,
    derive_from: Derive,
    ranks: Ranks,
    reading: Reading,
    card_bytes: int | None = None,
    is_preview: bool = False,
) -> tuple[Plan, Inputs]:
    """Steps 2 to 4. Each `together` block ends before the next begins, so no rank waits for one that failed."""
    spec = model.spec
    with ranks.together():
        draft = derive_from(DataFacts())
        checks.check_stages_begin(config)
        checks.check_row_lengths(draft, spec)
        data, sets = open_data(config, draft, start, model.tokenizer, spec.vocab_size, ranks.from_first)
        data = replace(data, is_preview=is_preview)
        facts = data.saved_facts()
        checks.check_trees_go_on(draft, facts)
        # A token store that joins a run can bring another reading of the tokenizer's files.
        keeps_saved_ids = start.checkpoint and data.tokenizer.identity == model.tokenizer.identity
        model = model.with_tokenizer(data.tokenizer)
    if not (is_preview or keeps_saved_ids):
        ranks.from_first(lambda: check_exported_ids(data.tokenizer, spec, data.sources.values()))
    if reading != "listing":
        fitting = None
        if card_bytes:
            fitting = partial(trials_that_fit, derive=derive_from, spec=spec, card_bytes=card_bytes)
        with ranks.together():
            data, facts = measure_data(data, derive_from, ranks.from_first, reading == "all", fitting)
    with ranks.together():
        derived = derive_from(facts)
        if reading != "listing":
            checks.check_row_lengths(derived, spec)
            checks.check_length(derived)
        is_finished = not is_preview and finished.is_complete(config, start, data, derived)
    if config.validation.enable:  # This comes after tokenizing, so that it can read the cache.
        with ranks.together():
            sets = with_held_out_sets(data, derived, sets, ranks.from_first)
    footprint = None
    if card_bytes and not is_finished:  # Every rank comes to the same result, in the same time.
        derived, footprint = fitted_if_possible(derived, spec, card_bytes)
    plan = assemble(start, model, derived, sets, is_finished)
    if data.split:
        stored = tuple(SPLIT_SOURCES.dump_python(data.split.remembered, mode="json"))
        plan = replace(plan, state=replace(plan.state, split_sources=stored))
    return plan, replace(_inputs(plan, model, data, sets), footprint=footprint)


def _smallest_card(ranks: Ranks) -> int | None:
    if ranks.device.type != "cuda":
        return None
    return min(ranks.gather(torch.cuda.get_device_properties(ranks.device).total_memory))


def _deriving(config: JobConfig, kept: Kept, model: ChosenModel, dp_size: int) -> Derive:
    facts = _facts_of(model)
    checks.check_trees_asked_for(config, kept.step, facts.why_no_trees)
    return partial(derive, config, kept, facts, dp_size=dp_size)


def _facts_of(model: ChosenModel) -> ModelFacts:
    spec = model.spec
    has_lora = bool(getattr(spec, "lora", None))
    return ModelFacts(
        spec.max_seq_len,
        has_lora,
        cache(spec.why_no_trees),
        cache(spec.merges_exactly),
        cache(spec.longest_exact_merge),
    )


def _inputs(plan: Plan, model: ChosenModel, data: TrainingData | None, sets: dict[str, Source]) -> Inputs:
    validation = {}
    for name, settings in plan.validation.sets.items():
        tokenizer = tokenizer_of_stores(model.tokenizer, [sets[name]])
        validation[name] = settings.with_sources([sets[name]], tokenizer, model.spec.vocab_size)
    return Inputs(model.tokenizer, model.spec, data, validation)


def _lock(folders: list[Path], stack: ExitStack) -> None:
    dump, *others = folders
    locks = {dump: dump / ".lock"} | {folder: folder.parent / f".{folder.name}.lock" for folder in others}
    for folder, lock in locks.items():
        if not is_url(folder):
            stack.enter_context(locked(lock, folder, "give this job its own job.dump_folder"))
