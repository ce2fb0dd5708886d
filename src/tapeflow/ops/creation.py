"""Making tensors."""

from typing import Any

import numpy as np

from tapeflow._native import Cell
from tapeflow.core import arrays, dtypes
from tapeflow.core.sizes import to_dims
from tapeflow.core.tensor import Tensor, TensorType
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.op import op
from tapeflow.primitives import constants, elementwise, layout


def constant(value: Any, dtype: Any = None, shape: Any = None, name: str = "Const") -> Tensor:
    """Returns a tensor with a copy of `value`. A scalar is repeated to fill `shape`."""
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(value, Tensor | Cell) and shape is None:
        return identity(to_tensor(value, dtype))
    array = arrays.to_array(value, dtype)
    if shape is not None:
        dims = to_dims(shape)
        if array.size == 1:
            return layout.broadcast(constants.constant(array.reshape(())), dims)
        if array.size != np.prod(dims):
            raise TypeError(f"constant: {array.size} values do not fill shape {list(dims)}")
        array = array.reshape(dims)
    return constants.constant(array)


@op()
def zeros(shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> Tensor:
    """Returns zeros, which are False for bool and empty for strings."""
    return layout.zeros(TensorType(dtypes.as_dtype(dtype), to_dims(shape)))


@op()
def ones(shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> Tensor:
    """Returns a tensor full of ones."""
    return layout.full(to_dims(shape), 1, dtypes.as_dtype(dtype))


@op("input")
def zeros_like(input: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Returns zeros of the shape of `input`."""
    x = to_tensor(input)
    return zeros(x.dims, dtype or x.dtype)


@op("input")
def ones_like(input: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Returns ones of the shape of `input`."""
    x = to_tensor(input)
    return ones(x.dims, dtype or x.dtype)


@op("input")
def identity(input: Any, name: str | None = None) -> Tensor:
    """Returns a new tensor of the same value."""
    return elementwise.identity(to_tensor(input))


@op("input")
def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    """Returns the same value, which derivatives treat as a constant."""
    return elementwise.stop_gradient(to_tensor(input))
