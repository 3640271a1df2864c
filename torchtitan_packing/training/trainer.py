"""The training loop."""

import gc
import logging
import math
import random
import shlex
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, repeat
from typing import Any

import torch

from torchtitan_packing.data.loader import Step
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.spec import saved_tensors
from torchtitan_packing.training.distributed.batch_stats import BatchStats
from torchtitan_packing.training.distributed.parallelize import clip_gradients, sum_over_replicas
from torchtitan_packing.training.distributed.ranks import Ranks, SharedError, set_model_timeout
from torchtitan_packing.training.distributed.stopping import StopRequest
from torchtitan_packing.training.forward import LossSums
from torchtitan_packing.training.job import Job, explaining_memory, set_up
from torchtitan_packing.training.optimizer import lr_factor, optimizer_tensors
from torchtitan_packing.training.plan import Plan
from torchtitan_packing.training.reporting.metric_files import changed_keys, is_validated
from torchtitan_packing.training.reporting.profiling import profiling
from torchtitan_packing.training.stages import begin_stage, next_start, plan_at
from torchtitan_packing.training.validation import Validator

logger = logging.getLogger(__name__)


def train(plan: Plan, ranks: Ranks, stop: StopRequest) -> None:
    if plan.is_finished and not ranks.from_first(lambda: _report_finished(plan)):
        return
    with explaining_memory(plan), ExitStack() as stack:
        trainer = Trainer(plan, ranks, set_up(plan, ranks, stack), stop)
        stack.callback(lambda: trainer.job.loader.close())  # Each planned stage has a loader of its own.
        trainer.run()


def _report_finished(plan: Plan) -> bool:
    """Says why nothing is trained. Returns whether the last step has yet to be validated."""
    folder, step = plan.dump.folder, plan.state.step
    has_data_left = step >= plan.training.steps and not plan.state.steps_follow_data
    longer = "training.steps" if has_data_left else "training.epochs and training.data_stage"
    reason = (
        f"Nothing was trained: the run in {folder} is complete at step {step}. "
        f"To train it further, raise {longer}. For a new run, give another job.dump_folder."
    )
    sections = ["model", "optimizer", "lr_scheduler", "lora", "data"]
    if "training.stages" not in plan.given:  # Stages change `[training]` in the course of a run.
        sections.append("training")
    changed = changed_keys(folder, plan.as_dict(), sections)
    given = (plan.given | ({"model.overrides"} if plan.model.overrides else set())) - {"training.steps"}
    if keys := [key for key in changed if key in given]:
        raise UserError(f"{reason} This job differs from that run in {', '.join(keys)}.")
    logger.info("%s", reason)
    if plan.validation.enable and not is_validated(folder, step):
        return True
    _log_weights(plan, step)
    return False


def _log_weights(plan: Plan, step: int) -> None:
    flags = {"--job.dump_folder": plan.job.dump_folder, "--output": f"{plan.job.dump_folder.rstrip('/')}/hf"}
    if "checkpoint.folder" in plan.given:
        flags["--checkpoint.folder"] = plan.checkpoint.folder
    if plan.experimental.custom_import:
        flags["--experimental.custom_import"] = plan.experimental.custom_import
    command = shlex.join(["torchtitan-packing", "export", *(word for flag in flags.items() for word in flag)])
    logger.info("The weights are in %s/step-%d. To export them:\n  %s", plan.checkpoint_folder, step, command)


def _seed_dropout(seed: int | None, step: int, rank: int) -> None:
    """Seeds each rank and step separately, so a resumed run draws the same numbers with no state saved."""
    torch.manual_seed(random.Random(f"{seed}/{step}/{rank}").getrandbits(63))


class Trainer:
    """Owns the run's progress: it steps, reports, validates and saves."""

    def __init__(self, plan: Plan, ranks: Ranks, job: Job, stop: StopRequest) -> None:
        self.plan, self.ranks, self.job, self.stop = plan, ranks, job, stop
        self.state, self.dump_folder = job.state, plan.dump.local
        # The loader's own state is one step ahead by the time the ranks learn that they must stop.
        self.data_state = job.loader.state_dict()
        self.last_step = None if self.state.steps_follow_data else plan.training.steps
        self._unreported: dict[str, Any] | None = None
        """The last step's figures, unless they have been reported."""

    def run(self) -> None:
        plan, job = self.plan, self.job
        first = self.state.step + 1
        ending = f"Training is complete at step {max(plan.training.steps, first - 1)}."
        # Steps that were counted from a stream are an estimate, so such a run goes on while it has data.
        steps = count(first) if self.state.steps_follow_data else range(first, plan.training.steps + 1)
        with profiling(plan.profiling, self.dump_folder, self.ranks, self.state.step) as after_step:
            for step in steps:
                begins_stage = step == next_start(self.plan) and not self._is_told_to_stop()
                if begins_stage:
                    job = self._begin_stage(step)
                started = time.perf_counter()
                error = job.reporter.error or (job.saver.failure() if job.saver else None)
                data, stats = job.batch_source.draw(
                    job.loader, len(job.reporter.sources), self.stop.is_set(), error
                )
                if stats.rows == 0 and self.state.steps_follow_data and not stats.stop:
                    ending = f"Training is complete at step {step - 1}."
                    derived = (self.state.derived or {}) | {"training.steps": step - 1}
                    self.state, self.last_step = replace(self.state, derived=derived), step - 1
                    break
                if stats.stop or stats.rows == 0:
                    ending = f"{'Told to stop' if stats.stop else 'The data ended'} after step {step - 1}."
                    break
                self._advance(step, data, stats, started)
                self._after_step(step)
                after_step(step)
                if step == first or begins_stage:
                    self._set_timeouts(plan.comm.train_timeout_seconds)
        self._report_step()
        self._validate_last_step()
        self._save()
        if job.saver:
            job.saver.wait()
        self.ranks.raise_first(job.reporter.error)
        job.reporter.report_data(job.batch_source.counts(job.loader))
        if job.saver and self.state.step:
            logger.info("%s", ending)
            _log_weights(plan, self.state.step)
        else:
            advice = "" if plan.checkpoint.enable else " Set checkpoint.enable to keep them."
            logger.info("%s No weights were saved.%s", ending, advice)

    def _is_told_to_stop(self) -> bool:
        return any(self.ranks.gather(self.stop.is_set()))

    def _begin_stage(self, step: int) -> Job:
        job, ranks = self.job, self.ranks
        self._report_step()
        job.reporter.report_data(job.batch_source.counts(job.loader))
        whole = job.batch_source.whole_state(job.loader, self.data_state)
        self.plan, self.data_state = plan_at(self.plan, step), ranks.from_first(lambda: whole)
        job.loader.close()
        state = replace(self.state, data=self.data_state)
        loader, self.state = begin_stage(self.plan, ranks, job.batch_source.mesh, state)
        dataset = loader.dataset
        job.reporter.begin_stage(self.plan.batch.global_rows, dataset.seq_len, dataset.source_names)
        self._set_timeouts(self.plan.comm.init_timeout_seconds)  # A new shape may have to be compiled.
        self.job = replace(job, loader=loader)
        return self.job

    def _train_step(self, step: int, data: Step, stats: BatchStats, lr: float) -> dict[str, Any]:
        """One update. Losses are divided by the global batch's counts, so the ranks' gradients add up."""
        job = self.job
        job.optimizer.zero_grad()
        _seed_dropout(self.state.seed, step, self.ranks.rank)
        sums = LossSums(job.batch_source.mesh, len(job.reporter.sources))
        micro_batches = zip(data.batches, data.token_sources or repeat(None))
        for number, ((input_dict, labels), sources) in enumerate(micro_batches, 1):
            sum_over_replicas(job.model, now=number == len(data.batches))
            own = job.loss_of(input_dict, labels)
            objective = own.total + job.spec.aux_loss_weight * own.sums.get("aux_loss", 0)
            balancing = job.balancer.loss(own.sums) if job.balancer else 0
            (objective / max(stats.targets, 1) + balancing / max(stats.tokens, 1)).backward()
            sums.add(own, labels, sources)
        grad_norm = clip_gradients(job.model, self.plan.training.max_norm).item()
        figures, totals = sums.reduce(stats.targets)
        loss = figures["loss"]
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise SharedError(
                f"Step {step} has a non-finite loss or gradient (loss {loss}, grad_norm {grad_norm}), so "
                f"the run stops before the weights change. `torchtitan-packing inspect --step {step}` shows "
                f"its data, and --training.skip_data_steps {step} passes over it. Or lower optimizer.lr."
            )
        for group in job.optimizer.param_groups:
            group["lr"] = lr
        job.optimizer.step()
        if job.balancer:
            figures |= job.balancer.update(totals, stats.tokens)
            self.state = replace(self.state, expert_counts=job.balancer.counts)
        return figures | {"grad_norm": grad_norm}

    def _advance(self, step: int, data: Step, stats: BatchStats, started: float) -> None:
        plan, reporter = self.plan, self.job.reporter
        self.state = replace(self.state, step=step, schedule_step=self.state.schedule_step + 1)
        self.data_state = self.job.loader.state_dict()
        if step in plan.training.skip_data_steps:
            self.state = replace(self.state, skipped=(*self.state.skipped, step))
            self._unreported = None
            reporter.report_skip(step)
            return
        place = self.state.schedule_step
        if self.state.steps_follow_data:  # Steps beyond the estimate keep the last rate, so they still learn.
            place = min(place, plan.training.steps)
        lr = plan.optimizer.lr * lr_factor(plan.lr_scheduler, plan.training.steps, place)
        figures = self._train_step(step, data, stats, lr)
        self.state = replace(self.state, tokens_seen=self.state.tokens_seen + stats.tokens)
        reporter.add(stats, time.perf_counter() - started)
        self._unreported = figures | {"lr": lr, "tokens_seen": self.state.tokens_seen}
        if reporter.is_due(step) or step == plan.training.steps:
            self._report_step()

    def _report_step(self) -> None:
        job, step = self.job, self.state.step
        if self._unreported:
            total = max(self.plan.training.steps, step)
            job.reporter.report_step(step, total, self._unreported, job.batch_source.counts(job.loader))
        self._unreported = None

    def _after_step(self, step: int) -> None:
        job, settings = self.job, self.plan.checkpoint
        # Before the save, so that a resume never lacks the validation of the step that it starts from.
        if job.validator and job.validator.is_due(step):
            self._validate(job.validator)
        is_first = step == 1 and settings.enable_first_step_checkpoint
        if step % settings.interval == 0 or step in settings.keep_steps or is_first:
            self._save()
        if step % self.plan.training.gc_freq == 0:
            gc.collect()

    def _validate(self, validator: Validator) -> None:
        self._report_step()  # This step may prove to be the last, whose validation must be the last line.
        if figures := validator.score(self.job.model, self.job.loss_of, self.stop):
            self.job.reporter.report_validation(self.state.step, figures)

    def _validate_last_step(self) -> None:
        """Validates the last step, unless `metrics.jsonl` shows that this or an earlier start already has."""
        validator, step = self.job.validator, self.state.step
        if validator and step and not self.ranks.from_first(lambda: is_validated(self.dump_folder, step)):
            self._validate(validator)

    def _save(self) -> None:
        job, settings = self.job, self.plan.checkpoint
        if job.saver is None or job.saver.last_step == self.state.step:
            return
        weights, _ = saved_tensors(job.model)
        if settings.last_save_model_only and self.state.step == self.last_step:
            dtype = getattr(torch, settings.export_dtype)
            weights |= {name: weights[name].to(dtype) for name, _ in job.model.named_parameters()}
            job.saver.save(weights, replace(self.state, data=None))
        else:
            data = job.batch_source.whole_state(job.loader, self.data_state)
            tensors = weights | optimizer_tensors(job.optimizer, job.model)
            job.saver.save(tensors, replace(self.state, data=data))

    def _set_timeouts(self, seconds: int) -> None:
        patient = [self.ranks, self.job.saver.ranks] if self.job.saver else [self.ranks]
        set_model_timeout(seconds, but=patient)
