"""Asking whether code is being traced, and stepping out of a trace."""

import contextlib

from tapeflow._src._native import current_frame
from tapeflow._src.ir.trace import within


def executing_eagerly() -> bool:
    """Returns whether ops run at once, rather than being added to a graph."""
    return current_frame() is None


def inside_function() -> bool:
    """Returns whether the body of a function is being traced."""
    frame = current_frame()
    return frame is not None and frame is not frame.base


def init_scope() -> contextlib.AbstractContextManager[None]:
    """Runs a block outside all traced functions and tapes: once, while tracing."""
    frame = current_frame()
    return within(frame and frame.base)
