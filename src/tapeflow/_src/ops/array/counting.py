"""Counting how often integers occur."""

from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.segments import id_count, unsorted_segment_sum
from tapeflow._src.ops.math.factories import of_kind
from tapeflow._src.ops.math.reductions import reduce_sum
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import less, less_equal, maximum, minimum, mul
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import INTEGERS, add, cast, select
from tapeflow._src.primitives.indexing import scatter
from tapeflow._src.util.errors import ShapeError


def _naturals(values: Any, what: str) -> Tensor:
    x = cast(to_tensor(values), dtypes.int64)
    check(less_equal(0, x), f"{what} must not be negative, but are ", x)
    return x


def _weights(weights: Any, like: Tensor, dtype: Any) -> Tensor:
    if weights is None:
        return layout.full(like.dims, 1, dtypes.as_dtype(dtype))
    x = to_tensor(weights)
    sizes.merge_dims(x.dims, like.dims)
    return x


@op("rows", "columns", "weights")
def _tally(rows: Any, columns: Any, weights: Any, dims: Any) -> Tensor:
    """Adds each weight to its cell of a matrix, unless its column is beyond the last."""
    rows, columns, (height, width) = to_tensor(rows), to_tensor(columns), dims
    cells = select(less(columns, int(width)), add(mul(rows, int(width)), columns), -1)
    return layout.reshape(unsorted_segment_sum(weights, cells, height * width), dims)


@op("arr", "weights")
def bincount(
    arr: Any,
    weights: Any = None,
    minlength: Any = None,
    maxlength: Any = None,
    dtype: Any = dtypes.int32,
    name: str | None = None,
    axis: Any = None,
    binary_output: bool = False,
) -> Tensor:
    """Counts how often each of 0, 1, 2... occurs in `arr`, or sums the `weights` that go with it.

    The result reaches the largest value, within `minlength` and `maxlength`. With `axis=-1`, each
    row of a matrix is counted apart. With `binary_output`, no count goes above 1.

    >>> tf.math.bincount([1, 3, 1]).numpy().tolist()
    [0, 2, 0, 1]
    """
    if weights is not None and binary_output:
        raise ShapeError("give either weights or binary_output, not both")
    if None not in (minlength, maxlength) and maxlength < minlength:
        raise ShapeError(f"maxlength {maxlength} is below minlength {minlength}")
    values = _naturals(arr, "the values")
    if axis not in (None, 0, -1) or (axis == -1 and len(values.dims) > 2):
        raise ShapeError(f"axis must be None, 0, or -1 for a matrix, but is {axis}")
    length = maxlength
    if maxlength is None or maxlength != minlength:
        length = maximum(id_count(values), int(minlength or 0))
        length = length if maxlength is None else minimum(length, int(maxlength))
    by_row = axis == -1 and len(values.dims) == 2
    height = values.dims[0] if by_row else 1
    rows = layout.reshape(iota(height, dtypes.int64), (height, 1) if by_row else ())
    counts = _tally(rows, values, _weights(weights, values, dtype), (height, length))
    counts = minimum(counts, 1) if binary_output else counts
    return counts if by_row else reduce_sum(counts, 0)


def _without_last_one(x: Tensor, other: Tensor) -> Tensor:
    extra = len(x.dims) == len(other.dims) + 1 and sizes.compatible(x.dims[-1], 1)
    return layout.reshape(x, x.dims[:-1]) if extra else x


@op("labels", "predictions", "weights")
def confusion_matrix(
    labels: Any,
    predictions: Any,
    num_classes: Any = None,
    weights: Any = None,
    dtype: Any = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """Counts each pair of a label (the row) and a prediction (the column), or sums its `weights`.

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
        check(less(largest, int(num_classes)), f"a class is not below {num_classes}: ", largest)
    amounts = cast(_weights(weights, rows, dtype), dtypes.as_dtype(dtype))
    return _tally(rows, columns, amounts, (num_classes, num_classes))


@op("x")
def invert_permutation(x: Any, name: str | None = None) -> Tensor:
    """Returns the y for which y[x[i]] = i.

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
