"""RaggedTensor and its spec: the public face of `Nested`."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np

from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import DTypeLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import ConversionError, to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.composites import (
    CompositeSpec,
    CompositeTensor,
    StagedOp,
    described,
    first_composite,
)
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.shapes import PartialShape, TensorShape, TensorSpec
from tapeflow._src.ir.sizes import to_axis
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops import operators
from tapeflow._src.ops.array import runs, shapes
from tapeflow._src.ops.array.runs import INDEX, Extent, as_extent, size_of, vector_of
from tapeflow._src.ops.array.slicing import Item
from tapeflow._src.ops.control_flow.composites import CarriedTensor
from tapeflow._src.ops.effects.callbacks import numpy_function
from tapeflow._src.ops.linalg.matmul import matmul
from tapeflow._src.ops.math import arithmetic
from tapeflow._src.ops.ragged import nested, partitions, slicing
from tapeflow._src.ops.ragged.nested import Nested, Partition
from tapeflow._src.ops.ragged.padding import padded, padded_sizes, without_padding
from tapeflow._src.ops.ragged.partitions import in_dtype, read_vector, splits_dtype
from tapeflow._src.ops.ragged.rules import RULES
from tapeflow._src.ops.ragged.text import rows_text
from tapeflow._src.ops.sparse import indices as sparse_indices
from tapeflow._src.ops.sparse.tensor import SparseTensor, SparseTensorSpec, assembled, to_sparse
from tapeflow._src.util.errors import (
    DTypeError,
    InvalidArgumentError,
    OperatorNotAllowedInGraphError,
    ShapeError,
)

RaggedLike: TypeAlias = "RaggedTensor | TensorLike"
# Which of the two it is depends on the ranks, so a type checker is to allow either.
RaggedOrDense: TypeAlias = "RaggedTensor | Any"
Uniforms: TypeAlias = tuple[int | None, ...]  # For each partition, the static length of its rows.
_Operator: TypeAlias = Callable[["RaggedTensor", RaggedLike], "RaggedTensor"]


def _both_ways(op: Callable[..., Any]) -> tuple[_Operator, _Operator]:
    return (lambda x, y: op(x, y)), (lambda x, y: op(y, x))


class RaggedTensor(CarriedTensor):
    """A tensor whose rows may differ in length, along one or more *ragged* axes.

    It holds dense `flat_values`, and for each of `ragged_rank` axes the splits that cut them into
    rows. Make one with `tf.ragged.constant` or a `from_` method. Operators, elementwise ops,
    reductions, `gather`, `concat` and others take it, and broadcast it with dense tensors. A
    subscript slices each row by itself. Derivatives are those of `flat_values`.

    Examples:
        >>> x = tf.RaggedTensor.from_row_lengths([3, 1, 4, 1], [3, 0, 1])
        >>> x * 10
        <tf.RaggedTensor [[30, 10, 40], [], [10]]>
        >>> x[:, -2:]
        <tf.RaggedTensor [[1, 4], [], [1]]>
        >>> tf.reduce_sum(x, axis=1).numpy().tolist()
        [8, 0, 1]
    """

    _flat: Tensor
    _splits: tuple[Tensor, ...]  # Outermost first. All are int32, or all are int64.
    _uniforms: Uniforms

    def __init__(self) -> None:
        raise ValueError("make a RaggedTensor with tf.ragged.constant or one of its from_ methods")

    @classmethod
    def _of(cls, flat: Tensor, splits: Sequence[Tensor], uniforms: Uniforms) -> Self:
        self = object.__new__(cls)
        self._flat, self._splits, self._uniforms = flat, tuple(splits), uniforms
        return self

    @property
    def _nested(self) -> Nested:
        splits = [in_dtype(x, INDEX) for x in self._splits]
        return Nested(self._flat, tuple(map(Partition, splits, self._uniforms)))

    @property
    def _splits_dtype(self) -> DType:
        return self._splits[0].dtype

    def _like(self, x: Nested) -> RaggedOrDense:
        return wrapped(x, self._splits_dtype)

    @classmethod
    def from_row_splits(
        cls,
        values: RaggedLike,
        row_splits: TensorLike,
        name: str | None = None,
        validate: bool = True,
    ) -> RaggedTensor:
        """Cuts values into rows: row i is `values[row_splits[i]:row_splits[i + 1]]`.

        Args:
            values: A dense or ragged tensor, which is cut along its first axis.
            row_splits: A sorted integer vector, from 0 to the number of values.
            name: Ignored.
            validate: Whether to check the rows against the values.

        Returns:
            A RaggedTensor with one more axis than `values`.

        Raises:
            InvalidArgumentError: If the rows do not cover the values exactly.
        """
        splits, dtype = read_vector(row_splits, "row_splits")
        return _cut(values, Partition(splits), dtype, "row_splits", validate)

    @classmethod
    def from_row_lengths(
        cls,
        values: RaggedLike,
        row_lengths: TensorLike,
        name: str | None = None,
        validate: bool = True,
    ) -> RaggedTensor:
        """Cuts values into rows of given lengths.

        Args:
            values: A dense or ragged tensor, which is cut along its first axis.
            row_lengths: An integer vector that adds up to the number of values.
            name: Ignored.
            validate: Whether to check the rows against the values.

        Returns:
            A RaggedTensor with one more axis than `values`.
        """
        lengths, dtype = read_vector(row_lengths, "row_lengths")
        return _cut(values, Partition.of_lengths(lengths), dtype, "row_lengths", validate)

    @classmethod
    def from_row_starts(
        cls,
        values: RaggedLike,
        row_starts: TensorLike,
        name: str | None = None,
        validate: bool = True,
    ) -> RaggedTensor:
        """Cuts values into rows that begin at given positions.

        Args:
            values: A dense or ragged tensor, which is cut along its first axis.
            row_starts: A sorted integer vector that starts with 0.
            name: Ignored.
            validate: Whether to check the rows against the values.

        Returns:
            A RaggedTensor with one more axis than `values`.
        """
        starts, dtype = read_vector(row_starts, "row_starts")
        splits = shapes.concat([starts, vector_of([to_nested(values).items()])], 0)
        return _cut(values, Partition(splits), dtype, "row_starts", validate)

    @classmethod
    def from_row_limits(
        cls,
        values: RaggedLike,
        row_limits: TensorLike,
        name: str | None = None,
        validate: bool = True,
    ) -> RaggedTensor:
        """Cuts values into rows that end at given positions.

        Args:
            values: A dense or ragged tensor, which is cut along its first axis.
            row_limits: A sorted integer vector that ends with the number of values.
            name: Ignored.
            validate: Whether to check the rows against the values.

        Returns:
            A RaggedTensor with one more axis than `values`.
        """
        limits, dtype = read_vector(row_limits, "row_limits")
        splits = shapes.concat([vector_of([0]), limits], 0)
        return _cut(values, Partition(splits), dtype, "row_limits", validate)

    @classmethod
    def from_value_rowids(
        cls,
        values: RaggedLike,
        value_rowids: TensorLike,
        nrows: TensorLike | None = None,
        name: str | None = None,
        validate: bool = True,
    ) -> RaggedTensor:
        """Puts each value in the row that is named for it.

        Args:
            values: A dense or ragged tensor, which is cut along its first axis.
            value_rowids: A sorted integer vector, with the row of each value.
            nrows: The number of rows. By default, one more than the last id.
            name: Ignored.
            validate: Whether to check the number of ids. Their order is always checked.

        Returns:
            A RaggedTensor with one more axis than `values`.
        """
        ids, dtype = read_vector(value_rowids, "value_rowids")
        splits = partitions.splits_of_ids(ids, partitions.count_of_ids(ids, nrows), "value_rowids")
        return _cut(values, Partition(splits), dtype, "value_rowids", validate)

    @classmethod
    def from_uniform_row_length(
        cls,
        values: RaggedLike,
        uniform_row_length: TensorLike,
        nrows: TensorLike | None = None,
        validate: bool = True,
        name: str | None = None,
    ) -> RaggedTensor:
        """Cuts values into rows of one length, which adds a uniform axis outside ragged ones.

        Args:
            values: A dense or ragged tensor, which is cut along its first axis.
            uniform_row_length: An integer. If it is not known while tracing, the axis is ragged.
            nrows: The number of rows, which is only needed if their length is 0.
            validate: Whether to check the rows against the values.
            name: Ignored.

        Returns:
            A RaggedTensor with one more axis than `values`.
        """
        length, total = as_extent(uniform_row_length), to_nested(values).items()
        if not isinstance(length, Tensor) and length < 0:
            raise ShapeError(f"uniform_row_length must not be negative, but is {length}")
        divisor = arithmetic.maximum(length, 1) if isinstance(length, Tensor) else max(length, 1)
        rows = Partition.even(total // divisor if nrows is None else as_extent(nrows), length)
        if validate:
            runs.check_equal_sizes(rows.nrows * length, total, "the rows' size and the values'")
        return _cut(values, rows, INDEX, "uniform_row_length", validate=False)

    @classmethod
    def from_nested_row_splits(
        cls,
        flat_values: TensorLike,
        nested_row_splits: Sequence[TensorLike],
        name: str | None = None,
        validate: bool = True,
    ) -> RaggedOrDense:
        """Applies `from_row_splits` for several ragged axes.

        Args:
            flat_values: A dense tensor.
            nested_row_splits: The splits of each ragged axis, outermost first.
            name: Ignored.
            validate: Whether to check the rows against the values.

        Returns:
            A RaggedTensor, or the values if the list is empty.
        """
        result: RaggedOrDense = _converted(flat_values)
        for splits in _inside_out(nested_row_splits):
            result = cls.from_row_splits(result, splits, validate=validate)
        return result

    @classmethod
    def from_nested_row_lengths(
        cls,
        flat_values: TensorLike,
        nested_row_lengths: Sequence[TensorLike],
        name: str | None = None,
        validate: bool = True,
    ) -> RaggedOrDense:
        """Applies `from_row_lengths` for several ragged axes.

        Args:
            flat_values: A dense tensor.
            nested_row_lengths: The lengths of the rows of each ragged axis, outermost first.
            name: Ignored.
            validate: Whether to check the rows against the values.

        Returns:
            A RaggedTensor, or the values if the list is empty.
        """
        result: RaggedOrDense = _converted(flat_values)
        for lengths in _inside_out(nested_row_lengths):
            result = cls.from_row_lengths(result, lengths, validate=validate)
        return result

    @classmethod
    def from_nested_value_rowids(
        cls,
        flat_values: TensorLike,
        nested_value_rowids: Sequence[TensorLike],
        nested_nrows: Sequence[TensorLike] | None = None,
        name: str | None = None,
        validate: bool = True,
    ) -> RaggedOrDense:
        """Applies `from_value_rowids` for several ragged axes.

        Args:
            flat_values: A dense tensor.
            nested_value_rowids: The row ids of each ragged axis, outermost first.
            nested_nrows: The number of rows of each ragged axis.
            name: Ignored.
            validate: Whether to check the rows against the values.

        Returns:
            A RaggedTensor, or the values if the list is empty.
        """
        levels = _inside_out(nested_value_rowids)
        counts = [None] * len(levels) if nested_nrows is None else _inside_out(nested_nrows)
        if len(counts) != len(levels):
            raise ValueError("nested_nrows must be as long as nested_value_rowids")
        result: RaggedOrDense = _converted(flat_values)
        for ids, count in zip(levels, counts, strict=True):
            result = cls.from_value_rowids(result, ids, count, validate=validate)
        return result

    @classmethod
    def from_tensor(
        cls,
        tensor: TensorLike,
        lengths: TensorLike | None = None,
        padding: TensorLike | None = None,
        ragged_rank: int = 1,
        name: str | None = None,
        row_splits_dtype: DTypeLike = dtypes.int64,
    ) -> RaggedTensor:
        """Makes rows of a dense tensor, without their padding.

        Args:
            tensor: A dense tensor with more than `ragged_rank` axes.
            lengths: How many items to keep in each row of the last ragged axis, or a list of such
                vectors, one for each ragged axis.
            padding: In place of `lengths`: a value to remove from the end of each row.
            ragged_rank: The number of axes after the first that become ragged.
            name: Ignored.
            row_splits_dtype: int32 or int64.

        Returns:
            A RaggedTensor with the rank of `tensor`.

        Examples:
            >>> tf.RaggedTensor.from_tensor([[5, 0, 7], [3, 0, 0]], padding=0)
            <tf.RaggedTensor [[5, 0, 7], [3]]>
        """
        rows = without_padding(to_tensor(tensor), lengths, padding, ragged_rank)
        return wrapped(rows, splits_dtype(row_splits_dtype))

    @classmethod
    def from_sparse(
        cls,
        st_input: SparseTensor,
        name: str | None = None,
        row_splits_dtype: DTypeLike = dtypes.int64,
    ) -> RaggedTensor:
        """Makes rows of the entries of a sparse matrix.

        Args:
            st_input: A SparseTensor of rank 2, in row-major order. The entries of each row must
                fill its first columns.
            name: Ignored.
            row_splits_dtype: int32 or int64.

        Returns:
            A RaggedTensor with as many rows.

        Raises:
            InvalidArgumentError: If a row has a gap.
        """
        x = to_sparse(st_input, "st_input")
        if x.shape.rank not in (None, 2):
            raise ShapeError(f"st_input must be a matrix, but has shape {x.shape}")
        x = SparseTensorSpec(x.shape.with_rank(2), x.dtype)._conform(x)
        rows, columns = (sparse_indices.column(x._checked_indices(), axis) for axis in (0, 1))
        splits = partitions.splits_of_ids(rows, x._row_count(), "the rows of the entries")
        partitions.check_no_gaps(splits, rows, columns)
        return wrapped(Nested(x.values, (Partition(splits),)), splits_dtype(row_splits_dtype))

    @property
    def ragged_rank(self) -> int:
        """The number of axes that splits describe."""
        return len(self._splits)

    @property
    def values(self) -> RaggedOrDense:
        """All rows, joined: a tensor with one axis fewer, which is ragged if `ragged_rank` > 1."""
        if self.ragged_rank == 1:
            return self._flat
        return self._of(self._flat, self._splits[1:], self._uniforms[1:])

    @property
    def flat_values(self) -> Tensor:
        """The dense tensor that the innermost rows are cut from."""
        return self._flat

    @property
    def row_splits(self) -> Tensor:
        """Where each row starts in `values`, and where the last one ends."""
        return self._splits[0]

    @property
    def nested_row_splits(self) -> tuple[Tensor, ...]:
        """The splits of each ragged axis, outermost first."""
        return self._splits

    @property
    def uniform_row_length(self) -> Tensor | None:
        """The length of every row if the second axis is uniform, and otherwise None."""
        length = self._uniforms[0]
        return None if length is None else to_tensor(length, self._splits_dtype)

    def nrows(self, out_type: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """Counts the rows.

        Args:
            out_type: The dtype of the result. By default, that of the splits.
            name: Ignored.

        Returns:
            The size of the first axis, as a scalar.
        """
        count = to_tensor(self._row_count(), INDEX)
        return in_dtype(count, dtypes.as_dtype(out_type or self._splits_dtype))

    def row_starts(self, name: str | None = None) -> Tensor:
        """Tells where the rows begin.

        Args:
            name: Ignored.

        Returns:
            `row_splits[:-1]`.
        """
        return runs.starts_of(self.row_splits)

    def row_limits(self, name: str | None = None) -> Tensor:
        """Tells where the rows end.

        Args:
            name: Ignored.

        Returns:
            `row_splits[1:]`.
        """
        return runs.limits_of(self.row_splits)

    def row_lengths(self, axis: int = 1, name: str | None = None) -> RaggedOrDense:
        """Measures the rows along an axis.

        Args:
            axis: The axis whose sizes to give.
            name: Ignored.

        Returns:
            Integers in the shape of the axes before `axis`, which is ragged if those are.
        """
        x = self._nested
        axis = 1 if axis == 1 else to_axis(axis, x.rank)
        if axis == 0:
            return self.nrows()
        x = x.deepened(axis)
        lengths = in_dtype(x.partitions[axis - 1].lengths, self._splits_dtype)
        return self._like(Nested(lengths, x.partitions[: axis - 1]).shallowed(self.ragged_rank))

    def nested_row_lengths(self, name: str | None = None) -> tuple[Tensor, ...]:
        """Measures the rows of every ragged axis.

        Args:
            name: Ignored.

        Returns:
            A vector for each ragged axis, outermost first.
        """
        return tuple(map(runs.lengths_of, self._splits))

    def value_rowids(self, name: str | None = None) -> Tensor:
        """Tells which row each of `values` lies in.

        Args:
            name: Ignored.

        Returns:
            A sorted integer vector.
        """
        return in_dtype(self._nested.row_ids(), self._splits_dtype)

    def nested_value_rowids(self, name: str | None = None) -> tuple[Tensor, ...]:
        """Gives the `value_rowids` of every ragged axis.

        Args:
            name: Ignored.

        Returns:
            A vector for each ragged axis, outermost first.
        """
        x = self._nested
        return tuple(in_dtype(x.row_ids(level), self._splits_dtype) for level in range(x.depth))

    def bounding_shape(
        self,
        axis: TensorLike | None = None,
        name: str | None = None,
        out_type: DTypeLike | None = None,
    ) -> Tensor:
        """Gives the shape of the smallest dense tensor that holds all rows.

        Args:
            axis: One axis, or a vector of them. By default, all.
            name: Ignored.
            out_type: The dtype of the result. By default, that of the splits.

        Returns:
            The size along each of those axes: a scalar for one axis, and otherwise a vector.
        """
        sizes = vector_of(nested.bounding_sizes(self._nested))
        if axis is not None:
            axes, rank = runs.as_index(axis, "axis"), self._nested.rank
            sizes = runs.take(sizes, axes + arithmetic.cast(axes < 0, INDEX) * rank)
        return in_dtype(sizes, dtypes.as_dtype(out_type or self._splits_dtype))

    def with_values(self, new_values: RaggedLike) -> RaggedTensor:
        """Cuts other values into the same rows.

        Args:
            new_values: A dense or ragged tensor with the first size of `values`.

        Returns:
            A RaggedTensor.
        """
        x = self._nested
        return self._like(_in_place_of(x.items(1), to_nested(new_values)).under(x.partitions[0]))

    def with_flat_values(self, new_values: RaggedLike) -> RaggedTensor:
        """Cuts other values into the same rows at every ragged axis.

        Args:
            new_values: A dense or ragged tensor with the first size of `flat_values`.

        Returns:
            A RaggedTensor.
        """
        inner = _in_place_of(size_of(self._flat), to_nested(new_values))
        splits = [in_dtype(p.splits, self._splits_dtype) for p in inner.partitions]
        uniforms = [p.uniform for p in inner.partitions]
        return self._of(inner.flat, (*self._splits, *splits), (*self._uniforms, *uniforms))

    def with_row_splits_dtype(self, dtype: DTypeLike) -> RaggedTensor:
        """Changes the dtype of the splits.

        Args:
            dtype: int32 or int64.

        Returns:
            A RaggedTensor with the same rows.
        """
        return wrapped(self._nested, splits_dtype(dtype))

    def merge_dims(self, outer_axis: int, inner_axis: int) -> RaggedOrDense:
        """Makes one axis of a run of axes.

        Args:
            outer_axis: The first of them.
            inner_axis: The last of them.

        Returns:
            A tensor of lower rank, which is dense if no ragged axis is left.

        Examples:
            >>> tf.ragged.constant([[[1], [2, 3]], [[4]]]).merge_dims(1, 2)
            <tf.RaggedTensor [[1, 2, 3], [4]]>
        """
        x = self._nested
        outer, inner = to_axis(outer_axis, x.rank), to_axis(inner_axis, x.rank)
        if outer > inner:
            raise ValueError(f"outer_axis {outer_axis} comes after inner_axis {inner_axis}")
        return self._like(nested.merge_dims(x, outer, inner))

    def to_tensor(
        self,
        default_value: TensorLike | None = None,
        name: str | None = None,
        shape: ShapeLike | Tensor | None = None,
    ) -> Tensor:
        """Pads the rows to one length.

        Args:
            default_value: What to pad with, which broadcasts to the shape of one flat value. By
                default, zero.
            name: Ignored.
            shape: The shape of the result, to which rows are padded or cut. A size of None or -1
                is that of `bounding_shape`.

        Returns:
            A dense tensor.

        Examples:
            >>> tf.ragged.constant([[1, 2, 3], [4]]).to_tensor(-1, shape=[None, 2]).numpy().tolist()
            [[1, 2], [4, -1]]
        """
        x = self._nested
        return padded(x, default_value, padded_sizes(x, shape))

    def to_sparse(self, name: str | None = None) -> SparseTensor:
        """Lists the elements with their coordinates.

        Args:
            name: Ignored.

        Returns:
            A SparseTensor in row-major order, whose dense shape is `bounding_shape()`.
        """
        x = self._nested
        whole = x.deepened(x.rank - 1)
        indices = sparse_indices.from_columns(nested.coordinates(whole))
        return assembled(indices, whole.flat, nested.bounding_sizes(x))

    def to_list(self) -> list[Any]:
        """Returns the elements as nested Python lists."""
        rows = to_numpy(self._flat).tolist()
        for splits in reversed(self._splits):
            rows = [rows[a:b] for a, b in itertools.pairwise(to_numpy(splits).tolist())]
        return rows

    def numpy(self) -> np.ndarray:
        """Returns the rows as an array of arrays, or as one plain array if they are of a length."""
        values = self._flat.numpy()
        for splits, uniform in zip(self._splits[::-1], self._uniforms[::-1], strict=True):
            bounds = list(itertools.pairwise(to_numpy(splits).tolist()))
            lengths = {b - a for a, b in bounds} or {uniform or 0}
            if len(lengths) == 1:
                values = values.reshape(len(bounds), lengths.pop(), *values.shape[1:])
                continue
            rows = np.empty(len(bounds), object)
            for i, (a, b) in enumerate(bounds):
                rows[i] = values[a:b]
            values = rows
        return values

    def __getitem__(self, key: Item | Sequence[Item]) -> RaggedOrDense:
        return self._like(slicing.subscript(self._nested, key))

    def __iter__(self) -> Iterator[RaggedOrDense]:
        if isinstance(count := self._row_count(), Tensor):
            raise OperatorNotAllowedInGraphError(
                "the number of rows is not known while tracing; loop over tf.range(x.nrows())"
            )
        return map(self._row, range(count))

    def __bool__(self) -> NoReturn:
        raise TypeError("a RaggedTensor is neither true nor false; use tf.reduce_any or reduce_all")

    __add__, __radd__ = _both_ways(arithmetic.add)
    __sub__, __rsub__ = _both_ways(arithmetic.subtract)
    __mul__, __rmul__ = _both_ways(arithmetic.multiply)
    __truediv__, __rtruediv__ = _both_ways(arithmetic.divide)
    __floordiv__, __rfloordiv__ = _both_ways(arithmetic.floordiv)
    __mod__, __rmod__ = _both_ways(arithmetic.floormod)
    __pow__, __rpow__ = _both_ways(arithmetic.pow)
    __matmul__, __rmatmul__ = _both_ways(matmul)
    __and__, __rand__ = _both_ways(operators.bitwise_and_op)
    __or__, __ror__ = _both_ways(operators.bitwise_or_op)
    __xor__, __rxor__ = _both_ways(operators.bitwise_xor_op)
    __lt__, __gt__ = _both_ways(arithmetic.less)
    __le__, __ge__ = _both_ways(arithmetic.less_equal)
    __neg__: Callable[..., Any] = arithmetic.negative
    __abs__: Callable[..., Any] = arithmetic.abs
    __invert__: Callable[..., Any] = operators.invert_op

    def __eq__(self, other: object) -> Any:
        return _compared(arithmetic.equal, self, other, if_unlike=False)

    def __ne__(self, other: object) -> Any:
        return _compared(arithmetic.not_equal, self, other, if_unlike=True)

    def __repr__(self) -> str:
        if any(type(x) is not Tensor for x in self._tensors()):
            return f"tf.RaggedTensor(values={self.values!r}, row_splits={self.row_splits!r})"
        return f"<tf.RaggedTensor {rows_text(list(map(to_numpy, self._tensors())))}>"

    def __reduce__(self) -> tuple[Callable[..., RaggedTensor], tuple[object, ...]]:
        return restored, (self._flat, self._splits, self._uniforms)

    def _take_apart(self) -> tuple[Sequence[Tensor], Uniforms]:
        return (self._flat, *self._splits), self._uniforms

    @classmethod
    def _put_together(cls, static: Uniforms, parts: Sequence[Any]) -> Any:
        flat, *splits = parts
        if not splits:
            return flat
        if not isinstance(flat, TensorSpec):
            return cls._of(flat, splits, static)
        return _spec_of(flat, splits[0], static)

    @property
    def _type_spec(self) -> RaggedTensorSpec:
        return _spec_of(self._flat, self._splits[0], self._uniforms)

    @property
    def _entries(self) -> Tensor:
        return self._flat

    _with_entries = with_flat_values

    def _entries_of(self, other: CompositeTensor) -> Tensor:
        assert isinstance(other, RaggedTensor)
        if other.ragged_rank != self.ragged_rank:
            raise ShapeError(f"expected {self.ragged_rank} ragged axes, got {other.ragged_rank}")
        nested.shared_partitions([self._nested, other._nested], self.ragged_rank)
        return other._flat

    def _apply(self, op: StagedOp, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        if (rule := RULES.get(op.function)) is None:
            raise ConversionError(
                "this op does not take a RaggedTensor; use its flat_values, bounding_shape() or "
                "to_tensor(), or tf.ragged.map_flat_values"
            )
        named = inspect.signature(op.function).bind(*args, **kwargs).arguments
        result = rule(**{name: _opened(value) for name, value in named.items()})
        if isinstance(result, list):
            return list(map(self._like, result))
        return self._like(result) if isinstance(result, Nested) else result

    def _printed(self) -> list[str | Tensor]:
        text = numpy_function(lambda *xs: rows_text(xs), self._tensors(), dtypes.string, False)
        return ["<tf.RaggedTensor ", with_shape(text, ()), ">"]

    def _spec_for_rows(self, result: Tensor) -> CompositeSpec | None:
        if not result.dims:
            return None
        return RaggedTensorSpec([None] + result.shape[1:], result.dtype, 0, self._splits_dtype)

    def _row_count(self) -> Extent:
        return size_of(self._splits[0]) - 1

    def _row(self, index: Extent) -> RaggedOrDense:
        return self._like(slicing.row(self._nested, index))


def restored(flat: Tensor, splits: Sequence[Tensor], uniforms: Uniforms) -> RaggedTensor:
    """Makes a RaggedTensor of what its pickle holds."""
    return RaggedTensor._of(flat, splits, uniforms)


def wrapped(x: Nested, dtype: DType = INDEX) -> RaggedOrDense:
    """The public form of nested rows, with splits of this dtype."""
    if not x.partitions:
        return x.flat
    splits = [in_dtype(p.splits, dtype) for p in x.partitions]
    return RaggedTensor._of(x.flat, splits, tuple(p.uniform for p in x.partitions))


def _converted(value: RaggedLike) -> RaggedTensor | Tensor:
    return value if isinstance(value, RaggedTensor) else to_tensor(value)


def to_nested(value: RaggedLike) -> Nested:
    return value._nested if isinstance(value, RaggedTensor) else Nested(to_tensor(value))


def _opened(argument: object) -> object:
    """An op's argument as a rule takes it."""
    if isinstance(argument, list | tuple) and first_composite(argument) is not None:
        return list(map(_opened, argument))
    if isinstance(argument, SparseTensor):
        raise TypeError("a SparseTensor and a RaggedTensor cannot be operands of one op")
    return argument._nested if isinstance(argument, RaggedTensor) else argument


def _cut(
    values: RaggedLike, rows: Partition, dtype: DType, what: str, validate: bool
) -> RaggedTensor:
    x = to_nested(values)
    if rows.splits.dims == (0,):
        raise ShapeError("row_splits must not be empty: it starts with 0")
    total = x.items()
    if validate:
        partitions.check_splits(rows.splits, total, what)
    return wrapped(
        x.under(rows), values._splits_dtype if isinstance(values, RaggedTensor) else dtype
    )


def _inside_out(levels: Sequence[TensorLike]) -> list[TensorLike]:
    if not isinstance(levels, list | tuple):
        raise TypeError(f"expected a list with an item for each ragged axis, not {levels!r}")
    return list(reversed(levels))


def _in_place_of(count: Extent, new: Nested) -> Nested:
    """`new`, which is checked to have `count` items."""
    runs.check_equal_sizes(count, new.items(), "the numbers of old and new values")
    return new


def _compared(op: Callable[..., Any], x: RaggedTensor, other: object, if_unlike: bool) -> Any:
    """As for dense tensors, `==` has an answer for None and for shapes that do not broadcast."""
    if other is None:
        return if_unlike
    try:
        return op(x, other)
    except DTypeError:
        raise
    except InvalidArgumentError:
        return if_unlike


def _spec_of(
    flat: Tensor | TensorSpec, outer: Tensor | TensorSpec, uniforms: Uniforms
) -> RaggedTensorSpec:
    splits = outer.shape[0]
    shape = [None if splits is None else splits - 1, *uniforms] + flat.shape[1:]
    return RaggedTensorSpec(shape, flat.dtype, len(uniforms), outer.dtype)


class RaggedTensorSpec(CompositeSpec):
    """A dtype, a partly known shape and a ragged rank, which stand for RaggedTensors.

    Args:
        shape: Anything that `tf.TensorShape` takes, with None for each ragged axis.
        dtype: The type of the elements.
        ragged_rank: The number of axes that splits describe. By default, all but the first. 0
            describes the dense rows of a ragged tensor, as `map_fn` needs for its results.
        row_splits_dtype: int32 or int64.
        flat_values_spec: Must be None, or a TensorSpec of the same dtype.

    Examples:
        >>> @tf.function(input_signature=[tf.RaggedTensorSpec([None, None], tf.int32)])
        ... def firsts(x):
        ...     return x[:, :1]
        >>> firsts(tf.ragged.constant([[1, 2], [], [3]]))
        <tf.RaggedTensor [[1], [], [3]]>
    """

    def __init__(
        self,
        shape: PartialShape = None,
        dtype: DTypeLike = dtypes.float32,
        ragged_rank: int | None = None,
        row_splits_dtype: DTypeLike = dtypes.int64,
        flat_values_spec: TensorSpec | None = None,
    ) -> None:
        self._shape, self._dtype = TensorShape(shape), dtypes.as_dtype(dtype)
        rank = self._shape.rank
        if ragged_rank is None:
            if rank is None:
                raise ValueError("give ragged_rank, or a shape of known rank")
            ragged_rank = rank - 1
        if ragged_rank < 0 or (rank is not None and ragged_rank >= rank):
            raise ValueError(f"ragged_rank {ragged_rank} does not fit the shape {self._shape}")
        if flat_values_spec is not None and (
            not isinstance(flat_values_spec, TensorSpec) or flat_values_spec.dtype != self._dtype
        ):
            raise ValueError(f"the flat values must be a dense tensor of {self._dtype.name}")
        self._ragged_rank, self._splits_dtype = ragged_rank, splits_dtype(row_splits_dtype)

    @property
    def ragged_rank(self) -> int:
        """The number of axes that splits describe."""
        return self._ragged_rank

    @property
    def row_splits_dtype(self) -> DType:
        """The dtype of the splits."""
        return self._splits_dtype

    @property
    def value_type(self) -> type:
        """RaggedTensor, or Tensor if `ragged_rank` is 0."""
        return RaggedTensor if self._ragged_rank else Tensor

    @classmethod
    def from_value(cls, value: RaggedTensor) -> RaggedTensorSpec:
        """Describes a ragged tensor.

        Args:
            value: A RaggedTensor.

        Returns:
            The spec with its shape, dtypes and ragged rank.
        """
        if not isinstance(value, RaggedTensor):
            raise TypeError(f"expected a RaggedTensor, got {described(value)}")
        return value._type_spec

    def is_compatible_with(self, spec_or_value: object) -> bool:
        """Tells whether one value could fit both this spec and another.

        Args:
            spec_or_value: A spec or a value. It may be dense if `ragged_rank` is 0.

        Returns:
            True if the dtypes and ragged ranks are equal, and the shapes do not contradict.
        """
        if not self._ragged_rank and isinstance(spec_or_value, Tensor | TensorSpec):
            return TensorSpec(self._shape, self._dtype).is_compatible_with(spec_or_value)
        return super().is_compatible_with(spec_or_value)

    def _serialize(self) -> tuple[Hashable, ...]:
        return self._shape, self._dtype, self._ragged_rank, self._splits_dtype

    def _take_apart(self) -> tuple[Sequence[TensorSpec], Uniforms]:
        depth, count = self._ragged_rank, self._shape[0]
        if not depth:
            return [TensorSpec(self._shape, self._dtype)], ()
        flat = TensorSpec([None] + self._shape[depth + 1 :], self._dtype)
        lengths = [None if count is None else count + 1, *[None] * (depth - 1)]
        splits = [TensorSpec([n], self._splits_dtype) for n in lengths]
        return (flat, *splits), tuple(self._shape[axis + 1] for axis in range(depth))

    @classmethod
    def _put_together(cls, static: Uniforms, parts: Sequence[Any]) -> Any:
        return RaggedTensor._put_together(static, parts)

    def _conform(self, value: RaggedLike) -> RaggedOrDense:
        if not self._ragged_rank and not isinstance(value, CompositeTensor):
            value = to_tensor(value, self._dtype)
        if not (isinstance(value, RaggedTensor | Tensor) and self.is_compatible_with(value)):
            raise TypeError(f"expected a value of {self!r}, got {described(value)}")
        for rows, length in zip(to_nested(value).partitions, self._take_apart()[1], strict=True):
            if length not in (None, rows.uniform):
                nested.check_same_rows(rows.splits, Partition.even(rows.nrows, length).splits)
        parts = [value] if isinstance(value, Tensor) else value._tensors()
        pairs = zip(parts, self._component_types, strict=True)
        return self._from_components([with_shape(x, t.dims) for x, t in pairs])

    def _batched(self, size: int | None) -> RaggedTensorSpec:
        shape = [size, None] + self._shape[1:]
        return RaggedTensorSpec(shape, self._dtype, self._ragged_rank + 1, self._splits_dtype)

    def _unbatched(self) -> RaggedTensorSpec:
        depth = self._ragged_rank - 1
        return RaggedTensorSpec(self._shape[1:], self._dtype, depth, self._splits_dtype)

    def _as_row(self, row: RaggedLike) -> RaggedOrDense:
        # A dense row may stand for a ragged one, as where `fn` makes a matrix for each row.
        if not isinstance(row, CompositeTensor):
            dense = Nested(to_tensor(row, self._dtype)).deepened(self._ragged_rank)
            row = wrapped(dense, self._splits_dtype)
        return self._conform(row)

    def _pieces(self, row: RaggedLike) -> list[Tensor]:
        x = to_nested(self._as_row(row))
        return [vector_of([x.items()]), *(p.lengths for p in x.partitions), x.flat]

    def _from_pieces(self, joined: Sequence[Tensor]) -> RaggedTensor:
        *lengths, flat = joined
        rows = map(Partition.of_lengths, lengths, (None, *self._take_apart()[1]))
        return wrapped(Nested(flat, tuple(rows)), self._splits_dtype)

    def _stack(self, rows: Sequence[RaggedLike]) -> RaggedTensor:
        pieces = zip(*map(self._pieces, rows), strict=True)
        return self._from_pieces(list(map(runs.end_to_end, pieces)))
