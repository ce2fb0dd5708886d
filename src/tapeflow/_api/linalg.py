"""Products and decompositions."""

from tapeflow.ops.products import matmul

__all__ = ["matmul"]
