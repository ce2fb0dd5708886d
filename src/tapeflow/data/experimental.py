"""The older names of a few parts of `tf.data`."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
