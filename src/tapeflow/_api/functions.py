"""Tracing and compiling."""

from tapeflow.transforms.function import function

__all__ = ["function"]
