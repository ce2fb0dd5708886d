"""Keras's initializers."""

from tapeflow._src.exports import keras_namespaces as _keras_namespaces

_keras_namespaces.replace(__name__)
