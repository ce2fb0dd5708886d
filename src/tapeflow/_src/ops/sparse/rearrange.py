"""Moving and picking the entries of sparse tensors."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.sizes import merge_dims, replace, to_axis, to_count, to_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import creation, runs, shapes
from tapeflow._src.ops.array.masks import true_positions, where
from tapeflow._src.ops.array.runs import INDEX, Extent, as_index, check_equal_sizes, vector_of
from tapeflow._src.ops.array.static import entries
from tapeflow._src.ops.math import arithmetic
from tapeflow._src.ops.math.reductions import reduce_prod, reduce_sum
from tapeflow._src.ops.sparse.indices import column, columns, from_columns, row_major_order
from tapeflow._src.ops.sparse.tensor import SparseTensor, assembled, to_sparse
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_and, less, less_equal, sub
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.reductions import reduce_min
from tapeflow._src.util.errors import DTypeError, ShapeError

_INDEX_LIMIT = 2**63


def static_axes(axes: TensorLike, what: str) -> tuple[int, ...]:
    if isinstance(axes, Tensor):
        if (value := static_value(axes)) is None:
            raise ValueError(f"for a sparse tensor, {what} must be known while tracing")
        return to_dims(value)
    return to_dims(axes)  # type: ignore[arg-type]  # It refuses what holds no integers.


def reorder(sp_input: SparseTensor, name: str | None = None) -> SparseTensor:
    """Sorts the entries into row-major order. Those at one position keep their order.

    Args:
        sp_input: A SparseTensor.
        name: Ignored.

    Returns:
        A SparseTensor that stands for the same tensor.

    Examples:
        >>> tf.sparse.reorder(tf.SparseTensor([[2], [0]], [5, 7], [3])).values.numpy().tolist()
        [7, 5]
    """
    x = to_sparse(sp_input)
    return x._picked(row_major_order(x.indices))


def transpose(
    sp_input: SparseTensor, perm: TensorLike | None = None, name: str | None = None
) -> SparseTensor:
    """Permutes the axes.

    Args:
        sp_input: A SparseTensor.
        perm: For each axis of the result, the axis that it was. By default they are reversed.
        name: Ignored.

    Returns:
        A SparseTensor in row-major order.
    """
    x = to_sparse(sp_input)
    sizes, axes = x._sizes(), range(x._rank)
    order = axes[::-1] if perm is None else [to_axis(i, x._rank) for i in static_axes(perm, "perm")]
    if sorted(order) != list(axes):
        raise ShapeError(f"{list(order)} is not a permutation of {x._rank} axes")
    return reorder(assembled(columns(x.indices, list(order)), x.values, [sizes[i] for i in order]))


def expand_dims(
    sp_input: SparseTensor, axis: int | None = None, name: str | None = None
) -> SparseTensor:
    """Inserts an axis of size 1.

    Args:
        sp_input: A SparseTensor.
        axis: Where the new axis goes. By default it is the last.
        name: Ignored.

    Returns:
        A SparseTensor with the same entries.
    """
    x = to_sparse(sp_input)
    at, sizes = to_axis(-1 if axis is None else axis, x._rank + 1), x._sizes()
    indices = columns(x._checked_indices(), [*range(at), None, *range(at, x._rank)])
    return assembled(indices, x.values, [*sizes[:at], 1, *sizes[at:]])


def _product(sizes: Sequence[Extent]) -> Extent:
    return functools.reduce(operator.mul, sizes, 1)


def _larger(a: Extent, b: Extent) -> Extent:
    return arithmetic.maximum(a, b) if isinstance(a, Tensor) or isinstance(b, Tensor) else max(a, b)


def _smaller(a: Extent, b: Extent) -> Extent:
    return -_larger(-a, -b)


def _filled_in(sizes: list[Extent], total: Extent) -> list[Extent]:
    """A shape with the size that makes up `total` in place of its -1."""
    if not any(isinstance(size, Tensor) for size in sizes):
        if sizes.count(-1) > 1 or min(sizes, default=0) < -1:
            raise ShapeError(f"only one size may be negative, and -1, but the shape is {sizes}")
        missing = total // max(-_product(sizes), 1)
        return [missing if size == -1 else size for size in sizes]
    vector = vector_of(sizes)
    gaps = arithmetic.cast(vector == -1, INDEX)
    check(reduce_sum(gaps) <= 1, "only one size may be -1, but the shape is ", vector)
    check(vector >= -1, "a size must not be below -1, but the shape is ", vector)
    filled = vector + gaps * (1 + total // _larger(-_product(sizes), 1))
    return [filled[i] if isinstance(n, Tensor) or n == -1 else n for i, n in enumerate(sizes)]


def reshape(sp_input: SparseTensor, shape: TensorLike, name: str | None = None) -> SparseTensor:
    """Gives the entries the indices that they have in the reshaped dense tensor.

    Args:
        sp_input: A SparseTensor.
        shape: The new shape, with as many elements. One size may be -1, to be inferred.
        name: Ignored.

    Returns:
        A SparseTensor with the same values, in the same order.

    Examples:
        >>> tf.sparse.reshape(tf.sparse.eye(2), [-1]).indices.numpy().tolist()
        [[0], [3]]
    """
    x = to_sparse(sp_input)
    old = x._sizes()
    rough = reduce_prod(arithmetic.cast(x.dense_shape, dtypes.float64))
    check(rough < float(_INDEX_LIMIT), "int64 cannot count the elements of shape ", x.dense_shape)
    new = _filled_in(entries(as_index(shape, "shape"), "shape"), _product(old))
    check_equal_sizes(_product(old), _product(new), "the numbers of elements")
    return assembled(_reshaped(x._checked_indices(), old, new), x.values, new)


@op("indices", "*old", "*new")
def _reshaped(indices: Tensor, old: Sequence[Extent], new: Sequence[Extent]) -> Tensor:
    flat = layout.full(indices.dims[:1], 0, INDEX)
    for axis, size in enumerate(old):
        flat = flat * to_tensor(size, INDEX) + column(indices, axis)
    digits = []
    for size in reversed(new):
        base = arithmetic.maximum(to_tensor(size, INDEX), 1)  # With a size of 0 there is no entry.
        digits.append(flat % base)
        flat = flat // base
    return from_columns(digits[::-1]) if digits else columns(indices, [])


def concat(
    axis: int,
    sp_inputs: Sequence[SparseTensor],
    expand_nonconcat_dims: bool = False,
    name: str | None = None,
) -> SparseTensor:
    """Joins sparse tensors along an axis.

    Args:
        axis: The axis to join along.
        sp_inputs: SparseTensors of one rank and dtype.
        expand_nonconcat_dims: Whether they may differ along the other axes, which then take the
            largest size.
        name: Ignored.

    Returns:
        A SparseTensor in row-major order.

    Examples:
        >>> x = tf.sparse.concat(1, [tf.sparse.eye(2), tf.sparse.eye(2)])
        >>> tf.sparse.to_dense(x).numpy().tolist()
        [[1.0, 0.0, 1.0, 0.0], [0.0, 1.0, 0.0, 1.0]]
    """
    given = sp_inputs if isinstance(sp_inputs, list | tuple) else [sp_inputs]
    parts = [to_sparse(x, "each of sp_inputs") for x in given]
    if len({x._rank for x in parts}) != 1:
        raise ShapeError(f"cannot join the shapes {[x.shape for x in parts]}")
    sizes, indices = parts[0]._sizes(), [parts[0]._checked_indices()]
    axis = to_axis(axis, len(sizes))
    for x in parts[1:]:
        shift = [size if i == axis else 0 for i, size in enumerate(sizes)]
        indices.append(x._checked_indices() + vector_of(shift))
        for i, size in enumerate(x._sizes()):
            if i != axis and not expand_nonconcat_dims:
                check_equal_sizes(sizes[i], size, f"the sizes of axis {i}")
            sizes[i] = sizes[i] + size if i == axis else _larger(sizes[i], size)
    values = shapes.concat([x.values for x in parts], 0)
    return reorder(assembled(shapes.concat(indices, 0), values, sizes))


def slice(
    sp_input: SparseTensor, start: TensorLike, size: TensorLike, name: str | None = None
) -> SparseTensor:
    """Cuts a box out of a sparse tensor.

    Args:
        sp_input: A SparseTensor.
        start: The first index of the box along each axis.
        size: Its size along each axis. It is cut off where the tensor ends.
        name: Ignored.

    Returns:
        A SparseTensor of the entries in the box, in the same order, with indices from its corner.

    Examples:
        >>> tf.sparse.to_dense(tf.sparse.slice(tf.sparse.eye(3), [1, 0], [1, 9])).numpy().tolist()
        [[0.0, 1.0, 0.0]]
    """
    x = to_sparse(sp_input)
    corner, box = as_index(start, "start"), as_index(size, "size")
    inside = x._picked(_in_box(x.indices, corner, box))
    bounds = zip(x._sizes(), entries(corner, "start"), entries(box, "size"), strict=True)
    sizes = [_larger(_smaller(whole - first, length), 0) for whole, first, length in bounds]
    return assembled(inside.indices - corner, inside.values, sizes)


@op("indices", "start", "size")
def _in_box(indices: Tensor, start: Tensor, size: Tensor) -> Tensor:
    for vector in start, size:
        merge_dims(vector.dims, indices.dims[1:])
        check(less_equal(0, vector), "start and size must not be negative, but one is ", vector)
    offsets = sub(indices, start)
    return true_positions(reduce_min(bitwise_and(less_equal(0, offsets), less(offsets, size)), [1]))


def split(
    sp_input: SparseTensor | None = None,
    num_split: int | None = None,
    axis: int | None = None,
    name: str | None = None,
) -> list[SparseTensor]:
    """Cuts a sparse tensor into parts along an axis.

    Args:
        sp_input: A SparseTensor.
        num_split: The number of parts. If it does not divide the size, the first are one larger.
        axis: The axis to cut.
        name: Ignored.

    Returns:
        A list of SparseTensors.
    """
    x = to_sparse(sp_input)
    if num_split is None or axis is None or num_split < 1:
        raise ShapeError("split needs an axis, and a positive num_split")
    axis, sizes = to_axis(axis, x._rank), x._sizes()
    each, extra = sizes[axis] // num_split, sizes[axis] % num_split
    bounds = [each * i + _smaller(extra, i) for i in range(to_count(num_split) + 1)]
    return [
        slice(x, vector_of(replace([0] * x._rank, axis, a)), vector_of(replace(sizes, axis, b - a)))
        for a, b in itertools.pairwise(bounds)
    ]


def retain(sp_input: SparseTensor, to_retain: TensorLike) -> SparseTensor:
    """Keeps some of the entries.

    Args:
        sp_input: A SparseTensor.
        to_retain: A bool for each entry.

    Returns:
        A SparseTensor of the same shape, with the entries that are marked true.

    Examples:
        >>> x = tf.sparse.from_dense([1, -2, 3])
        >>> tf.sparse.to_dense(tf.sparse.retain(x, x.values > 0)).numpy().tolist()
        [1, 0, 3]
    """
    x = to_sparse(sp_input)
    return x._picked(_retained(to_retain, x.values))


@op("flags", "values")
def _retained(flags: TensorLike, values: Tensor) -> Tensor:
    mask = to_tensor(flags, hint=dtypes.bool)
    if not mask.dtype.is_bool and mask.dims != (0,):
        raise DTypeError(f"to_retain must be bools, not {mask.dtype.name}")
    merge_dims(mask.dims, values.dims)
    return true_positions(mask)


def reset_shape(sp_input: SparseTensor, new_shape: TensorLike | None = None) -> SparseTensor:
    """Changes the dense shape, and leaves the entries where they are.

    Args:
        sp_input: A SparseTensor.
        new_shape: A shape that is nowhere smaller. By default, the least that holds the entries.

    Returns:
        A SparseTensor with the same indices and values.
    """
    x = to_sparse(sp_input)
    indices = x._checked_indices()
    if new_shape is None:
        return SparseTensor(indices, x.values, runs.largest(indices + 1))
    result = SparseTensor(indices, x.values, new_shape)
    grows = x.dense_shape <= result.dense_shape
    check(grows, "shape ", result.dense_shape, " is smaller than shape ", x.dense_shape)
    return result


def fill_empty_rows(
    sp_input: SparseTensor, default_value: TensorLike, name: str | None = None
) -> tuple[SparseTensor, Tensor]:
    """Gives each row that has no entry one, in its first column.

    Args:
        sp_input: A SparseTensor.
        default_value: A scalar: the value of the new entries.
        name: Ignored.

    Returns:
        A SparseTensor with its entries sorted by row, and for each row whether it was empty.
    """
    x = to_sparse(sp_input)
    is_empty = arithmetic.equal(runs.tally(column(x._checked_indices(), 0), x._row_count()), 0)
    new = columns(where(is_empty), [0, *[None] * (x._rank - 1)])
    default = creation.to_scalar(default_value, "default_value", x.dtype)
    values = shapes.concat([x.values, creation.fill([runs.size_of(new)], default)], 0)
    filled = assembled(shapes.concat([x.indices, new], 0), values, x._sizes())
    return filled._picked(row_major_order(columns(filled.indices, [0]))), is_empty
