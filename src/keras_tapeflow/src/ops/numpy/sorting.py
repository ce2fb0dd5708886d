"""Sorting, and the searches and counts that rest on order."""

from collections.abc import Sequence

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.numpy.logic import isnan
from keras_tapeflow.src.ops.promotion import (
    as_dtype,
    inexact,
    numeric,
    operand,
    promote,
    with_bools,
)
from keras_tapeflow.src.ops.shapes import (
    Size,
    along,
    flatten,
    merge_last,
    move_axes,
    size_of,
)
from keras_tapeflow.src.ops.sparse import AnyTensor, sparse_one_hot


def sort(x: TensorLike, axis: int | None = -1) -> tf.Tensor:
    return with_bools(lambda x: tf.sort(*along(x, axis)), operand(x))


def argsort(x: TensorLike, axis: int | None = -1) -> tf.Tensor:
    x = operand(x, numeric)
    return tf.argsort(*along(x, axis if len(x.shape) else None))


def argpartition(x: TensorLike, kth: int | Sequence[int], axis: int | None = -1) -> tf.Tensor:
    """A full sort is a partition at every `kth`."""
    return argsort(x, axis)


def searchsorted(sorted_sequence: TensorLike, values: TensorLike, side: str = "left") -> tf.Tensor:
    sequence, values = promote(sorted_sequence, values, rule=numeric)
    if len(sequence.shape) != 1:
        raise ValueError(
            "`searchsorted` only supports 1-D sorted sequences. Use `vectorized_map` for a batch. "
            f"Received: sorted_sequence.shape={sequence.shape}"
        )
    return tf.reshape(tf.searchsorted(sequence, flatten(values), side), tf.shape(values))


def digitize(x: TensorLike, bins: TensorLike) -> tf.Tensor:
    return searchsorted(bins, x, side="right")


def isin(
    x1: TensorLike, x2: TensorLike, assume_unique: bool = False, invert: bool = False
) -> tf.Tensor:
    x, members = promote(x1, x2, rule=numeric)
    members = tf.sort(flatten(members))
    found = (searchsorted(members, x, "left") < searchsorted(members, x, "right")) & ~isnan(x)
    return ~found if invert else found


def bincount(
    x: TensorLike, weights: TensorLike | None = None, minlength: Size = 0, sparse: bool = False
) -> AnyTensor:
    classes = operand(x, numeric)
    weights = None if weights is None else operand(weights, numeric)
    if not sparse:
        return tf.math.bincount(classes, weights, minlength, axis=-1)
    tf.debugging.assert_non_negative(classes, "`bincount` counts non-negative integers")
    length = tf.maximum(tf.cast(tf.reduce_max(classes), tf.int64) + 1, tf.cast(minlength, tf.int64))
    weights = tf.ones_like(classes, tf.int32) if weights is None else weights
    entries = sparse_one_hot(classes, length, len(classes.shape), weights)
    return tf.sparse.reduce_sum(entries, -2, output_is_sparse=True)


def histogram(
    x: TensorLike, bins: int = 10, range: tuple[float, float] | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    x = flatten(operand(x, inexact))
    if range is None:
        empty = tf.equal(tf.size(x), 0)
        low, high = tf.where(empty, 0, tf.reduce_min(x)), tf.where(empty, 1, tf.reduce_max(x))
        low, high = as_dtype(low, tf.float64), as_dtype(high, tf.float64)
    else:
        low, high = (as_dtype(end, tf.float64) for end in range)
    margin = 0.5 * tf.cast(tf.equal(low, high), tf.float64)
    edges = as_dtype(tf.linspace(low - margin, high + margin, bins + 1), x.dtype)
    # The last bin includes its right edge.
    index = tf.minimum(digitize(x, edges) - 1, bins - 1)
    inside = tf.cast((x >= edges[0]) & (x <= edges[-1]), tf.int32)
    counts = tf.math.unsorted_segment_sum(inside, tf.maximum(index, 0), bins)
    return operand(counts, inexact), edges


def _row_order(rows: tf.Tensor) -> tf.Tensor:
    """The stable order that sorts the rows of a matrix as a dictionary does."""
    if rows.shape[1] == 1:
        return tf.argsort(rows[:, 0])

    def refine(order: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
        return tf.gather(order, tf.argsort(tf.gather(column, order)))

    return tf.foldr(refine, tf.transpose(rows), tf.range(size_of(rows, 0)))


def _group_numbers(rows: tf.Tensor) -> tf.Tensor:
    """For each row of a matrix, its place among the sorted distinct rows. No NaN equals another."""
    order = _row_order(rows)
    ordered = tf.gather(rows, order)
    differs = tf.not_equal(ordered, tf.roll(ordered, 1, 0))
    starts = tf.reduce_any(differs, 1) & (tf.range(size_of(rows, 0)) > 0)
    return tf.gather(tf.cumsum(tf.cast(starts, tf.int32)), tf.math.invert_permutation(order))


def unique(
    x: TensorLike,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
    fill_value: TensorLike | None = None,
) -> tf.Tensor | tuple[tf.Tensor, ...]:
    """The result is always sorted. With `size`, no shape depends on the data."""
    x = operand(x)
    items, item_axis = along(x, axis)
    items = move_axes(items, item_axis, 0)
    rank, length = len(items.shape), size_of(items, 0)
    groups = _group_numbers(operand(merge_last(items, range(1, rank)), numeric))
    count = tf.reduce_max(tf.concat([groups + 1, [0]], 0)) if size is None else size
    kept = tf.where(groups < count, groups, -1)  # A segment op drops negative ids.
    counts = tf.math.unsorted_segment_sum(tf.ones_like(groups), kept, count)
    firsts = tf.math.unsorted_segment_min(tf.range(length), kept, count)
    # One more item, which the places past the last group read.
    filler = as_dtype(0 if fill_value is None else fill_value, x.dtype)
    filler = tf.broadcast_to(filler, tf.concat([[1], tf.shape(items)[1:]], 0))
    values = tf.gather(tf.concat([items, filler], 0), tf.minimum(firsts, length))
    extras = [
        (return_index, tf.where(counts > 0, firsts, 1)),
        (return_inverse, tf.reshape(groups, tf.shape(x)) if axis is None else groups),
        (return_counts, counts),
    ]
    results = (move_axes(values, 0, item_axis), *(extra for wanted, extra in extras if wanted))
    return results if len(results) > 1 else results[0]
