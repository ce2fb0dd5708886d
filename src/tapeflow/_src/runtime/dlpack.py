"""Sharing memory with other libraries through DLPack."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

import tapeflow._src._native as _native
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.runtime.devices import Accelerator
from tapeflow._src.util.errors import InvalidArgumentError

Capsule = object  # Python has no name for the class of capsules before 3.13.
_HOST = (1, 0)
# DLPack's type codes, in order. It has opaque pointers at 3.
_FAMILIES = ("int", "uint", "float", None, "bfloat", "complex", "bool")


@runtime_checkable
class SupportsDLPack(Protocol):
    def __dlpack__(self, *, max_version: tuple[int, int] | None = None) -> object: ...


def _code(dtype: dtypes.DType) -> int:
    family = dtype.name.rstrip("0123456789")
    if family not in _FAMILIES:
        raise BufferError(f"DLPack has no type for {dtype.name}")
    return _FAMILIES.index(family)


def _make_type(code: int, bits: int, lanes: int, dims: tuple[int, ...]) -> TensorType:
    family = _FAMILIES[code] if code < len(_FAMILIES) and lanes == 1 else None
    try:
        dtype = dtypes.as_dtype("bool" if (family, bits) == ("bool", 8) else f"{family}{bits}")
    except TypeError:
        raise BufferError(f"there is no dtype for {lanes} x {bits} bits of code {code}") from None
    return TensorType(dtype, dims)


def location(tensor: Tensor) -> tuple[int, int]:
    """DLPack's numbers for the device that holds a tensor."""
    device = tensor._device
    return device.dlpack_location if isinstance(device, Accelerator) else _HOST


def export(
    tensor: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Capsule:
    """Returns a capsule of the tensor's memory, which is read-only unless it is a `copy`."""
    here, code = location(tensor), _code(tensor.dtype)
    target = tuple(dl_device or here)
    if target != here and (target != _HOST or copy is False):
        raise BufferError(f"cannot export a tensor from DLPack device {here} to {target}")
    if isinstance(device := tensor._device, Accelerator) and target != _HOST:
        return device.export(device.upload(tensor) if copy else tensor, stream)
    if stream is not None:
        raise BufferError("a tensor in host memory is not on any stream")
    versioned = max_version is not None and max_version[0] >= 1
    return _native.to_dlpack(tensor, code, versioned, bool(copy))


class Sharing:
    """The methods of Tensor that other libraries' `from_dlpack` calls."""

    __dlpack__ = export
    __dlpack_device__ = location


def to_dlpack(tf_tensor: Tensor) -> Capsule:
    """Shares a tensor's memory with another library.

    Tensors are immutable, so the consumer must not write to the memory. Libraries that take any
    object with `__dlpack__`, such as NumPy, can be given the tensor itself.

    Args:
        tf_tensor: An eager tensor of any dtype but string.

    Returns:
        A DLPack capsule, which can be consumed once.
    """
    if not isinstance(tf_tensor, Tensor):
        raise InvalidArgumentError(f"to_dlpack takes a tensor, not a {type(tf_tensor).__name__}")
    return export(tf_tensor)


def _capsule_of(array: SupportsDLPack) -> Capsule:
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:  # The producer is older than version 1.
        return array.__dlpack__()


def from_dlpack(dlcapsule: Capsule | SupportsDLPack) -> Tensor:
    """Makes a tensor over the memory of another library's array.

    Row-major data is shared, and must not change afterwards. Other layouts are copied.

    Args:
        dlcapsule: A DLPack capsule of host memory, or an array that has `__dlpack__`.

    Returns:
        A tensor with the same shape, dtype and values.

    Raises:
        BufferError: If no dtype fits the data.

    Examples:
        >>> x = tf.experimental.dlpack.from_dlpack(np.arange(3.0))
        >>> np.from_dlpack(x + 1)
        array([1., 2., 3.])
    """
    if isinstance(dlcapsule, SupportsDLPack):
        dlcapsule = _capsule_of(dlcapsule)
    return _native.from_dlpack(dlcapsule, _make_type)
