"""The version of tapeflow, which is not that of TensorFlow."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
