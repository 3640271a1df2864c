"""Loss weights: reading them from a record's values, and giving them to a document."""

import numpy as np

from torchtitan_packing.data.sources.records import Tokens
from torchtitan_packing.segments import IGNORE_INDEX


def weighted(tokens: Tokens, factor: float | np.ndarray) -> Tokens:
    """Multiplies a document's weights. A token of weight 0 is no target, and weights of 1 need no array."""
    own = np.ones(len(tokens.ids), np.float32) if tokens.weights is None else tokens.weights
    weights = (own * factor).astype(np.float32)
    labels = tokens.labels
    if not weights[1:].all():
        labels = np.where(weights, labels, np.int32(IGNORE_INDEX))
    is_needed = ((weights != 1) & (labels != IGNORE_INDEX))[1:].any()
    return tokens._replace(labels=labels, weights=weights if is_needed else None)
