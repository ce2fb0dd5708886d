"""The types of values in a graph."""

from tapeflow._src._native import Tensor, TensorType

__all__ = ["Tensor", "TensorType"]
