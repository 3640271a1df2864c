"""Data that is prepared before step 1: token stores, and the row index over them."""
