"""The training loop."""

import gc
import logging
import math
import random
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from itertools import count, repeat
from typing import Any

import torch

from torchtitan_packing.data.loader import Step
from torchtitan_packing.data.order.state import LoaderState
from torchtitan_packing.training import spikes
from torchtitan_packing.training.checkpoint.folder import RunState
from torchtitan_packing.training.distributed.batch_stats import BatchStats
from torchtitan_packing.training.distributed.parallelize import clip_gradients, sum_over_replicas
from torchtitan_packing.training.distributed.ranks import (
    PATIENCE,
    PATIENCE_AT_START,
    Ranks,
    SharedError,
    set_model_timeout,
)
from torchtitan_packing.training.distributed.stopping import StopRequest
from torchtitan_packing.training.forward import LossSums
from torchtitan_packing.training.job import Parts, set_up
from torchtitan_packing.training.memory import explaining_memory
from torchtitan_packing.training.plan import Inputs, Plan, StagePlan
from torchtitan_packing.training.plan.data import TrainingData
from torchtitan_packing.training.reporting.metric_files import is_validated
from torchtitan_packing.training.reporting.profiling import profiling
from torchtitan_packing.training.saving import Progress, is_new_best, save, save_after
from torchtitan_packing.training.stages import open_stage, prepare_unless_stopped, state_in_stage
from torchtitan_packing.training.validation import Validator

logger = logging.getLogger(__name__)


def train(plan: Plan, inputs: Inputs, ranks: Ranks, stop: StopRequest) -> bool:
    """Returns whether the run is complete, which it is not if any rank was told to stop."""
    if inputs.data is None:  # The run is complete, and its last step is validated.
        _log_weights(plan, plan.state.step)
        return True
    with ExitStack() as stack:
        with explaining_memory(plan, plan.stages[0], inputs.spec.attn_type):
            parts = set_up(plan, inputs, ranks, stack)
        stop.defer()
        trainer = Trainer(plan, inputs.data, ranks, parts, stop)
        stack.callback(lambda: trainer.parts.loader.close())  # Each stage has a loader of its own.
        trainer.run()
    return not trainer.was_stopped


def _log_weights(plan: Plan, step: int) -> None:
    folder = plan.job.dump_folder
    output = f"{folder.rstrip('/')}/hf"
    command = shlex.join(["torchtitan-packing", "export", "--job.dump_folder", folder, "--output", output])
    place = f"{plan.checkpoint_folder}/step-{step}"
    logger.info("The weights are in %s. To export them:\n  %s", place, command)


def _seed_dropout(seed: int | None, step: int, rank: int) -> None:
    """Seeds each rank and step separately, so a resumed run draws the same numbers with no state saved."""
    torch.manual_seed(random.Random(f"{seed}/{step}/{rank}").getrandbits(63))


class Trainer:
    """Owns the run's progress: it steps, reports, validates and saves."""

    def __init__(self, plan: Plan, data: TrainingData, ranks: Ranks, parts: Parts, stop: StopRequest) -> None:
        self.plan = plan
        self.data = data
        self.ranks = ranks
        self.parts = parts
        self.stop = stop
        self.state = replace(parts.state, computed_in=plan.execution.compute_dtype(ranks.device.type))
        """What the next step builds on. At a stage's start it is that stage's already."""

        self.progress = Progress(self.state, parts.loader, parts.loader.state_dict())
        self.was_stopped = False
        self.last_step = plan.step_limit
        """The step with which the run is complete, once that is certain."""

        self._unreported: dict[str, Any] | None = None
        """The last step's figures, unless they have been reported."""

        self._regular_step = self.state.step if plan.start.is_own else 0
        """The last step that was saved, and not only for being the best so far. 0 if there is none."""
        if plan.start.is_own and self.state.best_after is not None:
            self._regular_step = self.state.best_after

        self._is_updating = False
        """Whether the weights have begun to change, and `progress` does not describe them yet."""

    def run(self) -> None:
        try:
            self._run()
        except BaseException as error:
            if not self._is_updating:
                save_after(error, self.parts, self.progress, self._is_at_last_step())
            raise

    def _run(self) -> None:
        plan = self.plan
        stage, *later = plan.stages
        validator = self.parts.validator
        if validator and plan.start.is_own and validator.is_due(self.state.step):
            with explaining_memory(plan, stage, self.parts.spec.attn_type):
                self._validate_once()  # The last job may have ended in the middle of it.
        with profiling(plan.profiling, plan.dump.local, self.ranks, self.state.step) as after_step:
            ending = self._run_stage(stage, later[0].start_step if later else None, after_step)
            while ending is None:
                stage = later.pop(0)
                ending = self._begin_stage(stage)
                if ending is None:
                    ending = self._run_stage(stage, later[0].start_step if later else None, after_step)
        parts = self.parts
        self._report_step()
        with explaining_memory(plan, stage, parts.spec.attn_type):
            if not self.was_stopped and not self._validate_once():
                self.was_stopped = True
                ending = (
                    f"Told to stop before step {self.state.step} was validated. The same command does that."
                )
            self._save()
        if parts.saver:
            parts.saver.wait()
        self.ranks.raise_first(parts.reporter.error)
        parts.reporter.report_data(parts.batch_source.counts(parts.loader))
        if parts.saver and self.state.step:
            logger.info("%s", ending)
            _log_weights(plan, self.state.step)
        else:
            advice = "" if plan.checkpoint.enable else " Set checkpoint.enable to keep them."
            logger.info("%s No weights were saved.%s", ending, advice)
        has_run_out = self.last_step != plan.step_limit
        if has_run_out and later and later[0].start_step <= plan.steps:
            raise SharedError(
                f"The streamed data ended sooner than was estimated, before the stage at step "
                f"{later[0].start_step}. To go on, start that stage at step {self.state.step + 1}."
            )

    def _run_stage(
        self, stage: StagePlan, next_start: int | None, after_step: Callable[[int], None]
    ) -> str | None:
        """Trains until the next stage starts, and then returns None. Otherwise it says why the run ends."""
        first = self.state.step + 1
        limit = self.plan.step_limit
        with explaining_memory(self.plan, stage, self.parts.spec.attn_type):
            # Steps that were counted from a stream are an estimate, so such a run goes on while it has data.
            for step in count(first) if limit is None else range(first, limit + 1):
                if step == next_start and not self._is_told_to_stop():
                    return None
                if ending := self._take_step(step):
                    return ending
                after_step(step)
                if step == first:
                    self._set_timeouts(self.plan.comm.train_timeout_seconds, PATIENCE)
        return f"Training is complete at step {self.state.step}."

    def _take_step(self, step: int) -> str | None:
        """Draws a batch and trains on it. If the run must end instead, this says why."""
        parts = self.parts
        started = time.perf_counter()
        error = parts.reporter.error or (parts.saver.failure() if parts.saver else None)
        data, stats = parts.batch_source.draw(
            parts.loader, len(parts.reporter.sources), self.stop.is_set(), error
        )
        if stats.stop:
            return self._note_stop()
        if stats.has_data:
            self._advance(step, data, stats, started)
            self._after_step(step)
            return None
        if self.state.steps_follow_data:
            self.last_step = step - 1
            derived = (self.state.derived or {}) | {"training.steps": step - 1}
            self.progress = replace(self.progress, state=replace(self.progress.state, derived=derived))
        if self.plan.step_limit is None:
            return f"Training is complete at step {step - 1}."
        return f"The data ended after step {step - 1}."

    def _is_told_to_stop(self) -> bool:
        return any(self.ranks.gather(self.stop.is_set()))

    def _note_stop(self) -> str:
        self.was_stopped = True
        return f"Told to stop after step {self.state.step}."

    def _begin_stage(self, stage: StagePlan) -> str | None:
        """If the run must end instead, this says why."""
        parts = self.parts
        ranks = self.ranks
        self._report_step()
        parts.reporter.report_data(parts.batch_source.counts(parts.loader))
        # Another machine may have to tokenize, and a new shape may have to be compiled.
        self._set_timeouts(self.plan.comm.init_timeout_seconds, PATIENCE_AT_START)
        on_first_rank = parts.batch_source.whole_state(parts.loader, self.progress.data_state)
        saved = LoaderState.from_dict(ranks.from_first(lambda: on_first_rank))
        parts.loader.close()

        dp_rank = parts.batch_source.mesh.dp_rank
        loader = open_stage(stage, self.data, saved, self.plan.step.dataloader, ranks, dp_rank)
        if not prepare_unless_stopped(loader, ranks, self.stop):
            return self._note_stop()
        self.parts = replace(parts, loader=loader)
        self.state = state_in_stage(self.state, self.plan, stage, loader.dataset.data, parts.spec, ranks)
        rows = stage.batch.global_rows
        seq_len = stage.data.seq_len
        logger.info(
            "A planned stage begins at step %d, with %d rows of %d tokens.", stage.start_step, rows, seq_len
        )
        parts.reporter.begin_stage(rows, seq_len, loader.dataset.source_names)
        return None

    def _train_step(
        self, step: int, data: Step, stats: BatchStats, lr: float, sums: LossSums
    ) -> dict[str, Any]:
        """One update. Losses are divided by the global batch's sums, so the ranks' gradients add up."""
        parts = self.parts
        parts.optimizer.zero_grad()
        _seed_dropout(self.state.seed, step, self.ranks.rank)
        micro_batches = zip(data.batches, data.token_sources or repeat(None))
        for number, ((input_dict, labels), sources) in enumerate(micro_batches, 1):
            sum_over_replicas(parts.model, now=number == len(data.batches))
            own = parts.loss_of(input_dict, labels)
            objective = own.total + parts.spec.aux_loss_weight * own.sums.get("aux_loss", 0)
            balancing = parts.balancer.loss(own.sums) if parts.balancer else 0
            (objective / stats.divisor + balancing / max(stats.tokens, 1)).backward()
            sums.add(own, labels, input_dict.get("loss_weights"), sources)
        grad_norm = clip_gradients(parts.model, self.plan.step.max_norm).item()
        figures, totals = sums.reduce(stats)
        loss = figures["loss"]
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise SharedError(
                f"Step {step} has a non-finite loss or gradient (loss {loss}, grad_norm {grad_norm}), so "
                f"the run stops before the weights change. `torchtitan-packing inspect --step {step}` shows "
                f"its data, and --training.skip_data_steps {step} passes over it. Or lower optimizer.lr."
            )
        for group in parts.optimizer.param_groups:
            group["lr"] = lr
        self._is_updating = True
        parts.optimizer.step()
        if parts.balancer:
            figures |= parts.balancer.update(totals, stats.tokens)
        return figures | {"grad_norm": grad_norm}

    def _advance(self, step: int, data: Step, stats: BatchStats, started: float) -> None:
        plan = self.plan
        reporter = self.parts.reporter
        state = replace(self.state, step=step, schedule_step=self.state.schedule_step + 1)
        if step in plan.step.skip_data_steps:
            self._finish_step(replace(state, skipped=(*state.skipped, step)))
            self._unreported = None
            reporter.report_skip(step)
            return
        lr = plan.learning_rate.at(state.schedule_step)
        sums = LossSums(self.parts.batch_source.mesh, len(reporter.sources))
        figures = self._train_step(step, data, stats, lr, sums)
        typical, recent_steps = spikes.judge(state.recent_steps, figures["loss"], figures["grad_norm"])
        state = replace(state, recent_steps=recent_steps)
        if self.parts.balancer:
            state = replace(state, expert_counts=self.parts.balancer.counts)
        self._finish_step(replace(state, tokens_seen=state.tokens_seen + stats.tokens))
        reporter.add(stats, time.perf_counter() - started)
        self._unreported = figures | {"lr": lr, "tokens_seen": self.state.tokens_seen}
        if typical:
            self._report_spike(self._unreported, typical, data, sums)
        elif reporter.is_due(step) or step == plan.steps:
            self._report_step()

    def _report_spike(
        self, figures: dict[str, Any], typical: spikes.Typical, data: Step, sums: LossSums
    ) -> None:
        """All ranks come here together, because they judge the same reduced figures."""
        parts = self.parts
        step = self.state.step
        opened = parts.loader.dataset.data
        mesh = parts.batch_source.mesh
        documents = spikes.worst_documents(data, sums.by_token, typical.loss, opened, mesh, self.ranks)
        figures["spike"] = {
            "typical_loss": typical.loss,
            "typical_grad_norm": typical.grad_norm,
            "documents": documents,
        }
        self._report_step()
        parts.reporter.report_spike(step, figures, spikes.advice(self.plan, step, self._regular_step))

    def _finish_step(self, state: RunState) -> None:
        loader = self.parts.loader
        self.state = state
        self.progress = Progress(state, loader, loader.state_dict())
        self._is_updating = False

    def _report_step(self) -> None:
        parts = self.parts
        step = self.state.step
        if self._unreported:
            total = max(self.plan.steps, step)
            parts.reporter.report_step(step, total, self._unreported, parts.batch_source.counts(parts.loader))
        self._unreported = None

    def _after_step(self, step: int) -> None:
        parts = self.parts
        settings = self.plan.checkpoint
        is_best = False
        if parts.validator and parts.validator.is_due(step) and self._validate(parts.validator):
            is_best = is_new_best(parts, step, self.ranks)
        is_first = step == 1 and settings.enable_first_step_checkpoint
        if step % settings.interval == 0 or step in settings.keep_steps or is_first:
            self._save()
        elif is_best and not self._is_at_last_step():  # The last step is saved anyway.
            save(parts, self.progress, best_after=self._regular_step)
        if step % self.plan.step.gc_freq == 0:
            gc.collect()

    def _validate(self, validator: Validator) -> bool:
        """Returns False if the job was told to stop before the scoring was done."""
        self._report_step()  # This step may prove to be the last, whose validation must be the last line.
        figures = validator.score(self.parts.model, self.parts.loss_of, self.stop)
        if figures:
            self.parts.reporter.report_validation(self.state.step, figures)
        return bool(figures)

    def _validate_once(self) -> bool:
        """Like `_validate` for the last step taken, unless this or an earlier start has validated that."""
        validator = self.parts.validator
        step = self.state.step
        if validator and step and not self.ranks.from_first(lambda: is_validated(self.plan.dump.local, step)):
            return self._validate(validator)
        return True

    def _save(self) -> None:
        save(self.parts, self.progress, self._is_at_last_step())
        if self.parts.saver:
            self._regular_step = self.state.step

    def _is_at_last_step(self) -> bool:
        return self.state.step == self.last_step

    def _set_timeouts(self, model_seconds: int, patience: timedelta) -> None:
        patient = [self.ranks, self.parts.saver.ranks] if self.parts.saver else [self.ranks]
        set_model_timeout(model_seconds, but=patient)
        self.ranks.set_patience(patience)
