"""Dropout with other sources of random numbers."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
