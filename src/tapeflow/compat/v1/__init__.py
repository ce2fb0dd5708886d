"""The names of TensorFlow 1."""

from tapeflow.compat.v1 import nn

__all__ = ["nn"]
