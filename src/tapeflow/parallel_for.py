"""Loops over an index, vectorized or not, and Jacobians of what a trace has staged."""

from tapeflow._src.transforms.parallel_for import batch_jacobian, for_loop, jacobian, pfor

__all__ = ["batch_jacobian", "for_loop", "jacobian", "pfor"]
