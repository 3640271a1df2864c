"""`packing.order = "stream"`: mixing, windows, lanes, and the state between them."""
