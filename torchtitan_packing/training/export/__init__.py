"""Exports a run as its base model's folder with new values."""
