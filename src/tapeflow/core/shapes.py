"""Static shapes and tensor signatures, as users see them."""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from tapeflow._native import TensorType
from tapeflow.core import dtypes, sizes
from tapeflow.core.sizes import UNKNOWN, Dims


def _to_size(size: Any) -> int | None:
    if size is None or size is UNKNOWN:
        return None
    if (index := operator.index(size)) < 0:
        raise ValueError(f"a size must not be negative, got {index}")
    return index


class TensorShape:
    """What is known of a tensor's shape: any size may be None, and so may the rank."""

    __slots__ = ("_sizes",)

    def __init__(self, dims: Any) -> None:
        if isinstance(dims, TensorShape):
            self._sizes: tuple[int | None, ...] | None = dims._sizes
        elif dims is None:
            self._sizes = None
        else:
            many = isinstance(dims, Iterable) and getattr(dims, "ndim", True)
            self._sizes = tuple(map(_to_size, dims if many else [dims]))

    def _known(self) -> tuple[int | None, ...]:
        if self._sizes is None:
            raise ValueError("this shape has an unknown rank")
        return self._sizes

    @property
    def rank(self) -> int | None:
        return None if self._sizes is None else len(self._sizes)

    ndims = rank

    def as_list(self) -> list[Any]:
        return list(self._known())

    def is_fully_defined(self) -> bool:
        return self._sizes is not None and None not in self._sizes

    def num_elements(self) -> int | None:
        return math.prod(self.as_list()) if self.is_fully_defined() else None

    def merge_with(self, other: Any) -> "TensorShape":
        return TensorShape(sizes.merge_dims(dims_of(self), dims_of(other)))

    def most_specific_compatible_shape(self, other: Any) -> "TensorShape":
        return TensorShape(sizes.common_dims(dims_of(self), dims_of(other)))

    def is_compatible_with(self, other: Any) -> bool:
        a, b = dims_of(self), dims_of(other)
        return a is None or b is None or (len(a) == len(b) and all(map(sizes.compatible, a, b)))

    def assert_is_compatible_with(self, other: Any) -> None:
        self.merge_with(other)

    def concatenate(self, other: Any) -> "TensorShape":
        a, b = self._sizes, TensorShape(other)._sizes
        return TensorShape(None if a is None or b is None else a + b)

    __add__ = concatenate

    def __radd__(self, other: Any) -> "TensorShape":
        return TensorShape(other).concatenate(self)

    def __len__(self) -> int:
        return len(self._known())

    def __bool__(self) -> bool:
        return self._sizes is not None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._known())

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return TensorShape(None if self._sizes is None else self._sizes[key])
        return None if self._sizes is None else self._sizes[key]

    def __eq__(self, other: object) -> bool:
        try:
            return self._sizes == TensorShape(other)._sizes
        except (TypeError, ValueError):
            return NotImplemented

    def __hash__(self) -> int:
        return hash(self._sizes)

    def __repr__(self) -> str:
        return f"TensorShape({None if self._sizes is None else list(self._sizes)})"

    def __str__(self) -> str:
        return "<unknown>" if self._sizes is None else str(self._sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorShape, (self._sizes,)


def dims_of(shape: Any) -> Dims | None:
    """Anything that TensorShape accepts, in the form that TensorType takes."""
    known = TensorShape(shape)._sizes
    return None if known is None else tuple(UNKNOWN if size is None else size for size in known)


class TensorSpec:
    """A dtype and a partly known shape, which stand for any tensor that has them."""

    def __init__(self, shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> None:
        self.shape, self.dtype, self.name = TensorShape(shape), dtypes.as_dtype(dtype), name

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, dims_of(self.shape))

    @classmethod
    def from_tensor(cls, tensor: Any, name: str | None = None) -> "TensorSpec":
        return cls(tensor.shape, tensor.dtype, name)

    def is_compatible_with(self, spec_or_tensor: Any) -> bool:
        same_dtype = self.dtype == spec_or_tensor.dtype
        return bool(same_dtype) and self.shape.is_compatible_with(spec_or_tensor.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype!r}, name={self.name!r})"
