"""The building blocks of neural networks."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
