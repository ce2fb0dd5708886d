"""Asking whether code is being traced, and stepping out of a trace."""

import contextlib

from tapeflow._src._native import current_trace
from tapeflow._src.ir.trace import within


def executing_eagerly() -> bool:
    """Returns whether ops run at once, rather than being added to a graph."""
    return current_trace() is None


def inside_function() -> bool:
    """Returns whether the body of a function is being traced."""
    trace = current_trace()
    return trace is not None and trace is not trace.base


def init_scope() -> contextlib.AbstractContextManager[None]:
    """Runs a block outside all traced functions and tapes: once, while tracing."""
    trace = current_trace()
    return within(trace and trace.base)
