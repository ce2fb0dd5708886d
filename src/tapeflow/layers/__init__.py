"""Neural network layers, which make their weights when they first see an input."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__, lazy=False)
