"""Train on packed documents with right masks, positions and targets, and resume exactly."""

from torchtitan_packing.errors import UserError

__all__ = ["UserError"]
