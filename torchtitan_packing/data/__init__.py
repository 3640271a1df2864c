"""Records to packed rows: sources, tokenizing, mixing, packing and the resumable stream."""
