"""Functions that convert other libraries' classes to tensors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tapeflow._src._native import Tensor, VariableBase
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.util import nest

ConversionFunction = Callable[..., TensorLike]
# Native code converts these itself, and would never ask.
_BUILT_IN = bool, int, float, complex, str, bytes, list, tuple, np.ndarray, np.generic


class _Conversion(NamedTuple):
    priority: float
    classes: tuple[type, ...]
    function: ConversionFunction


conversions: list[_Conversion] = []  # In the order in which they are tried.


def functions_for(value: object) -> list[ConversionFunction]:
    """The registered functions that may convert a value, in the order in which to try them."""
    found = [entry.function for entry in conversions if isinstance(value, entry.classes)]
    if found:
        # The object may change, so native code must not take its address for its value.
        nest.composite_types.add(type(value))
    return found


def register_tensor_conversion_function(
    base_type: type | tuple[type, ...], conversion_func: ConversionFunction, priority: int = 100
) -> None:
    """Lets `tf.convert_to_tensor` and every op take the objects of a class.

    Gradients flow through the ops that the function runs. A class of your own can have the method
    `__tf_tensor__(dtype, name)` instead.

    Args:
        base_type: A class, or a tuple of classes. Their subclasses count too.
        conversion_func: Called as `conversion_func(value, dtype=, name=, as_ref=)`. It returns a
            tensor, of `dtype` unless that is None, or NotImplemented to leave the value to the next
            function. `name` is None and `as_ref` is False.
        priority: Functions with lower numbers are tried first.

    Raises:
        TypeError: For Python's numbers, strings, lists and tuples, for arrays and for tensors.

    Examples:
        >>> class Celsius:
        ...     degrees = 20.0
        >>> def to_kelvin(value, dtype=None, name=None, as_ref=False):
        ...     return tf.constant(value.degrees + 273, dtype)
        >>> tf.register_tensor_conversion_function(Celsius, to_kelvin)
        >>> float(tf.add(Celsius(), 1))
        294.0
    """
    classes = base_type if isinstance(base_type, tuple) else (base_type,)
    for cls in classes:
        if not isinstance(cls, type):
            raise TypeError(f"base_type must be a class or a tuple of classes, not {base_type!r}")
        covers_built_in = any(issubclass(known, cls) for known in _BUILT_IN)
        if covers_built_in or issubclass(cls, Tensor | VariableBase | np.ndarray | np.generic):
            raise TypeError(f"the conversion of {cls.__name__} to a tensor cannot be changed")
    if not callable(conversion_func):
        raise TypeError(f"conversion_func must be callable, not {conversion_func!r}")
    added = [*conversions, _Conversion(priority, classes, conversion_func)]
    conversions[:] = sorted(added, key=lambda entry: entry.priority)
