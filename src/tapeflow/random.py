"""Random numbers."""

from tapeflow.ops.random import normal, truncated_normal, uniform
from tapeflow.ops.streams import set_seed

__all__ = ["normal", "set_seed", "truncated_normal", "uniform"]
