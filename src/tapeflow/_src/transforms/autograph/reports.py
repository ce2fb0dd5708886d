"""Showing what AutoGraph does."""

import ast
import dataclasses
import inspect
from collections.abc import Callable
from types import CodeType

from tapeflow._src.transforms.autograph.rewrite import rewrite
from tapeflow._src.transforms.autograph.source import Unconvertible, class_name_of, definition_of
from tapeflow._src.util.logs import get_logger


@dataclasses.dataclass
class _Verbosity:
    level: int = 0
    prints: bool = False


_verbosity = _Verbosity()


def set_verbosity(level: int, alsologtostdout: bool = False) -> None:
    """Chooses whether AutoGraph logs each function that it converts, or why it does not.

    Args:
        level: 0, the default, for no messages. Above that they go to `tf.get_logger()`, as INFO.
        alsologtostdout: Whether to print them too.
    """
    _verbosity.level, _verbosity.prints = level, alsologtostdout


def report(code: CodeType, result: CodeType | str) -> None:
    """Tells of a function's converted code, or of the reason why it has none."""
    if _verbosity.level > 0:
        what = f"is left as it is, because {result}" if isinstance(result, str) else "is converted"
        message = f"AutoGraph: {code.co_qualname} in {code.co_filename} {what}"
        get_logger().info(message)
        if _verbosity.prints:
            print(message)


def to_code(
    entity: Callable[..., object],
    recursive: bool = True,
    experimental_optional_features: None = None,
) -> str:
    """Shows the source that AutoGraph makes of a function. It is for reading, not for running.

    Args:
        entity: A function or method, or a `tf.function` of one.
        recursive: Not used. The functions that it calls are converted when they are called.
        experimental_optional_features: Not used.

    Returns:
        Python source, in which control flow has become calls.

    Raises:
        ValueError: If the function cannot be converted.

    Examples:
        >>> import textwrap
        >>> tf.autograph.to_code(textwrap.fill).startswith("def fill(")
        True
    """
    function = inspect.unwrap(entity)
    function = function.__func__ if inspect.ismethod(function) else function
    if not inspect.isfunction(function):
        raise ValueError(f"{entity!r} is not a function that is written in Python")
    try:
        definition = definition_of(function.__code__, function.__globals__)
        rewrite(definition, class_name_of(function.__code__))
    except Unconvertible as reason:
        raise ValueError(
            f"AutoGraph cannot convert {function.__name__}, because {reason}"
        ) from None
    return ast.unparse(definition)
