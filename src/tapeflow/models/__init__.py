"""Reference models, and files of weights."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__, lazy=False)
