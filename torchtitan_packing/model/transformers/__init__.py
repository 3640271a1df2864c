"""Any causal language model of transformers: building, isolating and exporting it."""
