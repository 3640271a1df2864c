"""A job's settings: torchtitan's TOML sections and flags, with ours on top."""

from torchtitan_packing.config.parse import parse_config
from torchtitan_packing.config.sections import JobConfig

__all__ = ["JobConfig", "parse_config"]
