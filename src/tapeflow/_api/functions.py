"""Tracing and compiling."""

from tapeflow._src.dispatch.scopes import executing_eagerly, init_scope, inside_function
from tapeflow._src.transforms.function.function import function

__all__ = ["executing_eagerly", "function", "init_scope", "inside_function"]
