"""AutoGraph, which turns Python's control flow on tensors into that of a graph."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
