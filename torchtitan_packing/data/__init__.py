"""Records to packed rows. Each folder is a stage: sources, documents, packing, then one of the two orders."""
