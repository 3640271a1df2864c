"""The loss reduction by record, which gives all targets of a record together the record's weight."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from torchtitan_packing.data.packing.layout import Layout
from torchtitan_packing.data.packing.rows import Span, TokenShard
from torchtitan_packing.segments import IGNORE_INDEX


def record_scales(spans: Sequence[Span], layout: Layout) -> list[float]:
    """For each span, one over the targets of its whole record, in whichever rows those lie."""
    targets = {key: _kept_targets(*key, layout) for key in {span[:2] for span in spans}}
    return [1 / max(targets[span[:2]], 1) for span in spans]


def _kept_targets(shard: TokenShard, record: int, layout: Layout) -> int:
    """Those that the overflow policy leaves, so that a truncated record counts as much as any other."""
    first, last = shard.extent(record)
    tokens, labels = shard.arrays()
    targets = 0
    for begin, end in pairwise([first, *shard.inner_starts(first + 1, last).tolist(), last]):
        own = labels[begin + 1 : end]
        count = len(own) if labels is tokens else np.count_nonzero(own != IGNORE_INDEX)
        has_prompt = count < len(own)
        if layout.overflow == "truncate" or (layout.overflow == "auto" and has_prompt):
            count = np.count_nonzero(own[: layout.seq_len] != IGNORE_INDEX)
        if layout.overflow != "drop" or len(own) <= layout.seq_len:
            targets += int(count)
    return targets
