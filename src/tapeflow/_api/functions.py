"""Tracing and compiling."""

from tapeflow.dispatch.scopes import executing_eagerly, init_scope, inside_function
from tapeflow.transforms.function import function

__all__ = ["executing_eagerly", "function", "init_scope", "inside_function"]
