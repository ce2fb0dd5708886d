"""Sorting, searching and counting."""

from __future__ import annotations

from typing import NamedTuple

from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.sizes import (
    is_unknown,
    merge_dims,
    to_axis,
    to_shape,
    to_size,
)
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_indices, to_scalar
from tapeflow._src.ops.array.masks import true_positions
from tapeflow._src.ops.math.reductions import counts_as, position_dtype
from tapeflow._src.primitives import layout, sorting
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    bitwise_or,
    div,
    equal,
    invert,
    less,
    less_equal,
    maximum,
    minimum,
    mul,
    not_equal,
    sub,
)
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.cumulative import cumsum
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import reduce_min, reduce_sum
from tapeflow._src.util.errors import ShapeError


class TopKV2(NamedTuple):
    """The result of `top_k`: the largest `values`, and their `indices` along the last axis."""

    values: Tensor
    indices: Tensor


class Unique(NamedTuple):
    """The result of `unique`: the distinct elements `y`, and the `idx` into them of each input."""

    y: Tensor
    idx: Tensor


class UniqueWithCounts(NamedTuple):
    """The result of `unique_with_counts`: that of `unique`, and the `count` of each of `y`."""

    y: Tensor
    idx: Tensor
    count: Tensor  # type: ignore[assignment]


def take_last(x: Tensor, indices: Tensor) -> Tensor:
    """Picks along the last axis, with indices of its own for each row."""
    last = len(x.dims) - 1
    return gather(x, indices, last, last)


def _order(values: TensorLike, axis: IntLike, direction: str) -> tuple[Tensor, Tensor, int]:
    """The values with `axis` moved last, the order that sorts them, and where that axis was."""
    if direction not in ("ASCENDING", "DESCENDING"):
        raise ShapeError(f'direction must be "ASCENDING" or "DESCENDING", not {direction!r}')
    x = to_tensor(values)
    axis = to_axis(axis, len(x.dims))
    x = layout.move_axis(x, axis, len(x.dims) - 1)
    return x, sorting.argsort(x, direction == "DESCENDING"), axis


@op("values")
def sort(
    values: TensorLike, axis: IntLike = -1, direction: str = "ASCENDING", name: str | None = None
) -> Tensor:
    """Sorts a tensor along an axis. NaN counts as the largest value.

    Args:
        values: A tensor of integers or floats.
        axis: The axis to sort along.
        direction: "ASCENDING" or "DESCENDING".
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `values`.

    Examples:
        >>> tf.sort([3, 1, 2], direction="DESCENDING").numpy().tolist()
        [3, 2, 1]
    """
    x, order, axis = _order(values, axis, direction)
    return layout.move_axis(take_last(x, order), len(x.dims) - 1, axis)


@op("values")
def argsort(
    values: TensorLike,
    axis: IntLike = -1,
    direction: str = "ASCENDING",
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    """Returns the indices that sort a tensor along an axis. NaN counts as the largest value.

    Args:
        values: A tensor of integers or floats.
        axis: The axis to sort along.
        direction: "ASCENDING" or "DESCENDING".
        stable: Not used: equal elements always keep their order.
        name: A name for the op.

    Returns:
        An int32 tensor with the shape of `values`.

    Examples:
        >>> tf.argsort([30, 10, 20]).numpy().tolist()
        [1, 2, 0]
    """
    x, order, axis = _order(values, axis, direction)
    return layout.move_axis(cast(order, dtypes.int32), len(x.dims) - 1, axis)


@op("input")
def top_k(
    input: TensorLike,
    k: IntLike = 1,
    sorted: bool = True,
    index_type: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> TopKV2:
    """Returns the `k` largest values along the last axis, and their indices.

    Among ties the lowest index comes first. NaN counts as the largest value.

    Args:
        input: A tensor of integers or floats, of rank 1 or more.
        k: How many to take, which is at most the size of the last axis.
        sorted: Not used: the values always come in descending order.
        index_type: The integer dtype of the indices. It must hold every index of the last axis.
        name: A name for the op.

    Returns:
        A named tuple `(values, indices)`. Both have the shape of `input`, with `k` as the last
        size.

    Examples:
        >>> tf.nn.top_k([1, 5, 3], 2).indices.numpy().tolist()
        [1, 2]
    """
    x, order, last = _order(input, -1, "DESCENDING")
    best = layout.narrow(order, last, 0, *to_shape([k]))
    return TopKV2(take_last(x, best), cast(best, position_dtype(index_type, x.dims[last] - 1)))


@op("targets", "predictions", "k")
def in_top_k(
    targets: TensorLike, predictions: TensorLike, k: TensorLike, name: str | None = None
) -> Tensor:
    """Returns whether the target of each example is among its `k` highest predictions.

    It is if fewer than `k` classes score strictly higher, so all classes that tie at the boundary
    count as in.

    Args:
        targets: An integer vector with the class of each example.
        predictions: A matrix of scores, with a row for each example and a column for each class.
        k: How many of the highest scores count, a scalar.
        name: A name for the op.

    Returns:
        A bool vector. It is false where the target is out of range, or any score in the row is not
        finite.

    Examples:
        >>> tf.math.in_top_k([0, 2], [[0.1, 0.7, 0.2], [0.1, 0.7, 0.2]], 2).numpy().tolist()
        [False, True]
    """
    labels, scores = cast(to_indices(targets, "targets"), dtypes.int64), to_tensor(predictions)
    if (len(labels.dims), len(scores.dims)) != (1, 2):
        raise ShapeError("expected a vector of targets and a matrix of predictions")
    valid = bitwise_and(less_equal(0, labels), less(labels, scores.dims[1]))
    own = take_last(scores, layout.insert_axes(select(valid, labels, 0), [1]))
    if scores.dtype.is_floating:
        valid = bitwise_and(valid, reduce_min(less(absolute(scores), float("inf")), [1]))
    better = reduce_sum(cast(less(own, scores), dtypes.int64), [1])
    return bitwise_and(valid, less(better, cast(to_scalar(k, "k"), dtypes.int64)))


@op("sorted_sequence", "values")
def searchsorted(
    sorted_sequence: TensorLike,
    values: TensorLike,
    side: str = "left",
    out_type: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """Returns where values would be inserted into sorted rows, to keep them sorted.

    Args:
        sorted_sequence: A tensor in ascending order along its last axis. The order is not checked.
        values: The values to place, with the same dtype and the same shape except along the last
            axis. Each row is placed in the matching row of `sorted_sequence`.
        side: Whether a value goes to the "left" or the "right" of the elements that equal it.
        out_type: The integer dtype of the result. It must hold the length of a sorted row.
        name: A name for the op.

    Returns:
        A tensor with the shape of `values`, of indices from 0 to the length of a sorted row.

    Examples:
        >>> tf.searchsorted([1, 3, 3, 5], [3, 6]).numpy().tolist()
        [1, 4]
    """
    if side not in ("left", "right"):
        raise ShapeError(f'side must be "left" or "right", not {side!r}')
    rows, x = to_tensors(sorted_sequence, values)
    if not rows.dims or not x.dims:
        raise ShapeError("neither operand may be a scalar")
    merge_dims(rows.dims[:-1], x.dims[:-1])
    length, passed = rows.dims[-1], layout.full(x.dims, 0, dtypes.int64)
    # A binary search, which settles one bit of the answer in each step.
    for bit in reversed(range(1 if is_unknown(length) else int(length).bit_length())):
        further = minimum(add(passed, 1 << bit), length)
        pivot = take_last(rows, sub(further, 1))
        passed = select(
            less(pivot, x) if side == "left" else invert(less(x, pivot)), further, passed
        )
    return cast(passed, position_dtype(out_type, length))


def _count(bins: Tensor, length: int, dtype: DType) -> Tensor:
    """How often each number below `length` occurs."""
    zeros, ones = layout.full([length], 0, dtypes.int64), layout.full(bins.dims, 1, dtypes.int64)
    return counts_as(scatter(zeros, bins, ones, "add"), dtype, bins)


@op("x")
def unique_with_counts(
    x: TensorLike, out_idx: DTypeLike = dtypes.int32, name: str | None = None
) -> UniqueWithCounts:
    """Returns what `unique` does, and how often each distinct element occurs.

    Args:
        x: A vector.
        out_idx: The integer dtype of `idx` and `count`. It must hold the length of `x`.
        name: A name for the op.

    Returns:
        A named tuple `(y, idx, count)`, in which `y[i]` occurs `count[i]` times in `x`.

    Examples:
        >>> tf.unique_with_counts([7, 2, 7, 5]).count.numpy().tolist()
        [2, 1, 1]
    """
    x = _vector(x)
    return _unique(x, position_dtype(out_idx, x.dims[0]))


def _vector(value: TensorLike) -> Tensor:
    x = to_tensor(value)
    if len(x.dims) != 1:
        raise ShapeError("expected a vector")
    return x


def _unique(x: Tensor, dtype: DType) -> UniqueWithCounts:
    length, order = x.dims[0], sorting.argsort(x)
    ordered, place = gather(x, order), iota(length, dtypes.int64)
    opens = bitwise_or(
        equal(place, 0), not_equal(ordered, gather(ordered, maximum(sub(place, 1), 0)))
    )
    # Each element's leader is the first that equals it, which opens its run in the sorted order.
    runs = sub(cumsum(cast(opens, dtypes.int64), 0), 1)
    firsts = scatter(layout.full([length], length, dtypes.int64), runs, order, "min")
    leaders = scatter(layout.zeros(order.type), order, gather(firsts, runs), "set")
    leads = equal(leaders, place)
    ids = gather(sub(cumsum(cast(leads, dtypes.int64), 0), 1), leaders)
    return _distinct(x, ids, true_positions(leads), dtype)


@op("x", "ids", "firsts")
def _distinct(x: Tensor, ids: Tensor, firsts: Tensor, dtype: DType) -> UniqueWithCounts:
    """`firsts` are the positions at which each of the `ids` first appears."""
    return UniqueWithCounts(gather(x, firsts), cast(ids, dtype), _count(ids, firsts.dims[0], dtype))


@op("x")
def unique(x: TensorLike, out_idx: DTypeLike = dtypes.int32, name: str | None = None) -> Unique:
    """Returns the distinct elements of a vector, in the order in which they first appear.

    Args:
        x: A vector. Each NaN in it counts as distinct.
        out_idx: The integer dtype of `idx`. It must hold every index of `x`.
        name: A name for the op.

    Returns:
        A named tuple `(y, idx)`. `y` has the distinct elements, and `idx` is as long as `x`, with
        `x[i] == y[idx[i]]`.

    Examples:
        >>> [part.numpy().tolist() for part in tf.unique([7, 2, 7, 5])]
        [[7, 2, 5], [0, 1, 0, 2]]
    """
    x = _vector(x)
    return Unique(*_unique(x, position_dtype(out_idx, x.dims[0] - 1))[:2])


@op("values", "value_range")
def histogram_fixed_width(
    values: TensorLike,
    value_range: TensorLike,
    nbins: IntLike = 100,
    dtype: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """Counts values in bins of equal width, each of which includes its lower edge.

    Args:
        values: A tensor of integers or floats, of any shape.
        value_range: The lower edge of the first bin and the upper edge of the last, with the dtype
            of `values`. A value outside counts in the nearest bin.
        nbins: The number of bins.
        dtype: The dtype of the counts. A count too large for an integer dtype is an error.
        name: A name for the op.

    Returns:
        A vector of `nbins` counts.

    Raises:
        InvalidArgumentError: If a value is NaN, or `value_range` does not increase.

    Examples:
        >>> tf.histogram_fixed_width([-1.0, 0.5, 1.5, 1.7], [0.0, 2.0], 2).numpy().tolist()
        [2, 2]
    """
    x, ends = (cast(v, dtypes.float64) for v in to_tensors(values, value_range))
    merge_dims(ends.dims, (2,))
    nbins = to_size(nbins)
    if nbins < 1:
        raise ShapeError(f"nbins must be positive, not {nbins}")
    low, high = (layout.reshape(layout.narrow(ends, 0, i, 1), ()) for i in (0, 1))
    scaled = div(mul(sub(x, low), nbins), sub(high, low))
    bins = cast(minimum(maximum(scaled, 0), nbins - 1), dtypes.int64)
    check(less(low, high), "histogram_fixed_width: value_range must increase, but is ", ends)
    check(equal(x, x), "histogram_fixed_width: a value is NaN")
    return _count(bins, nbins, dtypes.as_dtype(dtype))
