"""Linear algebra. A matrix is the last two axes of a tensor, and the others are a batch."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
