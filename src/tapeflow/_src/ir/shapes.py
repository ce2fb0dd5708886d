"""Static shapes and tensor signatures, as users see them."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, SupportsIndex, TypeAlias, cast

from tapeflow._src._native import TensorType
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import UNKNOWN, Dims
from tapeflow._src.util import nest

# What TensorShape takes: sizes of which any may be None, one size, or None for an unknown rank.
PartialShape: TypeAlias = Iterable[SupportsIndex | None] | SupportsIndex | None


def _to_size(size: SupportsIndex | None) -> int | None:
    size = size.value if isinstance(size, Dimension) else size
    if size is None or size is UNKNOWN:
        return None
    if (index := sizes.to_size(size)) < 0:
        raise ValueError(f"a size must not be negative, got {index}")
    return cast(int, index)


@dataclasses.dataclass(frozen=True, eq=False)
class Dimension:
    """One size of a shape, whose `value` may be None."""

    value: int | None

    def __index__(self) -> int:
        return operator.index(self.value)  # type: ignore[arg-type]

    def __eq__(self, other: object) -> bool:
        return self.value == (other.value if isinstance(other, Dimension) else other)


class TensorShape:
    """What is known of a tensor's shape: any size may be None, and so may the rank.

    A shape is immutable. Index it, slice it and iterate over it like a tuple, and compare it with
    any sequence. A shape of unknown rank is false, and has no length. For sizes that are only known
    when a function runs, use `tf.shape`.

    Args:
        dims: The sizes, of which any may be None. One number stands for a vector, and None for an
            unknown rank.

    Examples:
        >>> shape = tf.TensorShape([None, 3])
        >>> shape.rank, shape[1], shape.is_fully_defined()
        (2, 3, False)
        >>> shape.merge_with([2, None]) + [4]
        TensorShape([2, 3, 4])
    """

    __slots__ = ("_sizes",)

    def __init__(self, dims: PartialShape) -> None:
        if isinstance(dims, TensorShape):
            self._sizes: tuple[int | None, ...] | None = dims._sizes
        elif dims is None:
            self._sizes = None
        else:
            self._sizes = tuple(map(_to_size, sizes.as_vector(dims)))

    @classmethod
    def _of(cls, tensor_type: TensorType) -> TensorShape:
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
        """The number of axes, or None if that is unknown."""
        return None if self._sizes is None else len(self._sizes)

    ndims = rank

    @property
    def dims(self) -> list[Dimension] | None:
        """The sizes as objects with a `value`, or None if the rank is unknown."""
        return None if self._sizes is None else list(map(Dimension, self._sizes))

    def as_list(self) -> list[Any]:
        """Lists the sizes.

        Returns:
            An int for each known size, and None for each other.

        Raises:
            ValueError: If the rank is unknown.
        """
        return list(self._known())

    def is_fully_defined(self) -> bool:
        """Returns whether the rank and every size are known."""
        return self._sizes is not None and None not in self._sizes

    def num_elements(self) -> int | None:
        """Returns the product of the sizes, or None unless all are known."""
        return math.prod(self.as_list()) if self.is_fully_defined() else None

    def merge_with(self, other: PartialShape) -> TensorShape:
        """Combines what two shapes say of one tensor.

        Args:
            other: A shape, or anything that the constructor takes.

        Returns:
            The shape with every size that either knows.

        Raises:
            ValueError: If they contradict each other.
        """
        return TensorShape(sizes.merge_dims(dims_of(self), dims_of(other)))

    def most_specific_compatible_shape(self, other: PartialShape) -> TensorShape:
        """Keeps what two shapes have in common.

        Args:
            other: A shape, or anything that the constructor takes.

        Returns:
            A shape with None where they differ, and of unknown rank if their ranks do.
        """
        return TensorShape(sizes.common_dims(dims_of(self), dims_of(other)))

    def most_specific_common_supertype(self, others: Iterable[PartialShape]) -> TensorShape:
        """Keeps what this shape has in common with several others.

        Args:
            others: The other shapes.

        Returns:
            A shape with None where any differ, and of unknown rank if their ranks do.
        """
        return functools.reduce(TensorShape.most_specific_compatible_shape, others, self)

    def is_subtype_of(self, other: PartialShape) -> bool:
        """Tells whether this shape says all that `other` does.

        Args:
            other: A shape, or anything that the constructor takes.

        Returns:
            True if every tensor that fits this shape fits `other`.
        """
        return self.most_specific_compatible_shape(other) == other

    def is_compatible_with(self, other: PartialShape) -> bool:
        """Tells whether one tensor could have both shapes.

        Args:
            other: A shape, or anything that the constructor takes.

        Returns:
            False if the ranks, or a pair of sizes, are known to differ.
        """
        a, b = dims_of(self), dims_of(other)
        return a is None or b is None or (len(a) == len(b) and all(map(sizes.compatible, a, b)))

    def with_rank(self, rank: int | None) -> TensorShape:
        """Adds a known rank to the shape.

        Args:
            rank: A number of axes, or None to add nothing.

        Returns:
            The shape with that rank.

        Raises:
            ValueError: If it has another.
        """
        if rank is not None and self.rank not in (None, rank):
            raise ValueError(f"shape {self} must have rank {rank}")
        return self if rank is None else self.merge_with([None] * rank)

    def with_rank_at_least(self, rank: int) -> TensorShape:
        """Checks a lower bound on the rank.

        Args:
            rank: A number of axes.

        Returns:
            This shape.

        Raises:
            ValueError: If its rank is known to be lower.
        """
        if self.rank is not None and self.rank < rank:
            raise ValueError(f"shape {self} must have rank at least {rank}")
        return self

    def with_rank_at_most(self, rank: int) -> TensorShape:
        """Checks an upper bound on the rank.

        Args:
            rank: A number of axes.

        Returns:
            This shape.

        Raises:
            ValueError: If its rank is known to be higher.
        """
        if self.rank is not None and self.rank > rank:
            raise ValueError(f"shape {self} must have rank at most {rank}")
        return self

    def assert_has_rank(self, rank: int) -> None:
        """Raises ValueError if the shape is known to have another rank.

        Args:
            rank: A number of axes.
        """
        self.with_rank(rank)

    def assert_same_rank(self, other: PartialShape) -> None:
        """Raises ValueError if the ranks are known to differ.

        Args:
            other: A shape, or anything that the constructor takes.
        """
        self.with_rank(TensorShape(other).rank)

    def assert_is_compatible_with(self, other: PartialShape) -> None:
        """Raises ValueError if the shapes contradict each other.

        Args:
            other: A shape, or anything that the constructor takes.
        """
        self.merge_with(other)

    def assert_is_fully_defined(self) -> None:
        """Raises ValueError if the rank or a size is unknown."""
        if not self.is_fully_defined():
            raise ValueError(f"shape {self} is not fully defined")

    def concatenate(self, other: PartialShape) -> TensorShape:
        """Joins two shapes, as `+` does.

        Args:
            other: A shape, or anything that the constructor takes.

        Returns:
            These sizes, followed by those of `other`. The rank is unknown if either is.
        """
        a, b = self._sizes, TensorShape(other)._sizes
        return TensorShape(None if a is None or b is None else a + b)

    __add__ = concatenate

    def __radd__(self, other: PartialShape) -> TensorShape:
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
        if not (other is None or isinstance(other, (Iterable, SupportsIndex))):
            return NotImplemented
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


def dims_of(shape: PartialShape) -> Dims | None:
    """Anything that TensorShape accepts, in the form that TensorType takes."""
    known = TensorShape(shape)._sizes
    return None if known is None else tuple(UNKNOWN if size is None else size for size in known)


class Shaped(Protocol):
    """A tensor, a variable or a spec."""

    @property
    def shape(self) -> TensorShape: ...

    @property
    def dtype(self) -> dtypes.DType: ...


class TensorSpec:
    """A dtype and a partly known shape, which stand for any tensor that has them.

    Specs make up the `input_signature` of a `tf.function`, and stand for arguments in
    `get_concrete_function`.

    Args:
        shape: Anything that `tf.TensorShape` takes. None allows any rank.
        dtype: The type of the elements.
        name: A name for the argument that the spec describes.

    Examples:
        >>> rows = tf.TensorSpec([None, 2])
        >>> rows.is_compatible_with(tf.ones([5, 2])), rows.is_compatible_with(tf.ones([2]))
        (True, False)
    """

    def __init__(
        self, shape: PartialShape, dtype: dtypes.DTypeLike = dtypes.float32, name: str | None = None
    ) -> None:
        self.shape, self.dtype, self.name = TensorShape(shape), dtypes.as_dtype(dtype), name

    @property
    def type(self) -> TensorType:
        """The dtype and the shape as one object, in the form that graphs use."""
        return TensorType(self.dtype, dims_of(self.shape))

    @classmethod
    def from_tensor(cls, tensor: Shaped, name: str | None = None) -> TensorSpec:
        """Describes a tensor.

        Args:
            tensor: A tensor or a variable.
            name: The name of the spec.

        Returns:
            The spec with its shape and dtype.
        """
        return cls(tensor.shape, tensor.dtype, name)

    @classmethod
    def from_spec(cls, spec: TensorSpec, name: str | None = None) -> TensorSpec:
        """Copies a spec.

        Args:
            spec: The spec to copy.
            name: A new name, or None to keep the old one.

        Returns:
            The copy.
        """
        return cls(spec.shape, spec.dtype, name or spec.name)

    def is_compatible_with(self, spec_or_tensor: Shaped) -> bool:
        """Tells whether one tensor could fit both this spec and another.

        Args:
            spec_or_tensor: A spec, a tensor or a variable.

        Returns:
            True if the dtypes are equal and the shapes do not contradict each other.
        """
        if isinstance(spec_or_tensor, nest.Composite):  # It is made of tensors, but is none.
            return False
        same_dtype = self.dtype == spec_or_tensor.dtype
        return bool(same_dtype) and self.shape.is_compatible_with(spec_or_tensor.shape)

    def is_subtype_of(self, other: TensorSpec) -> bool:
        """Tells whether every tensor that fits this spec fits `other`.

        Args:
            other: Another spec. Names do not count.

        Returns:
            A bool.
        """
        return self.dtype is other.dtype and self.shape.is_subtype_of(other.shape)

    def most_specific_common_supertype(self, others: Iterable[TensorSpec]) -> TensorSpec | None:
        """Finds the narrowest spec that covers this one and others.

        Args:
            others: The other specs.

        Returns:
            A spec, which keeps the name if all share it, or None if their dtypes differ.
        """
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
