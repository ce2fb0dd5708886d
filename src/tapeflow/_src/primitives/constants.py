"""Primitives that have no inputs."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tapeflow._src._native import current_trace, placed
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.primitive import Arrays, Primitive
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.ir.types import Tensor, TensorType

if TYPE_CHECKING:
    from numpy.typing import ArrayLike  # It would slow `import tapeflow`.


class Frozen:
    """An array as a parameter: never written, and compared by its contents."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.type = TensorType(dtypes.as_dtype(array.dtype), array.shape)

    @functools.cached_property
    def _contents(self) -> tuple[bytes, ...] | bytes:
        is_text = self.type.dtype is dtypes.string
        return tuple(self.array.ravel()) if is_text else self.array.tobytes()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Frozen):
            return False
        return self.type is other.type and self._contents == other._contents

    def __hash__(self) -> int:
        return hash(self._contents)

    def __repr__(self) -> str:
        return str(self.array) if self.array.size == 1 else "[...]"


class ConstantParams(NamedTuple):
    value: Frozen


class Constant(Primitive[ConstantParams]):
    name = "constant"
    cheap = True

    def __call__(self, value: "ArrayLike", dtype: DType | None = None) -> Tensor:
        """A tensor with a copy of `value`, whose own dtype it has unless `dtype` is given."""
        if isinstance(value, SymbolicSize):
            return size_constant(value, dtype or dtypes.int64)
        array = np.asarray(value) if dtype is None else np.asarray(value).astype(dtype.numpy)
        if current_trace() is None:
            return placed(from_numpy(array))
        return self.bind(params=ConstantParams(Frozen(array.copy() if dtype is None else array)))

    def infer(self, types: Sequence[TensorType], params: ConstantParams) -> TensorType:
        return params.value.type

    def reference(self, arrays: Sequence[np.ndarray], params: ConstantParams) -> Arrays:
        return params.value.array


class SizeParams(NamedTuple):
    size: int
    dtype: DType


class SizeConstant(Primitive[SizeParams]):
    """A scalar whose value is a size. Unlike a constant, it may differ within a template."""

    name = "size"
    cheap = yields_sizes = True
    size_fields = ("size",)

    def __call__(self, size: int, dtype: DType) -> Tensor:
        if current_trace() is None:
            return constant(size, dtype)
        return self.bind(params=SizeParams(size, dtype))

    def infer(self, types: Sequence[TensorType], params: SizeParams) -> TensorType:
        return TensorType(params.dtype, ())

    def reference(self, arrays: Sequence[np.ndarray], params: SizeParams) -> Arrays:
        return np.array(params.size)

    def expand(self, inputs: Sequence[Tensor], params: SizeParams) -> Tensor:
        symbolic = isinstance(params.size, SymbolicSize)
        return NotImplemented if symbolic else constant(params.size, params.dtype)


class IotaParams(NamedTuple):
    length: int
    dtype: DType


class Iota(Primitive[IotaParams]):
    """The vector 0, 1, ... of a given length."""

    name = "iota"
    size_fields = ("length",)
    cheap = True

    def __call__(self, length: int, dtype: DType = dtypes.int32) -> Tensor:
        return self.bind(params=IotaParams(length, dtype))

    def infer(self, types: Sequence[TensorType], params: IotaParams) -> TensorType:
        return TensorType(params.dtype, (params.length,))

    def reference(self, arrays: Sequence[np.ndarray], params: IotaParams) -> Arrays:
        return np.arange(params.length)


constant, size_constant, iota = Constant(), SizeConstant(), Iota()
