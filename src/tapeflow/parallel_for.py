"""Loops over an index, vectorized or not, and Jacobians of what a trace has staged."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
