"""The `torchtitan-packing` commands."""
