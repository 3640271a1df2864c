"""The learning rate as a pure function of the step."""

import math
from dataclasses import dataclass

from torchtitan_packing.config.sections import LRScheduler

_DECAYS = {
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class LearningRate:
    peak: float
    schedule: LRScheduler
    steps: int
    """The steps of the run."""

    holds_last_rate: bool = False
    """Whether later steps keep the rate of the last one, so that they still learn if `steps` is an estimate."""

    def at(self, step: int) -> float:
        if self.holds_last_rate:
            step = min(step, self.steps)
        return self.peak * lr_factor(self.schedule, self.steps, step)


def lr_factor(schedule: LRScheduler, training_steps: int, step: int) -> float:
    """The share of the peak rate that `step` uses, counting from 1. Past the schedule it stays at the end."""
    total = schedule.total_steps or training_steps
    warmup = min(schedule.warmup_steps, total)
    if step <= warmup:
        return step / warmup
    decay = total - warmup
    if schedule.decay_ratio is not None:
        decay = min(decay, round(total * schedule.decay_ratio))
    # The first step of the decay still has the peak rate, so that the last one has a rate above the floor.
    decayed = step - 1 - (total - decay)
    if decayed <= 0 or decay == 0:
        return 1.0
    floor = schedule.min_lr_factor
    return floor + (1 - floor) * _DECAYS[schedule.decay_type](min(decayed / decay, 1.0))
