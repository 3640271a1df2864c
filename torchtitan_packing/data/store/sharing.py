"""Work on files that any number of processes share, on any number of machines, with no process group."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import Timeout
from pydantic import TypeAdapter

from torchtitan_packing.errors import writing
from torchtitan_packing.storage.locks import SharedLock

T = TypeVar("T")

LOCKS = ".locks"


def share_out(
    folder: Path, tasks: int, is_done: Callable[[int], bool], work: Callable[[int], None]
) -> Iterator[int]:
    """Does the tasks that no other process has taken, and waits for the rest. Yields each once it is done.

    A lock ends with its process, so the next process takes up a task that was killed or failed.
    """
    lock_of = cache(lambda task: SharedLock(folder / LOCKS / str(task)))

    def finish(task: int, wait: bool) -> bool:
        if is_done(task):
            return True
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_of(task).held(wait))
            except (
                Timeout,
                FileNotFoundError,
            ):  # The locks' folder goes once a process finds all tasks done.
                return False
            except FileExistsError:  # It can also go between the two calls that `mkdir` makes.
                if is_done(task):
                    return True
                raise
            if not is_done(task):
                work(task)
        return True

    left = list(range(tasks))
    while left:
        task = next((task for task in left if finish(task, wait=False)), left[0])
        if finish(task, wait=True):
            left.remove(task)
            yield task
    shutil.rmtree(folder / LOCKS, ignore_errors=True)


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """Afterwards the file is either as it was, or complete and on disk. Several processes may do this at once."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    with writing(path), draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def json_bytes(value: Any, kind: TypeAdapter[Any]) -> bytes:
    """A dataclass as JSON, with a checksum of its fields that `read_json` checks."""
    fields = kind.dump_python(value, mode="json")
    return json.dumps(fields | {"checksum": _checksum(fields)}).encode()


def write_json(path: Path, value: Any, kind: TypeAdapter[Any]) -> None:
    write_whole(path, json_bytes(value, kind))


def read_json(data: bytes, kind: TypeAdapter[T]) -> T:
    """Raises `ValueError` if the data is damaged."""
    fields = json.loads(data)
    if not isinstance(fields, dict) or fields.pop("checksum", None) != _checksum(fields):
        raise ValueError("its checksum does not match")
    return kind.validate_python(fields)


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
