"""Tracing a function a second way, if carrying its Python values as tensors does not work.

A number that a called function changes in a traced statement becomes a tensor. That is right for a
count, but a program may need it as a Python value: in a name, as a key, or as a size that it has
cached. Only the error tells, and it may come long after the statement.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from tapeflow._src.util.errors import InvalidArgumentError

_Result = TypeVar("_Result")
_NOT_A_PYTHON_VALUE = TypeError, ValueError, LookupError, AttributeError


class _Attempt(threading.local):
    has_carried = False  # Whether a change of Python values has been noticed and given a place.
    failure: Exception | None = None  # In a second attempt, which carries none: what the first met.


current = _Attempt()


def with_second_attempt(trace: Callable[[], _Result]) -> _Result:
    """Calls a function that makes a whole trace. If both attempts fail, the first error stands."""
    outer = current.has_carried, current.failure
    current.has_carried, current.failure = False, None
    try:
        return trace()
    except _NOT_A_PYTHON_VALUE as error:
        # An op's error, such as a missing cast, shows that the value is used as a number.
        if not current.has_carried or isinstance(error, InvalidArgumentError):
            raise
        current.failure = error
        try:
            return trace()
        except _NOT_A_PYTHON_VALUE:
            raise error from None
    finally:
        current.has_carried, current.failure = outer
