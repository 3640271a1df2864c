"""Which of a job's processes speaks to the user, and the progress bars that it shows."""

import os
from typing import Any

from tqdm import tqdm

from torchtitan_packing.quoting import printable


def is_first_rank() -> bool:
    """Reads the launcher's variables, so it also works with no process group."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


class DownloadBar(tqdm):
    """A bar that appears only after two seconds, so that files from the hub's cache show none."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2, "disable": not is_first_rank()})

    def refresh(self, *args: Any, **options: Any) -> None:
        if self.format_dict["elapsed"] >= 2:  # The hub also draws bars itself, which ignores the delay.
            super().refresh(*args, **options)


def progress_bar(title: str, total: int | None, unit: str) -> tqdm:
    """Returns a bar on the first rank's standard error, which also shows in a batch job's log file.

    With no `total` it is a counter, which is erased when it closes.
    """
    return tqdm(
        desc=printable(title),
        total=total,
        unit=unit,
        leave=total is not None,
        disable=not is_first_rank(),
        mininterval=1,
        miniters=0,
    )
