"""Input pipelines: a `Dataset` comes from a source, is transformed, and is read by an iterator."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
