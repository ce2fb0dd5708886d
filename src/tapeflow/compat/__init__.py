"""Names from earlier versions of TensorFlow."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
