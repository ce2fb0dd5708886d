"""Where the time of compiled code goes."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
