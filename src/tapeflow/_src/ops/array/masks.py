"""Choosing elements by a condition, and taking tensors apart and together by labels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tapeflow._src.dispatch.aliases import IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import Dims, merge_dims, to_axis, to_count, to_dims, to_shape, to_size
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array.creation import to_indices, whole_numbers
from tapeflow._src.ops.array.static import entries
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    bitwise_and,
    less,
    less_equal,
    maximum,
    quotient,
    remainder,
    sub,
)
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.cumulative import cumsum
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import reduce_max, reduce_prod, reduce_sum
from tapeflow._src.primitives.sorting import argsort
from tapeflow._src.util.errors import ShapeError


def _flat(x: Tensor) -> Tensor:
    return layout.reshape(x, [math.prod(x.dims)])


def _marked(mask: Tensor) -> tuple[Tensor, Tensor]:
    """A vector that begins with the flat positions at which a mask is true, and their number."""
    flags = _flat(cast(mask, dtypes.bool))
    counts, size = cast(flags, dtypes.int64), flags.dims[0]
    # The false ones all go to one spare place at the end.
    ranks = select(flags, sub(cumsum(counts, 0), 1), size)
    empty = layout.full([size + 1], 0, dtypes.int64)
    return scatter(empty, ranks, iota(size, dtypes.int64), "set"), reduce_sum(counts, [0])


@op("x", sizes=["count"])
def _first(x: Tensor, count: IntLike) -> Tensor:
    return layout.narrow(x, 0, 0, to_size(count))


def true_positions(mask: Tensor) -> Tensor:
    """The flat positions at which a mask is true.

    Their number depends on the data, so pass the result to ops only, never to a primitive.
    """
    return _first(*_marked(mask))


@op("flat", "*sizes")
def _coordinates(flat: Tensor, sizes: Sequence[int | Tensor], axis: int) -> Tensor:
    """The coordinates of row-major positions, along a new `axis`."""
    digits = []
    for size in to_tensors(*sizes, dtype=flat.dtype)[::-1]:
        digits.append(layout.insert_axes(remainder(flat, size), [axis]))
        flat = quotient(flat, size)
    return layout.concat(digits[::-1], axis)


@op("condition", "x", "y")
def where(
    condition: TensorLike,
    x: TensorLike | None = None,
    y: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Chooses between `x` and `y` by a condition, or finds where a condition holds.

    The branch that is not chosen adds nothing to a derivative, even if it is infinite or NaN.

    Args:
        condition: A bool tensor. Without `x` and `y` it may hold numbers too, and cannot be a
            scalar.
        x: The values where `condition` is true. Give both `x` and `y`, or neither.
        y: The values where it is false, with the dtype of `x`.
        name: A name for the op.

    Returns:
        A tensor with the dtype of `x` and the shape that all three broadcast to. Without `x` and
        `y`, an int64 matrix with a row of coordinates for each true or nonzero element of
        `condition`, in row-major order.

    Examples:
        >>> tf.where([True, False], [1, 2], 0).numpy().tolist()
        [1, 0]
        >>> tf.where([[0, 3], [4, 0]]).numpy().tolist()
        [[0, 1], [1, 0]]
    """
    if (x is None) != (y is None):
        raise ShapeError("give both x and y, or neither")
    mask = to_tensor(condition)
    if x is not None and y is not None:
        return select(mask, *to_tensors(x, y))
    if not mask.dims:
        raise ShapeError("a scalar condition has no coordinates")
    return _coordinates(true_positions(mask), [constant(n, dtypes.int64) for n in mask.dims], 1)


@op("indices", "dims")
def unravel_index(indices: TensorLike, dims: TensorLike, name: str | None = None) -> Tensor:
    """Turns row-major positions into coordinates.

    Args:
        indices: An integer scalar or vector of positions.
        dims: The shape that they are positions in: a vector of the same dtype.
        name: A name for the op.

    Returns:
        A tensor with the dtype of `indices`, and the shape `[len(dims), *indices.shape]`: a row for
        each axis.

    Raises:
        InvalidArgumentError: If a position lies outside the shape.

    Examples:
        >>> tf.unravel_index([1, 5], [2, 3]).numpy().tolist()
        [[0, 1], [1, 2]]
    """
    flat, shape = to_tensors(indices, dims)
    if len(to_indices(flat).dims) > 1 or len(shape.dims) != 1 or shape.dims == (0,):
        raise ShapeError("indices must be a scalar or a vector, and dims a vector with elements")
    index, count = cast(flat, dtypes.int64), reduce_prod(cast(shape, dtypes.int64), [0])
    valid = bitwise_and(less_equal(0, index), less(index, count))
    check(valid, "unravel_index: ", flat, " are not all positions in shape ", shape)
    return cast(_coordinates(index, entries(shape, "dims"), 0), flat.dtype)


def _merge_leading(x: Tensor, dims: Dims, axis: int = 0) -> Tensor:
    """Merges the axes of `x` from `axis` on that have the shape `dims`."""
    merge_dims(x.dims[axis : axis + len(dims)], dims)
    return layout.flatten_axes(x, axis, axis + len(dims))


@op("x", "order", sizes=["count"])
def _take_first(x: Tensor, order: Tensor, count: IntLike, axis: int = 0) -> Tensor:
    return gather(x, layout.narrow(order, 0, 0, to_size(count)), axis)


@op("tensor", "mask")
def boolean_mask(
    tensor: TensorLike, mask: TensorLike, axis: IntLike | None = None, name: str = "boolean_mask"
) -> Tensor:
    """Keeps the slices of a tensor where `mask` is true, in row-major order.

    Args:
        tensor: The tensor to pick from.
        mask: A bool tensor of rank 1 or more, whose shape is that of the axes of `tensor` from
            `axis` on, as far as it reaches.
        axis: The first axis that the mask covers. By default, 0.
        name: A name for the op.

    Returns:
        A tensor with the dtype of `tensor`, in which one axis replaces those that the mask covers.
        Its size is the number of true elements.

    Examples:
        >>> tf.boolean_mask([[1, 2], [3, 4], [5, 6]], [True, False, True]).numpy().tolist()
        [[1, 2], [5, 6]]
    """
    x, flags = to_tensor(tensor), to_tensor(mask)
    if not flags.dims:
        raise ShapeError("the mask must not be a scalar")
    axis = to_axis(axis or 0, len(x.dims))
    return _take_first(_merge_leading(x, flags.dims, axis), *_marked(flags), axis)


@op("data", "partitions")
def dynamic_partition(
    data: TensorLike, partitions: TensorLike, num_partitions: int, name: str | None = None
) -> list[Tensor]:
    """Deals the slices of `data` out to several tensors, by a label for each slice.

    Args:
        data: The tensor to deal out.
        partitions: Integer labels from 0 to below `num_partitions`, in the shape of the leading
            axes of `data`.
        num_partitions: The number of results.
        name: A name for the op.

    Returns:
        A list of `num_partitions` tensors. Tensor i has the slices with label i along its first
        axis, in their original order.

    Examples:
        >>> [x.numpy().tolist() for x in tf.dynamic_partition([10, 20, 30], [1, 0, 1], 2)]
        [[20], [10, 30]]
    """
    labels = to_indices(partitions, "partitions")
    rows, labels = _merge_leading(to_tensor(data), labels.dims), _flat(labels)
    if to_count(num_partitions) < 1:
        raise ShapeError(f"num_partitions must be positive, not {num_partitions}")
    nothing = layout.full([num_partitions], 0, dtypes.int64)
    counts = scatter(nothing, labels, layout.full(labels.dims, 1, dtypes.int64), "add")
    return _runs(gather(rows, argsort(labels)), counts)


@op("rows")
def _runs(rows: Tensor, counts: ShapeLike) -> list[Tensor]:
    """Cuts `rows` into consecutive runs, of the lengths in `counts`."""
    lengths = to_dims(counts)
    return [layout.narrow(rows, 0, sum(lengths[:i]), n) for i, n in enumerate(lengths)]


@op("*indices", "*data")
def dynamic_stitch(
    indices: Sequence[TensorLike], data: Sequence[TensorLike], name: str | None = None
) -> Tensor:
    """Interleaves several tensors into one, whose slice `indices[i][j]` is `data[i][j]`.

    Where an index occurs twice the last one wins, and a slice that no index names is zero.

    Args:
        indices: A list of integer tensors, with no negative element.
        data: A list of as many tensors, of one dtype. The shape of each is that of its indices,
            followed by the shape of a slice.
        name: A name for the op.

    Returns:
        A tensor whose first axis reaches the largest index, and whose other axes are those of a
        slice.

    Examples:
        >>> tf.dynamic_stitch([[1], [0, 2]], [[20], [10, 30]]).numpy().tolist()
        [10, 20, 30]
    """
    if not isinstance(indices, list | tuple) or not isinstance(data, list | tuple):
        raise TypeError("dynamic_stitch: indices and data must be lists")
    if not indices or len(indices) != len(data):
        raise ShapeError(f"{len(indices)} index tensors do not go with {len(data)} of data")
    places = [whole_numbers(x, "indices") for x in indices]
    parts = [_merge_leading(x, at.dims) for x, at in zip(to_tensors(*data), places, strict=True)]
    targets = layout.concat(list(map(_flat, places)), 0)
    return _stitched(
        layout.concat(parts, 0), targets, add(maximum(reduce_max(targets, [0]), -1), 1)
    )


@op("rows", "targets")
def _stitched(rows: Tensor, targets: Tensor, length: IntLike) -> Tensor:
    empty = layout.zeros(TensorType(rows.dtype, to_shape([length, *rows.dims[1:]])))
    return scatter(empty, targets, rows, "set")
