"""Writing functions to files that run without Python."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
