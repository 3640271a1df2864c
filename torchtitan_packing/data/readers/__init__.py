"""Finds files, and reads records from them as they were typed."""
