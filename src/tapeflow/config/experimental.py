"""Determinism, GPU memory and precision."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
