"""What code can tell AutoGraph."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
