"""Curvature matrices of a loss over a data set, as operators, and the neural tangent kernel."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__, lazy=False)
