"""The exceptions that tapeflow raises."""

from typing import Any


class OpError(Exception):
    """An op failed. Takes a message, or TensorFlow's (node_def, op, message)."""

    error_code = 2

    def __init__(self, *args: Any) -> None:
        self.node_def, self.op = args[:2] if len(args) >= 3 else (None, None)
        super().__init__(*(args[2:3] if len(args) >= 3 else args))

    @property
    def message(self) -> str:
        return str(self)


class InvalidArgumentError(OpError):
    """An op was given a value that it cannot work on."""

    error_code = 3


class NotFoundError(OpError):
    """A file, device or other named thing does not exist."""

    error_code = 5


class ResourceExhaustedError(OpError):
    """There is not enough memory."""

    error_code = 8


class FailedPreconditionError(OpError):
    """Something had to happen first, such as initializing a variable."""

    error_code = 9


class OutOfRangeError(OpError):
    """An op went past the end of its input."""

    error_code = 11


class UnimplementedError(OpError):
    """The request is valid, but tapeflow does not support it."""

    error_code = 12


class DataLossError(OpError):
    """Stored data is damaged."""

    error_code = 15


class OperatorNotAllowedInGraphError(TypeError):
    """Python needed the value of a tensor that only has one when its graph runs."""


# TensorFlow raises InvalidArgumentError for these eagerly, and the built-in error while tracing.
class ShapeError(InvalidArgumentError, ValueError):
    """Shapes, axes or other static arguments do not fit an op."""


class DTypeError(InvalidArgumentError, TypeError):
    """Element types do not fit an op."""


class UnknownSizeError(ValueError):
    """Code needed a size that is not known until the graph is specialized."""
