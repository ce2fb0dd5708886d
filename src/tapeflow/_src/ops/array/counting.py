"""Counting how often integers occur."""

from __future__ import annotations

from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import to_size
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import whole_numbers
from tapeflow._src.ops.array.segments import id_count, unsorted_segment_sum
from tapeflow._src.ops.math.factories import of_kind
from tapeflow._src.ops.math.reductions import counts_as, reduce_sum
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import less, less_equal, maximum, minimum, mul
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import INTEGERS, add, cast, select
from tapeflow._src.primitives.indexing import scatter
from tapeflow._src.util.errors import ShapeError


def _naturals(values: TensorLike, what: str) -> Tensor:
    """Converts to int64, and checks at run time that no value is negative."""
    x = whole_numbers(values, what)
    check(less_equal(0, x), f"{what} must not be negative, but are ", x)
    return x


def _weights(weights: TensorLike | None, like: Tensor) -> Tensor:
    """The weights for the elements of `like`, which by default are ones of int64."""
    if weights is None:
        return layout.full(like.dims, 1, dtypes.int64)
    x = to_tensor(weights)
    sizes.merge_dims(x.dims, like.dims)
    return x


@op("rows", "columns", "weights")
def _tally(rows: TensorLike, columns: TensorLike, weights: TensorLike, dims: sizes.Dims) -> Tensor:
    """Adds each weight to its cell of a matrix, unless its column is beyond the last."""
    rows, columns, (height, width) = to_tensor(rows), to_tensor(columns), dims
    cells = select(less(columns, to_size(width)), add(mul(rows, to_size(width)), columns), -1)
    return layout.reshape(unsorted_segment_sum(weights, cells, height * width), dims)


@op("arr", "weights", shape=lambda axis: (sizes.UNKNOWN,) if axis in (None, 0) else None)
def bincount(
    arr: TensorLike,
    weights: TensorLike | None = None,
    minlength: IntLike | None = None,
    maxlength: IntLike | None = None,
    dtype: DTypeLike = dtypes.int32,
    name: str | None = None,
    axis: IntLike | None = None,
    binary_output: bool = False,
) -> Tensor:
    """Counts how often each of 0, 1, 2... occurs in `arr`.

    The length of the result depends on the data, unless `minlength` equals `maxlength`.

    Args:
        arr: A tensor of integers, none of them negative. Floats must be whole numbers.
        weights: A tensor with the shape of `arr`. If given, each element adds its weight in place
            of 1.
        minlength: The least number of bins.
        maxlength: The greatest number of bins. Values at or above it are not counted.
        dtype: The dtype of the counts, which must hold them. With `weights`, the result has their
            dtype instead.
        name: A name for the op.
        axis: None or 0 to count all elements together, or -1 to count each row of a matrix apart.
        binary_output: Whether to give 1 for every value that occurs, in place of its count. It
            cannot be combined with `weights`.

    Returns:
        A vector with a bin for each value up to the largest, within the two lengths. With
        `axis=-1`, a matrix gives one such row for each of its own.

    Examples:
        >>> tf.math.bincount([1, 3, 1]).numpy().tolist()
        [0, 2, 0, 1]
    """
    if weights is not None and binary_output:
        raise ShapeError("give either weights or binary_output, not both")
    if minlength is not None and maxlength is not None and to_size(maxlength) < to_size(minlength):
        raise ShapeError(f"maxlength {maxlength} is below minlength {minlength}")
    values = _naturals(arr, "the values")
    if axis not in (None, 0, -1) or (axis == -1 and len(values.dims) > 2):
        raise ShapeError(f"axis must be None, 0, or -1 for a matrix, but is {axis}")
    length = maxlength
    if maxlength is None or maxlength != minlength:
        length = maximum(id_count(values), to_size(minlength or 0))
        length = length if maxlength is None else minimum(length, to_size(maxlength))
    by_row = axis == -1 and len(values.dims) == 2
    height = values.dims[0] if by_row else 1
    rows = layout.reshape(iota(height, dtypes.int64), (height, 1) if by_row else ())
    counts = _tally(rows, values, _weights(weights, values), (height, length))
    counts = minimum(counts, 1) if binary_output else counts
    counts = counts if by_row else reduce_sum(counts, 0)
    return counts_as(counts, dtype, values) if weights is None else counts


def _without_last_one(x: Tensor, other: Tensor) -> Tensor:
    """`x` without a last axis of size 1, if that is the one axis that it has more than `other`."""
    extra = len(x.dims) == len(other.dims) + 1 and sizes.compatible(x.dims[-1], 1)
    return layout.reshape(x, x.dims[:-1]) if extra else x


def _square(num_classes: IntLike | None) -> sizes.Dims | None:
    return shape_rules.as_given([sizes.UNKNOWN if num_classes is None else num_classes] * 2)


@op("labels", "predictions", "weights", shape=_square)
def confusion_matrix(
    labels: TensorLike,
    predictions: TensorLike,
    num_classes: IntLike | None = None,
    weights: TensorLike | None = None,
    dtype: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """Counts how often each label goes with each prediction.

    Args:
        labels: The true classes: integers from 0, usually a vector.
        predictions: The predicted classes, in the shape of `labels`. Either of the two may have an
            extra last axis of size 1.
        num_classes: The number of classes, which every class must be below. By default, one more
            than the largest.
        weights: A tensor with the shape of `labels`. If given, each pair adds its weight in place
            of 1.
        dtype: The dtype of the result, to which `weights` are cast.
        name: A name for the op.

    Returns:
        A square matrix with a row for each label and a column for each prediction.

    Examples:
        >>> tf.math.confusion_matrix([0, 1, 1], [0, 0, 0]).numpy().tolist()
        [[1, 0], [2, 0]]
    """
    rows, columns = _naturals(labels, "labels"), _naturals(predictions, "predictions")
    rows, columns = _without_last_one(rows, columns), _without_last_one(columns, rows)
    sizes.merge_dims(rows.dims, columns.dims)
    largest = maximum(rows, columns)
    if num_classes is None:
        num_classes = id_count(largest)
    else:
        check(less(largest, to_size(num_classes)), f"a class is not below {num_classes}: ", largest)
    amounts, dims = _weights(weights, rows), (num_classes, num_classes)
    if weights is None:
        return counts_as(_tally(rows, columns, amounts, dims), dtype, rows)
    return _tally(rows, columns, cast(amounts, dtypes.as_dtype(dtype)), dims)


@op("x")
def invert_permutation(x: TensorLike, name: str | None = None) -> Tensor:
    """Returns the inverse of a permutation: the y for which y[x[i]] = i.

    Args:
        x: An integer vector of length n that holds each of 0 to n - 1 once.
        name: A name for the op.

    Returns:
        A vector with the length and dtype of `x`.

    Raises:
        InvalidArgumentError: If an element is out of range or occurs twice.

    Examples:
        >>> tf.math.invert_permutation([2, 0, 1]).numpy().tolist()
        [1, 2, 0]
    """
    x = of_kind(to_tensor(x), INTEGERS)
    if len(x.dims) != 1:
        raise ShapeError("a permutation must be a vector")
    positions = iota(x.dims[0], dtypes.int64)
    inverse = scatter(layout.full(x.dims, -1, positions.dtype), x, positions, "set")
    check(less_equal(0, inverse), "an index comes twice in ", x)
    return cast(inverse, x.dtype)
