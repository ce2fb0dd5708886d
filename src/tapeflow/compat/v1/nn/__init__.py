"""Version 1's neural network ops."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
