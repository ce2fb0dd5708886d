"""Assertions, and finding where numbers or derivatives go wrong."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
