"""tapeflow's logger. Only AutoGraph writes to it, on request: the rest uses Python's warnings."""

import logging

DEBUG, INFO, WARN = logging.DEBUG, logging.INFO, logging.WARNING
ERROR, FATAL = logging.ERROR, logging.CRITICAL


def get_logger() -> logging.Logger:
    """Returns the logger named "tapeflow".

    Its level does not affect warnings, such as those of retracing, which `warnings` filters.

    Examples:
        >>> tf.get_logger().name
        'tapeflow'
    """
    return logging.getLogger("tapeflow")


def set_verbosity(v: int | str) -> None:
    """Sets the level of `tf.get_logger()`.

    Args:
        v: A level of Python's `logging`, such as `tf.compat.v1.logging.ERROR`.

    Examples:
        >>> tf.compat.v1.logging.set_verbosity(tf.compat.v1.logging.WARN)
        >>> tf.compat.v1.logging.get_verbosity()
        30
    """
    get_logger().setLevel(v)


def get_verbosity() -> int:
    """Returns the least level of the messages that `tf.get_logger()` lets through."""
    return get_logger().getEffectiveLevel()
