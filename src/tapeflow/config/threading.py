"""How many threads the kernels use."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
