"""The ranks, and how a model and a step are spread over them."""
