"""Tokens on disk: our token store, and Megatron pairs."""
