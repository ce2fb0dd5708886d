"""Lists as NumPy references see them."""

from collections.abc import Iterable, Sequence

import numpy as np

import tapeflow._src._native as _native
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.types import Tensor, TensorType, is_list


class HostList(np.ndarray):
    """A vector of objects: arrays, other such lists, and None for each hole."""

    @classmethod
    def of(cls, items: Iterable[np.ndarray | None] = ()) -> "HostList":
        return np.fromiter(items, object).view(cls)


def item_at(items: np.ndarray, position: int) -> np.ndarray | None:
    return items[position] if position < len(items) else None


def host_zeros(value_type: TensorType) -> np.ndarray:
    if is_list(value_type):
        return HostList.of()
    dtype = value_type.dtype
    return np.full(value_type.dims, b"" if dtype is dtypes.string else 0, dtype.numpy)


def _unpack_items(items: Tensor) -> Sequence[Tensor | None]:
    """The items of an eager list, with None for each hole."""
    assert is_list(items.type)
    item = items.type.item
    return _native.unpack_list(
        items, lambda dims: item if is_list(item) else TensorType(item.dtype, dims)
    )


def to_host(value: Tensor) -> np.ndarray:
    """Like `to_numpy`, for lists too."""
    if not is_list(value.type):
        return to_numpy(value)
    return HostList.of(None if x is None else to_host(x) for x in _unpack_items(value))


def from_host(array: np.ndarray, value_type: TensorType) -> Tensor:
    """Like `from_numpy`, for lists too."""
    if not is_list(value_type):
        return from_numpy(np.asarray(array, value_type.dtype.numpy))
    items = [None if x is None else from_host(x, value_type.item) for x in array]
    return _native.pack_list(value_type, items)
