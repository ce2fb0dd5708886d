"""Static shapes and tensor signatures, as users see them."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from tapeflow._src._native import TensorType
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import UNKNOWN, Dims


def _to_size(size: Any) -> int | None:
    size = size.value if isinstance(size, Dimension) else size
    if size is None or size is UNKNOWN:
        return None
    if (index := operator.index(size)) < 0:
        raise ValueError(f"a size must not be negative, got {index}")
    return index


@dataclasses.dataclass(frozen=True, eq=False)
class Dimension:
    """One size of a shape, whose `value` may be None."""

    value: int | None

    def __index__(self) -> int:
        return operator.index(self.value)  # type: ignore[arg-type]

    def __eq__(self, other: object) -> bool:
        return self.value == getattr(other, "value", other)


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

    @classmethod
    def _of(cls, tensor_type: TensorType) -> "TensorShape":
        if not tensor_type.concrete:
            return cls(tensor_type.dims)
        shape = object.__new__(cls)  # These sizes need no checks, and `x.shape` is asked often.
        shape._sizes = tensor_type.dims
        return shape

    def _known(self) -> tuple[int | None, ...]:
        if self._sizes is None:
            raise ValueError("this shape has an unknown rank")
        return self._sizes

    @property
    def rank(self) -> int | None:
        """The number of axes, or None."""
        return None if self._sizes is None else len(self._sizes)

    ndims = rank

    @property
    def dims(self) -> list["Dimension"] | None:
        """The sizes as objects with a `value`, or None if the rank is unknown."""
        return None if self._sizes is None else list(map(Dimension, self._sizes))

    def as_list(self) -> list[Any]:
        """Returns the sizes. The rank must be known."""
        return list(self._known())

    def is_fully_defined(self) -> bool:
        """Returns whether the rank and every size are known."""
        return self._sizes is not None and None not in self._sizes

    def num_elements(self) -> int | None:
        """Returns the product of the sizes, or None unless all are known."""
        return math.prod(self.as_list()) if self.is_fully_defined() else None

    def merge_with(self, other: Any) -> "TensorShape":
        """Returns all that the two shapes say. ValueError if they contradict each other."""
        return TensorShape(sizes.merge_dims(dims_of(self), dims_of(other)))

    def most_specific_compatible_shape(self, other: Any) -> "TensorShape":
        """Returns what the two shapes have in common."""
        return TensorShape(sizes.common_dims(dims_of(self), dims_of(other)))

    def most_specific_common_supertype(self, others: Iterable[Any]) -> "TensorShape":
        """Returns what this shape has in common with all of `others`."""
        return functools.reduce(TensorShape.most_specific_compatible_shape, others, self)

    def is_subtype_of(self, other: Any) -> bool:
        """Returns whether this shape says all that `other` does."""
        return self.most_specific_compatible_shape(other) == other

    def is_compatible_with(self, other: Any) -> bool:
        """Returns whether one tensor could have both shapes."""
        a, b = dims_of(self), dims_of(other)
        return a is None or b is None or (len(a) == len(b) and all(map(sizes.compatible, a, b)))

    def with_rank(self, rank: int | None) -> "TensorShape":
        """Returns the shape with this rank. ValueError if it has another."""
        if rank is not None and self.rank not in (None, rank):
            raise ValueError(f"shape {self} must have rank {rank}")
        return self if rank is None else self.merge_with([None] * rank)

    def with_rank_at_least(self, rank: int) -> "TensorShape":
        """Returns the shape. ValueError if its rank is known to be lower."""
        if self.rank is not None and self.rank < rank:
            raise ValueError(f"shape {self} must have rank at least {rank}")
        return self

    def with_rank_at_most(self, rank: int) -> "TensorShape":
        """Returns the shape. ValueError if its rank is known to be higher."""
        if self.rank is not None and self.rank > rank:
            raise ValueError(f"shape {self} must have rank at most {rank}")
        return self

    def assert_has_rank(self, rank: int) -> None:
        """Raises ValueError if the shape is known to have another rank."""
        self.with_rank(rank)

    def assert_same_rank(self, other: Any) -> None:
        """Raises ValueError if the ranks are known to differ."""
        self.with_rank(TensorShape(other).rank)

    def assert_is_compatible_with(self, other: Any) -> None:
        """Raises ValueError if the shapes contradict each other."""
        self.merge_with(other)

    def assert_is_fully_defined(self) -> None:
        """Raises ValueError if the rank or a size is unknown."""
        if not self.is_fully_defined():
            raise ValueError(f"shape {self} is not fully defined")

    def concatenate(self, other: Any) -> "TensorShape":
        """Returns these sizes, followed by those of `other`."""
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
        """Returns the spec with the shape and dtype of a tensor."""
        return cls(tensor.shape, tensor.dtype, name)

    @classmethod
    def from_spec(cls, spec: "TensorSpec", name: str | None = None) -> "TensorSpec":
        """Returns a copy, under another name if one is given."""
        return cls(spec.shape, spec.dtype, name or spec.name)

    def is_compatible_with(self, spec_or_tensor: Any) -> bool:
        """Returns whether the dtypes are equal and the shapes do not contradict each other."""
        same_dtype = self.dtype == spec_or_tensor.dtype
        return bool(same_dtype) and self.shape.is_compatible_with(spec_or_tensor.shape)

    def is_subtype_of(self, other: "TensorSpec") -> bool:
        """Returns whether every tensor that fits this spec fits `other`."""
        return self.dtype is other.dtype and self.shape.is_subtype_of(other.shape)

    def most_specific_common_supertype(self, others: Iterable["TensorSpec"]) -> Any:
        """Returns the narrowest spec that covers all, or None if their dtypes differ."""
        specs = list(others)
        if any(spec.dtype is not self.dtype for spec in specs):
            return None
        shape = self.shape.most_specific_common_supertype(spec.shape for spec in specs)
        named = all(spec.name == self.name for spec in specs)
        return TensorSpec(shape, self.dtype, self.name if named else None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype!r}, name={self.name!r})"
