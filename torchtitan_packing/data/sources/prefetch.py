"""Work done ahead of its consumer, in threads. An error reaches the consumer in its item's turn."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import islice, repeat
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(function: Callable[[T], R], items: Iterable[T], pool: Executor, depth: int) -> Iterator[R]:
    """Like `map`, with `depth` calls under way while the consumer works."""
    pending: deque[Future[R]] = deque()
    try:
        for future in _submitted(function, items, pool):
            pending.append(future)
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def _submitted(function: Callable[[T], R], items: Iterable[T], pool: Executor) -> Iterator[Future[R]]:
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:
        failed: Future[R] = Future()
        failed.set_exception(error)
        yield failed


def read_ahead(items: Iterator[T], pool: Executor, depth: int, chunk: int = 1) -> Iterator[T]:
    """`pool` must have one thread, which keeps the order. Small items are best handed over in chunks."""

    def take(_: None) -> tuple[list[T], Exception | None]:
        taken: list[T] = []
        try:
            taken.extend(islice(items, chunk))
        except Exception as error:
            return taken, error
        return taken, None

    for taken, error in map_ahead(take, repeat(None), pool, depth):
        yield from taken
        if error:
            raise error
        if len(taken) < chunk:
            return
