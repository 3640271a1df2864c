"""Lets trainers take turns step by step, so that a change in the machine's speed affects them alike."""

import math
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

_FORK = multiprocessing.get_context("fork")
_CHANGED = _FORK.Condition()
_DONE = _FORK.RawArray("d", 2)
"""The share of its work that each side has done."""

_side = 0


def in_turns(first: Callable[[], Any], second: Callable[[], Any]) -> list[Any]:
    """Runs each in a new process. Both must call `pass_turn` between their timed steps."""
    _DONE[:] = [0, 0]
    with ProcessPoolExecutor(2, _FORK) as pool:
        return list(pool.map(_run, [0, 1], [first, second]))


def pass_turn(done: float) -> None:
    """Waits while the other side has done a smaller share of its work."""
    with _CHANGED:
        _DONE[_side] = done
        _CHANGED.notify_all()
        _CHANGED.wait_for(lambda: done == math.inf or (done, _side) < (_DONE[1 - _side], 1 - _side))


@contextmanager
def our_trainer_taking_turns() -> Iterator[None]:
    from torchtitan_packing.training.trainer import Trainer

    after_step = Trainer._after_step

    def then_pass_turn(trainer: Trainer, step: int) -> None:
        after_step(trainer, step)
        pass_turn(step / trainer.plan.steps)

    with patch.object(Trainer, "_after_step", then_pass_turn):
        yield


def _run(side: int, work: Callable[[], Any]) -> Any:
    global _side
    _side = side
    pass_turn(0)
    try:
        return work()
    finally:
        pass_turn(math.inf)
