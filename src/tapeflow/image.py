"""Decoding, resizing, cropping, augmenting and comparing images."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__)
