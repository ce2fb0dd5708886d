"""The exceptions that tapeflow raises."""


class OpError(Exception):
    """An op failed. The base of the errors that ops raise when they run.

    `error_code` is TensorFlow's number for the kind of failure. An error in shapes or dtypes is
    also a ValueError or a TypeError, so the same handler serves eager and traced code.

    Args:
        *args: A message, or TensorFlow's `node_def`, `op` and message.

    Examples:
        >>> try:
        ...     tf.gather([1, 2], 5)
        ... except tf.errors.InvalidArgumentError as error:
        ...     print(error.error_code)
        3
    """

    error_code = 2

    def __init__(self, *args: object) -> None:
        self.node_def, self.op = args[:2] if len(args) >= 3 else (None, None)
        super().__init__(*(args[2:3] if len(args) >= 3 else args))

    @property
    def message(self) -> str:
        """The text of the error."""
        return str(self)


class UnknownError(OpError):
    """Something failed for a reason that no other class names."""

    error_code = 2


class InvalidArgumentError(OpError):
    """An op was given a value that it cannot work on."""

    error_code = 3


class NotFoundError(OpError):
    """A file, device or other named thing does not exist."""

    error_code = 5


class PermissionDeniedError(OpError):
    """The process may not read or write a file."""

    error_code = 7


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


class InternalError(OpError):
    """The runtime broke one of its own rules."""

    error_code = 13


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
