"""Which records a lane reads in an epoch, and in which order."""

from torchtitan_packing.data.order.state import Stage
from torchtitan_packing.data.sources.reading import Cursor, lane_share, shuffled_files
from torchtitan_packing.data.sources.source import Source


def epoch_cursor(
    stage: Stage, source: Source, epoch: int, lane: int | None, groups: slice = slice(None)
) -> Cursor:
    """The start of an epoch of one lane's files, or with `lane=None` of all files."""
    lane, lanes = (0, 1) if lane is None else (lane, stage.packing.lanes)
    # A lane with short records ends its epochs sooner. They would come more often if it kept the same ones.
    # Files that joined the run together are split together, so that later ones move no file to another lane.
    files = [
        file for group in source.file_groups[groups] for file in lane_share(group, lane, lanes, turn=epoch)
    ]
    if not stage.packing.shuffle:
        return Cursor(epoch, tuple(files))
    return Cursor(epoch, tuple(shuffled_files(files, stage.seed, epoch, lane)), stage.packing.shuffle_files)
