"""What is known of a tensor's value while tracing."""

import math
from typing import Any

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.composites import CompositeTensor
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.interpreter import is_partial, partial_value, static_value
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_indices
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.util.errors import ShapeError

_RANK_LIMIT = 64


def is_tensor(x: object) -> bool:
    """Returns whether `x` is a tensor, a variable or an IndexedSlices.

    Args:
        x: Any value.

    Returns:
        True for those three, and False for all else, NumPy arrays and lists of tensors included.

    Examples:
        >>> tf.is_tensor(tf.constant(1)), tf.is_tensor(np.ones(2))
        (True, False)
    """
    return isinstance(x, Tensor | VariableBase | IndexedSlices | CompositeTensor)


def get_static_value(tensor: object, partial: bool = False) -> Any:
    """Returns the value of a tensor if it is known without running a graph.

    That of an eager tensor always is. While tracing, it is known for what follows from constants
    and static shapes. That of a variable never is.

    Args:
        tensor: A tensor. What is not a tensor is returned as it is.
        partial: Whether a shape vector of which only some elements are known gives an array of
            objects, with None for the others.

    Returns:
        A NumPy array or scalar, or None if the value is not known.

    Examples:
        >>> tf.get_static_value(tf.constant([1, 2]) * 2).tolist()
        [2, 4]
    """
    if not isinstance(tensor, Tensor):
        return None if is_tensor(tensor) else tensor
    value = partial_value(tensor) if partial else static_value(tensor)
    if value is not None and is_partial(value, tensor):
        return np.frompyfunc(lambda n: None if n is UNKNOWN else n, 1, 1)(value)
    return None if value is None else value.copy()[()]


def entries(value: TensorLike, what: str) -> list[int | Tensor]:
    """The items of an integer vector or scalar: ints where decided, and int64 scalars elsewhere."""
    if isinstance(value, list | tuple) and not value:
        return []
    vector = to_indices(value, what)
    if len(vector.dims) > 1 or math.prod(vector.dims) > _RANK_LIMIT:
        raise ShapeError(f"{what} must be a vector with an item for each axis, not {vector.type}")
    decided = partial_value(vector)
    known = [UNKNOWN] * math.prod(vector.dims) if decided is None else decided.ravel().tolist()
    vector = layout.reshape(cast(vector, dtypes.int64), [len(known)])
    return [
        layout.reshape(layout.narrow(vector, 0, i, 1), ()) if item is UNKNOWN else item
        for i, item in enumerate(known)
    ]
