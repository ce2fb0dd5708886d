"""Conversions between eager tensors, NumPy arrays and Python values."""

from typing import Any

import numpy as np

import tapeflow._native as _native
from tapeflow._native import Tensor, TensorType
from tapeflow.core import dtypes
from tapeflow.core.dtypes import DType

# Data may move to a later kind by itself, but never back.
_KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_PYTHON_DEFAULTS = {dtypes.float64: dtypes.float32, dtypes.int64: dtypes.int32}


def from_numpy(array: np.ndarray, copy: bool = True) -> Tensor:
    """Makes an eager tensor. Without `copy`, nobody may write to `array` afterwards."""
    dtype = dtypes.as_dtype(array.dtype)
    if dtype is dtypes.string:
        # The tensor holds pointers, so the array has to stay alive to own the objects.
        data, copy = _to_bytes(array), False
    else:
        data = np.require(array, dtype.numpy, ["C", "A"])
        copy = copy and np.may_share_memory(data, array)
    return _native.from_buffer(TensorType(dtype, array.shape), data, copy)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A read-only view of an eager tensor's data."""
    if type(tensor) is not Tensor:
        _native.hooks["reject"](tensor)
    if tensor.dtype is not dtypes.string:
        return np.frombuffer(tensor, tensor.dtype.numpy).reshape(tensor.dims)  # type: ignore[call-overload, no-any-return]
    view: np.ndarray = tensor._owner.reshape(tensor.dims).view()
    view.flags.writeable = False
    return view


def _to_bytes(array: np.ndarray) -> np.ndarray:
    result = np.empty(array.size, object)
    for i, item in enumerate(array.flat):
        if not isinstance(item, str | bytes):
            raise ValueError(f"cannot convert {item!r}, a {type(item).__name__}, to a tensor")
        result[i] = item.encode() if isinstance(item, str) else bytes(item)
    return result.reshape(array.shape)


def read(value: Any) -> tuple[np.ndarray, DType]:
    """The data of a value at full precision, and the dtype it gets when none is asked for."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"cannot convert a ragged sequence to a tensor: {error}") from None
    if array.dtype.kind in "OSUT":
        return _to_bytes(np.asarray(value, object)), dtypes.string
    dtype = dtypes.as_dtype(array.dtype)
    if dtype not in _PYTHON_DEFAULTS or _has_own_dtype(value):
        return array, dtype
    if dtype.is_integer and array.size and max(-1 - int(array.min()), int(array.max())) >= 2**31:
        return array, dtype
    return array, _PYTHON_DEFAULTS[dtype]


def _has_own_dtype(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return hasattr(value, "__array__") or isinstance(value, memoryview)


def converts(source: DType, target: DType) -> bool:
    """Whether Python or NumPy data of one dtype may stand for a tensor of another."""
    if dtypes.string in (source, target):
        return source is target
    return _KIND_ORDER[source.kind] <= _KIND_ORDER[target.kind]


def to_array(value: Any, dtype: DType | None = None) -> np.ndarray:
    """The data that `value` has as a tensor of `dtype`, or of its default dtype."""
    array, default = read(value)
    dtype = dtype or default
    if array.size and not converts(default, dtype):
        raise TypeError(f"cannot convert {default.name} data to a tensor of dtype {dtype.name}")
    with np.errstate(over="ignore"):
        return array.astype(dtype.numpy, copy=False)
