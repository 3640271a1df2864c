"""Checkpoints as files: finding, checking, loading and saving them."""
