"""Sums, products and extremes over axes, whole or running."""

import math
from collections.abc import Callable

import tapeflow as tf
from keras_tapeflow.src.aliases import DTypeLike, TensorLike
from keras_tapeflow.src.ops.numpy.arithmetic import maximum, minimum, subtract
from keras_tapeflow.src.ops.numpy.indexing import diagonal
from keras_tapeflow.src.ops.numpy.logic import isnan, truth
from keras_tapeflow.src.ops.promotion import (
    accumulated,
    as_dtype,
    inexact,
    is_inexact,
    numeric,
    operand,
    promote,
    with_bools,
)
from keras_tapeflow.src.ops.shapes import Axes, along, insert_axes, move_axes, narrow, to_axes
from keras_tapeflow.src.tensors import to_dtype

_Reduce = Callable[..., tf.Tensor]


def without_nan(x: TensorLike, stand_in: float) -> tf.Tensor:
    x = operand(x)
    return tf.where(isnan(x), stand_in, x) if is_inexact(x.dtype) else x


def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return tf.reduce_sum(operand(x, accumulated), axis, keepdims)


def prod(
    x: TensorLike, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
) -> tf.Tensor:
    x = operand(x, accumulated) if dtype is None else as_dtype(x, to_dtype(dtype))
    return with_bools(lambda x: tf.reduce_prod(x, axis, keepdims), x)


def nansum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return sum(without_nan(x, 0), axis, keepdims)


def nanprod(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return prod(without_nan(x, 1), axis, keepdims)


def trace(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> tf.Tensor:
    return sum(diagonal(x, offset, axis1, axis2), -1)


def all(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return tf.reduce_all(truth(x), axis, keepdims)


def any(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return tf.reduce_any(truth(x), axis, keepdims)


def count_nonzero(x: TensorLike, axis: Axes = None) -> tf.Tensor:
    return sum(truth(x), axis)


def _extreme(
    reduce: _Reduce, x: TensorLike, axis: Axes, keepdims: bool, may_be_empty: bool
) -> tf.Tensor:
    x = operand(x)
    if not may_be_empty and 0 in [x.shape[i] for i in to_axes(axis, len(x.shape))]:
        raise ValueError(f"An empty tensor has no extreme without `initial`. Received: {x.shape}")
    if x.dtype is tf.bool:
        return tf.cast(reduce(tf.cast(x, tf.uint8), axis, keepdims), tf.bool)
    return reduce(x, axis, keepdims)


def max(
    x: TensorLike, axis: Axes = None, keepdims: bool = False, initial: TensorLike | None = None
) -> tf.Tensor:
    result = _extreme(tf.reduce_max, x, axis, keepdims, initial is not None)
    return result if initial is None else maximum(result, as_dtype(initial, result.dtype))


def min(
    x: TensorLike, axis: Axes = None, keepdims: bool = False, initial: TensorLike | None = None
) -> tf.Tensor:
    result = _extreme(tf.reduce_min, x, axis, keepdims, initial is not None)
    return result if initial is None else minimum(result, as_dtype(initial, result.dtype))


def ptp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return subtract(max(x, axis, keepdims), min(x, axis, keepdims))


def _nan_extreme(
    extreme: _Reduce, loser: float, x: TensorLike, axis: Axes, keepdims: bool
) -> tf.Tensor:
    result = extreme(without_nan(x, loser), axis, keepdims)
    if not result.dtype.is_floating:
        return result
    return tf.where(all(isnan(x), axis, keepdims), math.nan, result)


def nanmax(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return _nan_extreme(max, -math.inf, x, axis, keepdims)


def nanmin(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return _nan_extreme(min, math.inf, x, axis, keepdims)


def _index_of(find: _Reduce, x: TensorLike, axis: int | None, keepdims: bool) -> tf.Tensor:
    x = operand(x, numeric)
    index = find(*along(x, axis), output_type=tf.int32)
    return insert_axes(index, to_axes(axis, len(x.shape))) if keepdims else index


def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> tf.Tensor:
    return _index_of(tf.argmax, x, axis, keepdims)


def argmin(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> tf.Tensor:
    return _index_of(tf.argmin, x, axis, keepdims)


def _nan_index_of(extreme: _Reduce, x: TensorLike, axis: int | None, keepdims: bool) -> tf.Tensor:
    """The first place of an extreme that skips NaN, or -1 where there is nothing else."""
    found = tf.equal(operand(x), extreme(x, axis, True))
    return tf.where(any(found, axis, keepdims), argmax(found, axis, keepdims), -1)


def nanargmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> tf.Tensor:
    return _nan_index_of(nanmax, x, axis, keepdims)


def nanargmin(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> tf.Tensor:
    return _nan_index_of(nanmin, x, axis, keepdims)


def _running(scan: _Reduce, x: TensorLike, axis: int | None, dtype: DTypeLike | None) -> tf.Tensor:
    x = operand(x, numeric) if dtype is None else as_dtype(x, numeric(to_dtype(dtype)))
    return scan(*along(x, axis))


def cumsum(x: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> tf.Tensor:
    return _running(tf.cumsum, x, axis, dtype)


def cumprod(x: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> tf.Tensor:
    return _running(tf.math.cumprod, x, axis, dtype)


def nancumsum(x: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> tf.Tensor:
    return cumsum(without_nan(x, 0), axis, dtype)


def nancumprod(x: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> tf.Tensor:
    return cumprod(without_nan(x, 1), axis, dtype)


def diff(a: TensorLike, n: int = 1, axis: int = -1) -> tf.Tensor:
    if n < 0:
        raise ValueError(f"The order `n` must be non-negative. Received: n={n}")
    x = operand(a)
    for _ in range(n):
        x = subtract(narrow(x, axis, 1, None), narrow(x, axis, None, -1))
    return x


def trapezoid(
    y: TensorLike, x: TensorLike | None = None, dx: TensorLike = 1.0, axis: int = -1
) -> tf.Tensor:
    if x is None:
        heights, widths = promote(y, dx, rule=inexact)
    else:
        heights, places = promote(y, x, rule=inexact)
        widths = diff(places if len(places.shape) == 1 else move_axes(places, axis, -1))
    heights = move_axes(heights, axis, -1)
    return tf.reduce_sum(widths * (heights[..., 1:] + heights[..., :-1]) / 2, -1)
