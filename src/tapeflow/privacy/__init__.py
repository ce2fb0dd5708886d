"""Differentially private training: Poisson sampling, secure noise, and the epsilon they give."""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__, lazy=False)
