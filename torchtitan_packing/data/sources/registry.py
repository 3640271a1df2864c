"""Datasets and transforms known by name."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from torchtitan_packing.data.sources.settings import ASSETS, ReadOptions
from torchtitan_packing.errors import UserError

Transform = Callable[[dict[str, Any], Random], Any]


@dataclass(frozen=True)
class Registered:
    path: str | None
    loader: Callable[[Any], Any] | None
    sample_processor: Callable[[Any], Any] | None
    read_options: dict[str, Any]
    checksum: int | None = None
    """Of a loader's data, if more of it is known than its first records."""


DATASETS: dict[str, Registered] = {}
_TRANSFORMS: dict[str, Transform] = {}


def register_dataset(
    name: str,
    path: str | os.PathLike[str] | None = None,
    loader: Callable[[Any], Any] | None = None,
    sample_processor: Callable[[Any], Any] | None = None,
    **read_options: Any,
) -> None:
    """Makes `name` a dataset, in any letter case. Registering a name again replaces it.

    Args:
        path: where the data lives, unless `dataset_path` says otherwise.
        loader: takes the path and returns a `datasets` dataset or any iterable of records. It must give
            the same records in the same order on every call. Without it, the path is read as files.
        sample_processor: turns a record into a text, or into a record with the usual columns.
        read_options: defaults for the `[data]` keys, such as `split` or `text_column`.
    """
    ReadOptions(**read_options)
    DATASETS[name.lower()] = Registered(
        os.fspath(path) if path else None, loader, sample_processor, read_options
    )


def register_transform(name: str, function: Transform) -> None:
    """Makes `name` a value of `data.transform`, in any letter case. Registering a name again replaces it.

    Args:
        function: takes a record and a `random.Random` that is seeded by `packing.seed` and the record's
            place. It returns a record, a list of records, or None to drop it, and the same on every call.
    """
    _TRANSFORMS[name.lower()] = function


def find_transform(name: str | None) -> Transform | None:
    if name and name.lower() not in _TRANSFORMS:
        raise UserError(
            f"data.transform is {name!r}, and the registered ones are {sorted(_TRANSFORMS)}. Call "
            "register_transform in a module that experimental.custom_import names."
        )
    return _TRANSFORMS[name.lower()] if name else None


register_dataset("builtin", ASSETS / "corpus" / "train.jsonl")
register_dataset("builtin_validation", ASSETS / "corpus" / "validation.jsonl")
register_dataset("c4", "allenai/c4", config="en", split="train")
register_dataset("c4_validation", "allenai/c4", config="en", split="validation")
register_dataset("c4_test", "tests/assets/c4_test")  # where a torchtitan checkout has it
