"""Asking whether code is being traced, and stepping out of a trace."""

import contextlib

from tapeflow._src._native import current_trace
from tapeflow._src.ir.trace import Trace, within


def executing_eagerly() -> bool:
    """Tells whether ops run at once, rather than being added to a graph.

    Returns:
        False while a function is being traced or a `tf.Graph` is the default.
    """
    return current_trace() is None


def inside_function() -> bool:
    """Tells whether the body of a function is being traced.

    Returns:
        True inside `tf.function` and the like, and False eagerly or directly in a `tf.Graph`.
    """
    trace = current_trace()
    return trace is not None and trace is not trace.base


def init_scope() -> contextlib.AbstractContextManager[None]:
    """Runs a block outside all traced functions and tapes: once, while tracing.

    Use it to make state that outlives the trace. Inside a `tf.Graph`, the block adds to that graph.

    Returns:
        A context manager.

    Examples:
        >>> @tf.function
        ... def f():
        ...     with tf.init_scope():
        ...         print(tf.executing_eagerly())
        ...     print(tf.executing_eagerly())
        >>> f()
        True
        False
    """
    trace = current_trace()
    base = trace.base if trace else None
    return within(base if isinstance(base, Trace) else None)
