"""`packing.order = "global"`: token stores, the row index over them, and its permutation."""
