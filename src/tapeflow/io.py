"""Reading and writing files, and the formats of images."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
