"""Positions and attention masks as pure functions of `seq_lens`. Needs only torch and numpy.

`seq_lens` is an integer tensor [B, S]: each row lists the lengths of its segments, then zeros. Every
row sums to the row length T. Results lie on the device of `seq_lens`.

`shared_lens`, of the same shape, says how many leading tokens each segment takes from the document before
it. The segment's own document is those tokens and then the segment.
"""

from torchtitan_packing.segments.lengths import (
    positions_from_attention_mask,
    positions_from_seq_lens,
    seq_lens_from_attention_mask,
    seq_lens_to,
)
from torchtitan_packing.segments.masks import Mask, VarlenMetadata, mask_from_seq_lens

IGNORE_INDEX = -100
"""The label of a token that has no loss, such as padding."""

__all__ = [
    "IGNORE_INDEX",
    "Mask",
    "VarlenMetadata",
    "mask_from_seq_lens",
    "positions_from_attention_mask",
    "positions_from_seq_lens",
    "seq_lens_from_attention_mask",
    "seq_lens_to",
]
