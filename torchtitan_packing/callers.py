"""Finds accelerate's loaders and transformers' Trainer among the callers of a dataset or a collator.

They shard rows and slice batches without telling either, so the call stack is the only place to learn of it.
A forked DataLoader worker inherits that stack; a spawned one does not.
"""

import inspect
from typing import Any


def caller(module: str, *classes: str) -> Any:
    """The nearest calling object whose running method belongs to one of `classes` of `module`, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == module and frame.f_code.co_qualname.split(".")[0] in classes:
            return frame.f_locals.get("self")
    return None


def dispatcher() -> Any:
    """The loader that reads all batches on the first process, and sends each process a slice of them."""
    return caller("accelerate.data_loader", "DataLoaderDispatcher")


def rows_shared_out() -> int | None:
    """If accelerate shares out what is being iterated among several processes, the rows of one round."""
    loader = caller("accelerate.data_loader", "IterableDatasetShard", "DataLoaderDispatcher")
    if loader is None or (processes := getattr(loader, "state", loader).num_processes) == 1:
        return None
    return (loader.batch_size or 1) * (1 if loader.split_batches else processes)
