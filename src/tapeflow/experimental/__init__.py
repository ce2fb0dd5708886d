"""Asynchronous eager mode, and DLPack."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
