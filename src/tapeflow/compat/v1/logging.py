"""The level of tapeflow's logger."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
