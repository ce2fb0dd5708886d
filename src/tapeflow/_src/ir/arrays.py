"""Conversions between eager tensors, NumPy arrays and Python values."""

import numbers
import reprlib
from typing import NoReturn

import numpy as np

import tapeflow._src._native as _native
from tapeflow._src._native import Tensor, TensorType
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType

# Data may move to a later kind by itself, but never back.
_KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_INT32 = range(-(2**31), 2**31)
_FEW = 32  # So few elements that Python looks at them sooner than NumPy can start.


def from_numpy(array: np.ndarray, copy: bool = True) -> Tensor:
    """Makes an eager tensor. Without `copy`, nobody may write to `array` afterwards."""
    dtype = dtypes.as_dtype(array.dtype)
    if dtype is dtypes.string:
        # The tensor holds pointers, so the array has to stay alive to own the objects.
        data, copy = _to_bytes(array), False
    else:
        data = np.asarray(array, dtype.numpy, "C")
        copy = (copy and (data is array or data.base is not None)) or not data.flags.aligned
    return _native.from_buffer(TensorType(dtype, array.shape), data, copy)


def from_common(value: object, dtype: dtypes.DTypeLike | None) -> Tensor | None:
    """A quick eager copy of the commonest data. None for whatever needs `to_array`, or a trace."""
    if _native.current_trace() is not None:
        return None
    tensor = _native.from_numbers(value, dtype)
    return None if tensor is None else _native.placed(tensor)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A read-only view of an eager tensor's data."""
    if type(tensor) is not Tensor:
        _native.current_hooks().reject(tensor)
    if tensor.dtype is not dtypes.string:
        return np.frombuffer(tensor, tensor.dtype.numpy).reshape(tensor.dims)  # type: ignore[call-overload, no-any-return]
    view: np.ndarray = tensor._owner.reshape(tensor.dims).view()
    view.flags.writeable = False
    return view


def _refuse(item: object) -> NoReturn:
    raise ValueError(f"cannot convert {reprlib.repr(item)}, a {type(item).__name__}, to a tensor")


def _to_bytes(array: np.ndarray) -> np.ndarray:
    result = np.empty(array.size, object)
    for i, item in enumerate(array.ravel()):
        if not isinstance(item, str | bytes):
            _refuse(item)
        result[i] = item.encode() if isinstance(item, str) else bytes(item)
    return result.reshape(array.shape)


def _from_objects(array: np.ndarray) -> np.ndarray:
    """Bytes or numbers, from objects such as those of a pandas table with mixed columns."""
    if not array.size or isinstance(array.ravel()[0], str | bytes):
        return _to_bytes(array)
    for item in array.ravel():
        if not isinstance(item, numbers.Complex | np.bool_):
            _refuse(item)
    result = np.array(array.tolist())
    return result.astype(np.float64) if result.dtype == object else result


def read(value: object) -> tuple[np.ndarray, DType]:
    """The data of a value at full precision, and the dtype it gets when none is asked for."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"cannot convert a ragged sequence to a tensor: {error}") from None
    if array.dtype.kind in "OSUT":
        array = _from_objects(np.asarray(value, object))
    try:
        dtype = dtypes.as_dtype(array.dtype)
    except TypeError:
        raise ValueError(f"no tensor has elements of NumPy's type {array.dtype}") from None
    if _is_array(value):
        return array, dtype
    if dtype is dtypes.int64:
        return array, dtypes.int32 if _fits_int32(array) else dtype
    return _read_floats(value, array) if dtype is dtypes.float64 else (array, dtype)


def has_data(value: object) -> bool:
    """Whether NumPy reads a value through one of its protocols, or as a buffer."""
    kind = type(value)
    return any(hasattr(kind, name) for name in _ARRAY_PROTOCOLS) or _native.has_buffer(value)


def _is_array(value: object) -> bool:
    """Whether a value has a dtype of its own, unlike Python's numbers and sequences."""
    if type(value) in (list, tuple, float, int):
        return False
    return hasattr(value, "__array__") or has_data(value)


def _fits_int32(array: np.ndarray) -> bool:
    if array.size <= _FEW:
        return all(map(_INT32.__contains__, array.ravel().tolist()))
    return int(array.min()) in _INT32 and int(array.max()) in _INT32


def _read_floats(value: object, array: np.ndarray) -> tuple[np.ndarray, DType]:
    """Finishes reading Python data that NumPy took for float64. Its first number decides."""
    first = value
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    if type(first) is int and array.min() >= 0 and 2**63 <= array.max() <= 2**64:
        # NumPy makes floats of integers, if only some of them need to be unsigned.
        exact = np.asarray(value, object)
        if all(type(item) is int and item < 2**64 for item in exact.ravel()):
            return exact.astype(np.uint64), dtypes.uint64
    dtype = read(first)[1] if _is_array(first) else dtypes.float32
    return array, dtype if dtype.is_floating else dtypes.float32


def converts(source: DType, target: DType) -> bool:
    """Whether Python or NumPy data of one dtype may stand for a tensor of another."""
    if source is dtypes.string or target is dtypes.string:
        return source is target
    return _KIND_ORDER[source.kind] <= _KIND_ORDER[target.kind]


def to_array(value: object, dtype: DType | None = None) -> np.ndarray:
    """The data that `value` has as a tensor of `dtype`, or of its default dtype.

    As in TensorFlow, a NumPy array is cast to any numeric dtype that is asked for.
    """
    if type(value) is float and (dtype is None or dtype is dtypes.float32) and abs(value) < 1e38:
        return np.array(value, np.float32)
    if type(value) is int and (dtype is None or dtype is dtypes.int32) and value in _INT32:
        return np.array(value, np.int32)
    if type(value) is int and dtype is None and not -(2**63) <= value < 2**64:
        raise ValueError(f"no integer dtype holds {value}")
    array, default = read(value)
    dtype = dtype or default
    if array.dtype == dtype.numpy:
        return array
    if array.size and not converts(default, dtype):
        real = default.kind in "biuf" and dtype.kind in "biuf"
        if not (real and isinstance(value, np.ndarray | np.generic)):
            raise TypeError(f"cannot convert {default.name} data to a tensor of dtype {dtype.name}")
    if default.is_integer and dtype.is_integer:
        return array.astype(dtype.numpy)  # Which warns of nothing, and so is spared the slow guard.
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype.numpy)
