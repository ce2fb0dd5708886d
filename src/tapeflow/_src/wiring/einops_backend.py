"""Teaches einops our tensors. It finds a back end among the subclasses of its AbstractBackend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from einops._backends import AbstractBackend

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import creation, rearrange, shapes
from tapeflow._src.ops.linalg.einsum import einsum
from tapeflow._src.ops.math import reductions

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "all": reductions.reduce_all,
    "any": reductions.reduce_any,
    "max": reductions.reduce_max,
    "mean": reductions.reduce_mean,
    "min": reductions.reduce_min,
    "prod": reductions.reduce_prod,
    "sum": reductions.reduce_sum,
}


class _Length:
    """An unknown size. `unpack` compares sizes with -1, which a traced tensor cannot answer."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __tf_tensor__(self, dtype: DType | None = None, name: str | None = None) -> Tensor:
        return self.tensor

    def __add__(self, other: int | _Length) -> _Length:
        return _Length(self.tensor + to_tensor(other))

    def __mul__(self, other: int | _Length) -> _Length:
        return _Length(self.tensor * to_tensor(other))

    __radd__, __rmul__ = __add__, __mul__


class _Shape(tuple[Any, ...]):
    """Ints, and tensors for unknown sizes. `pack` keeps slices of it for `unpack`."""

    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        found = super().__getitem__(key)
        if not isinstance(key, slice):
            return found
        return tuple(_Length(n) if isinstance(n, Tensor) else n for n in found)


class TapeflowBackend(AbstractBackend):
    framework_name = "tapeflow"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor | VariableBase)

    def from_numpy(self, x: np.ndarray) -> Tensor:
        return to_tensor(x)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return np.array(x)

    def arange(self, start: int, stop: int) -> Tensor:
        return creation.range(start, stop)

    def shape(self, x: Tensor) -> tuple[int | Tensor, ...]:
        if x.shape.rank is None:
            raise ValueError("einops needs the rank of a tensor; give it with tf.ensure_shape")
        if x.shape.is_fully_defined():
            return tuple(x.shape)
        sizes = shapes.shape(x)
        return _Shape(sizes[axis] if n is None else n for axis, n in enumerate(x.shape))

    def reshape(self, x: Tensor, shape: Sequence[int | Tensor]) -> Tensor:
        return shapes.reshape(x, shape)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return shapes.transpose(x, axes)

    def reduce(self, x: Tensor, operation: str, axes: Sequence[int]) -> Tensor:
        return _REDUCTIONS[operation](x, axes)

    def stack_on_zeroth_dimension(self, tensors: list[Tensor]) -> Tensor:
        return shapes.stack(tensors)

    def add_axis(self, x: Tensor, new_position: int) -> Tensor:
        return shapes.expand_dims(x, new_position)

    def tile(self, x: Tensor, repeats: Sequence[int | Tensor]) -> Tensor:
        return rearrange.tile(x, repeats)

    def concat(self, tensors: list[Tensor], axis: int) -> Tensor:
        return shapes.concat(tensors, axis)

    def is_float_type(self, x: Tensor) -> bool:
        return x.dtype.differentiable

    def einsum(self, pattern: str, *x: Tensor) -> Tensor:
        return einsum(pattern, *x)
