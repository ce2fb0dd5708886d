"""SparseTensor and its spec, and the dense ops that take one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import DTypeLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import ConversionError, to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.composites import CompositeSpec, CompositeTensor, StagedOp, described
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.interpreter import partial_value
from tapeflow._src.ir.shapes import PartialShape, TensorShape, TensorSpec
from tapeflow._src.ir.sizes import UNKNOWN, merge_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import creation, runs, shapes
from tapeflow._src.ops.array.masks import true_positions
from tapeflow._src.ops.array.runs import INDEX, Extent, as_index, known, size_of, take, vector_of
from tapeflow._src.ops.control_flow.composites import CarriedTensor
from tapeflow._src.ops.math import arithmetic, reductions, special
from tapeflow._src.ops.sparse.indices import check_entries, column, columns, flat_positions
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_or, equal
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import select
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.util.errors import ShapeError

StaticShape: TypeAlias = tuple[int | None, ...] | None


def _static_shape(dense_shape: Tensor) -> StaticShape:
    if not dense_shape.type.concrete:
        return None
    value = partial_value(dense_shape)
    shape = TensorShape([None] * dense_shape.dims[0] if value is None else value.tolist())
    return tuple(None if size is None else known(size) for size in shape)


class SparseTensor(CarriedTensor):
    """A tensor that is zero but for some entries, which it lists with their coordinates.

    The entries may come in any order. One whose index is out of range is an error in each op that
    reads the indices. `*` and `/` take a dense tensor that broadcasts to the sparse one's shape.
    Derivatives are those of `values`.

    Args:
        indices: Integers of shape `[entries, rank]`: the coordinates of each entry.
        values: A vector with the value of each entry.
        dense_shape: An integer vector: the shape of the whole tensor.

    Raises:
        ValueError: If the three do not agree in the number of entries and the rank.

    Examples:
        >>> x = tf.SparseTensor([[0, 1], [1, 2]], [5, 7], [2, 3])
        >>> tf.sparse.to_dense(x * 2).numpy().tolist()
        [[0, 10, 0], [0, 0, 14]]
    """

    def __init__(self, indices: TensorLike, values: TensorLike, dense_shape: TensorLike) -> None:
        where, entries = as_index(indices, "indices"), to_tensor(values)
        sizes = as_index(dense_shape, "dense_shape")
        try:
            (count,), (rank,) = (merge_dims(x.dims, (UNKNOWN,)) or () for x in (entries, sizes))
            if where.dims == (0,):  # An empty list cannot show its second axis.
                where = shapes.reshape(where, [0, size_of(sizes)])
            self._indices = with_shape(where, (count, rank))
        except ShapeError:
            raise ShapeError(
                "a SparseTensor needs indices of shape [n, rank], n values and a dense_shape of "
                f"rank sizes, but got {where.type}, {entries.type} and {sizes.type}"
            ) from None
        self._values = with_shape(entries, self._indices.dims[:1])
        self._dense_shape = with_shape(sizes, self._indices.dims[1:])
        self._static = _static_shape(sizes if sizes.type.concrete else self._dense_shape)

    @classmethod
    def _of(cls, indices: Tensor, values: Tensor, dense_shape: Tensor, static: StaticShape) -> Self:
        self = object.__new__(cls)
        self._indices, self._values = indices, values
        self._dense_shape, self._static = dense_shape, static
        return self

    @property
    def indices(self) -> Tensor:
        """The coordinates of the entries, as int64 of shape `[entries, rank]`."""
        return self._indices

    @property
    def values(self) -> Tensor:
        """The vector of the entries."""
        return self._values

    @property
    def dense_shape(self) -> Tensor:
        """The shape of the whole tensor, as an int64 vector."""
        static = self._static
        if type(self._dense_shape) is Symbol and static is not None and None not in static:
            return constant(static, INDEX)  # type: ignore[arg-type]  # It holds no None.
        return self._dense_shape

    def with_values(self, new_values: TensorLike) -> Self:
        """Makes a sparse tensor with other values at the same positions.

        Args:
            new_values: A vector of any dtype, with a value for each entry.

        Returns:
            A SparseTensor.
        """
        values = with_shape(to_tensor(new_values), (self._indices.dims or (UNKNOWN,))[:1])
        return self._of(self._indices, values, self._dense_shape, self._static)

    def set_shape(self, shape: PartialShape) -> None:
        """Adds to what is known of the static shape. A traced claim is checked when it runs.

        Args:
            shape: The sizes, with None for each one about which nothing is claimed.

        Raises:
            ValueError: If `shape` contradicts what is known already.
        """
        refined = SparseTensorSpec(self.shape.merge_with(shape), self.dtype)._conform(self)
        vars(self).update(vars(refined))

    @property
    def _rank(self) -> int:
        if self._static is None:
            raise ValueError("the rank of this SparseTensor must be known while tracing")
        return len(self._static)

    def _sizes(self) -> list[Extent]:
        static = self._static or [None] * self._rank
        return [self._dense_shape[i] if n is None else n for i, n in enumerate(static)]

    def _static_sizes(self) -> ShapeLike:
        """The shape, as a static argument of an op."""
        return self._dense_shape if self._static is None else self._sizes()

    def _checked_indices(self) -> Tensor:
        return check_entries(self._indices, self._values, self.dense_shape)

    def _picked(self, positions: Tensor) -> Self:
        """The entries at these positions of the list."""
        indices, values = take(self._checked_indices(), positions), take(self._values, positions)
        return self._of(indices, values, self._dense_shape, self._static)

    def __mul__(self, other: TensorLike) -> Self:
        return self.with_values(self._values * _at_entries(self, other))

    __rmul__ = __mul__

    def __truediv__(self, other: TensorLike) -> Self:
        return self.with_values(self._values / _at_entries(self, other))

    def __neg__(self) -> Self:
        return self.with_values(-self._values)

    def __abs__(self) -> Self:
        return self.with_values(arithmetic.abs(self._values))

    def __repr__(self) -> str:
        indices, values, dense_shape = map(str, self._tensors())
        return f"SparseTensor(indices={indices}, values={values}, dense_shape={dense_shape})"

    def __reduce__(self) -> tuple[type[Self], tuple[Tensor, Tensor, Tensor]]:
        return type(self), (self._indices, self._values, self._dense_shape)

    def _take_apart(self) -> tuple[Sequence[Tensor], StaticShape]:
        return (self._indices, self._values, self._dense_shape), self._static

    @classmethod
    def _put_together(cls, static: StaticShape, parts: Sequence[Any]) -> Any:
        indices, values, dense_shape = parts
        if isinstance(values, TensorSpec):
            return SparseTensorSpec(static, values.dtype)
        if type(dense_shape) is Tensor:
            static = tuple(to_numpy(dense_shape).tolist())
        return cls._of(indices, values, dense_shape, static)

    @property
    def _type_spec(self) -> SparseTensorSpec:
        return SparseTensorSpec(self._static, self.dtype)

    @property
    def _entries(self) -> Tensor:
        return self._values

    _with_entries = with_values

    def _entries_of(self, other: CompositeTensor) -> Tensor:
        assert isinstance(other, SparseTensor)
        for ours, theirs in (
            (self._indices, other._indices),
            (self._dense_shape, other._dense_shape),
        ):
            if ours is not theirs:
                _check_same(ours, theirs)
        return other._values

    def _apply(self, op: StagedOp, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        if (rule := _RULES.get(op.function)) is None:
            raise ConversionError(
                "this op does not take a SparseTensor; use a function of tf.sparse, such as "
                "map_values or to_dense"
            )
        bound = inspect.signature(op.function).bind(*args, **kwargs)
        return rule(op.function, *bound.args, **bound.kwargs)

    def _printed(self) -> list[str | Tensor]:
        indices, values, shape = self._tensors()
        return ["SparseTensor(indices=", indices, ", values=", values, ", shape=", shape, ")"]

    def _row_count(self) -> Extent:
        if self._static == ():
            raise ShapeError("a scalar has no rows")
        count = None if self._static is None else self._static[0]
        return self._dense_shape[0] if count is None else count

    def _row(self, index: Extent) -> SparseTensor:
        row = self._picked(_row_entries(self._indices, index))
        return assembled(columns(row.indices, range(1, self._rank)), row.values, self._sizes()[1:])


def assembled(indices: Tensor, values: Tensor, sizes: Sequence[Extent]) -> SparseTensor:
    """A SparseTensor of components that are known to agree."""
    return SparseTensor._of(indices, values, vector_of(sizes), tuple(map(known, sizes)))


def to_sparse(value: object, what: str = "the input") -> SparseTensor:
    if not isinstance(value, SparseTensor):
        raise TypeError(
            f"{what} must be a SparseTensor, not a {type(value).__name__}; "
            "tf.sparse.from_dense and tf.sparse.from_scipy make one"
        )
    return value


@op("indices", "index")
def _row_entries(indices: Tensor, index: Extent) -> Tensor:
    return true_positions(equal(column(indices, 0), to_tensor(index, INDEX)))


@op("a", "b")
def _check_same(a: Tensor, b: Tensor) -> Tensor:
    merge_dims(a.dims, b.dims)
    return check(equal(a, b), "the sparse tensors must have the same indices and shape")


@op("dense_shape")
def _check_sizes(dense_shape: Tensor, static: Sequence[int | None]) -> Tensor:
    merge_dims(dense_shape.dims, (len(static),))
    wanted = constant([-1 if n is None else n for n in static], INDEX)
    fits = bitwise_or(equal(wanted, -1), equal(wanted, dense_shape))
    return check(fits, f"expected a SparseTensor of shape {list(static)}, got ", dense_shape)


def _at_entries(x: SparseTensor, dense: TensorLike) -> Tensor:
    if isinstance(dense, CompositeTensor):
        raise TypeError("a SparseTensor can only be multiplied or divided by a dense tensor")
    return _read(to_tensor(dense, x.dtype), x._checked_indices(), x.dense_shape)


@op("dense", "indices", "dense_shape")
def _read(dense: Tensor, indices: Tensor, dense_shape: Tensor) -> Tensor:
    """The elements at `indices` of a tensor that broadcasts to `dense_shape`."""
    count, rank = len(dense.dims), int(indices.dims[1])
    if count > rank:
        raise ShapeError("the dense operand must not have more axes than the sparse one")
    if not count:
        return dense
    own, last = shapes.shape(dense, INDEX), layout.narrow(dense_shape, 0, rank - count, count)
    fits = bitwise_or(equal(own, 1), equal(own, last))
    check(fits, "shape ", own, " does not broadcast to the sparse shape ", dense_shape)
    coordinates = select(equal(own, 1), 0, layout.narrow(indices, 1, rank - count, count))
    return gather(layout.flatten_axes(dense, 0, count), flat_positions(coordinates, dense.dims))


def _on_values(function: Callable[..., Tensor], x: SparseTensor, *args: object) -> SparseTensor:
    return x.with_values(_ZERO_TO_ZERO[function](x.values, *args))


def _shape(
    _: object, x: SparseTensor, out_type: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    dtype = dtypes.as_dtype(out_type or dtypes.int32)
    if dtype.is_integer and dtype.size < 8:
        check(x.dense_shape <= dtype.max, f"{dtype.name} cannot hold the sizes ", x.dense_shape)
    return arithmetic.cast(x.dense_shape, dtype)


def _size(
    _: object, x: SparseTensor, out_type: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    dtype = dtypes.as_dtype(out_type or dtypes.int32)
    if dtype.is_integer:
        rough = reductions.reduce_prod(arithmetic.cast(x.dense_shape, dtypes.float64))
        check(rough <= float(dtype.max), f"{dtype.name} cannot hold the size of ", x.dense_shape)
    return arithmetic.cast(reductions.reduce_prod(x.dense_shape), dtype)


def _rank(_: object, x: SparseTensor, name: str | None = None) -> Tensor:
    return shapes.size(x.dense_shape)


# The ops that leave zeros as they are, by the function that each was made from.
_ZERO_TO_ZERO: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
    inspect.unwrap(one): one  # type: ignore[misc]  # Their signatures differ.
    for one in (
        *(arithmetic.abs, arithmetic.cast, arithmetic.negative, arithmetic.sign, arithmetic.sqrt),
        *(arithmetic.square, arithmetic.tanh, special.erf),
        *(creation.identity, creation.stop_gradient, creation.zeros_like),
    )
}
_RULES: dict[Callable[..., Tensor], Callable[..., Tensor | SparseTensor]] = {
    **dict.fromkeys(_ZERO_TO_ZERO, _on_values),
    inspect.unwrap(shapes.shape): _shape,
    inspect.unwrap(shapes.size): _size,
    inspect.unwrap(shapes.rank): _rank,
}


class SparseTensorSpec(CompositeSpec):
    """A dtype and a partly known dense shape, which stand for any SparseTensor that has them.

    Args:
        shape: Anything that `tf.TensorShape` takes. None allows any rank, but most ops need it.
        dtype: The type of the values.

    Examples:
        >>> @tf.function(input_signature=[tf.SparseTensorSpec([None, None])])
        ... def total(x):
        ...     return tf.sparse.reduce_sum(x)
        >>> float(total(tf.sparse.eye(2))), float(total(tf.sparse.eye(3)))
        (2.0, 3.0)
    """

    def __init__(self, shape: PartialShape = None, dtype: DTypeLike = dtypes.float32) -> None:
        self._shape, self._dtype = TensorShape(shape), dtypes.as_dtype(dtype)

    @property
    def value_type(self) -> type:
        """SparseTensor."""
        return SparseTensor

    @classmethod
    def from_value(cls, value: SparseTensor) -> SparseTensorSpec:
        """Describes a sparse tensor.

        Args:
            value: A SparseTensor.

        Returns:
            The spec with its shape and dtype.
        """
        return to_sparse(value, "the value")._type_spec

    def _serialize(self) -> tuple[Hashable, ...]:
        return self._shape, self._dtype

    def _take_apart(self) -> tuple[Sequence[TensorSpec], StaticShape]:
        rank = self._shape.rank
        indices, dense_shape = TensorSpec([None, rank], INDEX), TensorSpec([rank], INDEX)
        return (indices, TensorSpec([None], self._dtype), dense_shape), self._shape._sizes

    @classmethod
    def _put_together(cls, static: StaticShape, parts: Sequence[Any]) -> Any:
        return SparseTensor._put_together(static, parts)

    def _conform(self, value: SparseTensor) -> SparseTensor:
        if not (isinstance(value, SparseTensor) and self.is_compatible_with(value)):
            raise TypeError(f"expected a value of {self!r}, got {described(value)}")
        if not value.shape.is_subtype_of(self._shape):
            _check_sizes(value._dense_shape, self._shape.as_list())
        pairs = zip(value._tensors(), self._component_types, strict=True)
        return self._from_components([with_shape(x, t.dims) for x, t in pairs])

    def _batched(self, size: int | None) -> SparseTensorSpec:
        return SparseTensorSpec([size] + self._shape, self._dtype)

    def _unbatched(self) -> SparseTensorSpec:
        return SparseTensorSpec(self._shape.with_rank_at_least(1)[1:], self._dtype)

    def _pieces(self, row: SparseTensor) -> list[Tensor]:
        row = self._conform(row)
        count = vector_of([size_of(row.values)])
        return [count, row._checked_indices(), row.values, row.dense_shape[None]]

    def _from_pieces(self, joined: Sequence[Tensor]) -> SparseTensor:
        counts, indices, values, dense_shapes = joined
        rows = runs.run_ids(runs.splits_of(counts), size_of(values))
        static, widest = self._shape._sizes, runs.largest(dense_shapes)
        indices = shapes.concat([rows[:, None], indices], 1)
        if static is None:
            sizes = shapes.concat([vector_of([size_of(counts)]), widest], 0)
            return SparseTensor(indices, values, sizes)
        inner = [runs.as_extent(widest[i]) if n is None else n for i, n in enumerate(static)]
        return assembled(indices, values, [size_of(counts), *inner])

    def _stack(self, rows: Sequence[SparseTensor]) -> SparseTensor:
        pieces = zip(*map(self._pieces, rows), strict=True)
        return self._from_pieces(list(map(runs.end_to_end, pieces)))
