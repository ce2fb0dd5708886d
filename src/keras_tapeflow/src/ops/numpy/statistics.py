"""Means, spreads and quantiles."""

import math
from collections.abc import Callable

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.numpy.arithmetic import conj, real
from keras_tapeflow.src.ops.numpy.logic import isnan
from keras_tapeflow.src.ops.numpy.reductions import without_nan
from keras_tapeflow.src.ops.promotion import as_dtype, in_float32, inexact, operand, promote
from keras_tapeflow.src.ops.shapes import (
    Axes,
    flatten,
    insert_axes,
    merge_last,
    move_axes,
    size_of,
    sizes_of,
    to_axes,
)

# For each method of `quantile`, the place that it reads in the sorted values, from the exact one.
_PLACES: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "linear": lambda place: place,
    "lower": tf.floor,
    "higher": tf.math.ceil,
    "nearest": tf.round,
    "midpoint": lambda place: (tf.floor(place) + tf.math.ceil(place)) / 2,
}


def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return tf.reduce_mean(operand(x, inexact), axis, keepdims)


def var(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return in_float32(tf.math.reduce_variance)(operand(x, inexact), axis, keepdims)


def std(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return in_float32(tf.math.reduce_std)(operand(x, inexact), axis, keepdims)


def _weighted_mean(x: tf.Tensor, weights: tf.Tensor, axis: Axes, keepdims: bool) -> tf.Tensor:
    weights = tf.broadcast_to(as_dtype(weights, x.dtype), tf.shape(x))
    return tf.reduce_sum(x * weights, axis, keepdims) / tf.reduce_sum(weights, axis, keepdims)


def average(x: TensorLike, axis: Axes = None, weights: TensorLike | None = None) -> tf.Tensor:
    if weights is None:
        return mean(x, axis)
    x, weights = promote(x, weights, rule=inexact)
    rank = len(x.shape)
    if len(weights.shape) != rank:
        axes = to_axes(axis, rank)
        if axis is None or len(weights.shape) != len(axes):
            raise ValueError(
                "`weights` must have the shape of `x`, or its sizes along `axis`. "
                f"Received: x.shape={x.shape}, weights.shape={weights.shape}, axis={axis}"
            )
        weights = move_axes(insert_axes(weights, range(len(axes), rank)), range(len(axes)), axes)
    return in_float32(_weighted_mean)(x, weights, axis, False)


def _nanmean(x: tf.Tensor, axis: Axes, keepdims: bool) -> tf.Tensor:
    return _weighted_mean(without_nan(x, 0), ~isnan(x), axis, keepdims)


def _nanvar(x: tf.Tensor, axis: Axes, keepdims: bool) -> tf.Tensor:
    deviations = tf.where(isnan(x), 0, x - _nanmean(x, axis, True))
    return _weighted_mean(real(deviations * conj(deviations)), ~isnan(x), axis, keepdims)


def nanmean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return in_float32(_nanmean)(operand(x, inexact), axis, keepdims)


def nanvar(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return in_float32(_nanvar)(operand(x, inexact), axis, keepdims)


def nanstd(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return in_float32(lambda x: tf.sqrt(_nanvar(x, axis, keepdims)))(operand(x, inexact))


def _cov(x: tf.Tensor) -> tf.Tensor:
    if len(x.shape) > 2:
        raise ValueError(f"`x` must have at most 2 dimensions. Received: x.shape={x.shape}")
    rows = insert_axes(x, range(2 - len(x.shape)))
    deviations = rows - tf.reduce_mean(rows, 1, keepdims=True)
    products = tf.matmul(deviations, deviations, adjoint_b=True)
    return products / tf.cast(size_of(rows, 1) - 1, x.dtype)


def _corrcoef(x: tf.Tensor) -> tf.Tensor:
    covariance = _cov(x)
    spreads = tf.sqrt(tf.linalg.diag_part(covariance))
    return covariance / spreads / spreads[:, None]


def _scalar_if_single(matrix: tf.Tensor) -> tf.Tensor:
    return matrix[0, 0] if matrix.shape[0] == 1 else matrix


def cov(x: TensorLike) -> tf.Tensor:
    return _scalar_if_single(in_float32(_cov)(operand(x, inexact)))


def corrcoef(x: TensorLike) -> tf.Tensor:
    return _scalar_if_single(in_float32(_corrcoef)(operand(x, inexact)))


def _read_between(ordered: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Interpolates each row at the places, which may have fractions, in its row of `places`."""
    last = len(ordered.shape) - 1
    low, high = (
        tf.gather(ordered, tf.cast(index, tf.int32), axis=last, batch_dims=last)
        for index in (tf.floor(places), tf.math.ceil(places))
    )
    fraction = tf.cast(places - tf.floor(places), ordered.dtype)
    return tf.where(fraction > 0, low * (1 - fraction) + high * fraction, low)


def _quantiles(
    x: TensorLike, q: tf.Tensor, axis: Axes, method: str, keepdims: bool, skip_nan: bool
) -> tf.Tensor:
    if method not in _PLACES:
        raise ValueError(f"Unknown `method` {method!r}. Expected one of {list(_PLACES)}")
    x = operand(x, inexact)
    axes = to_axes(axis, len(x.shape))
    ordered = tf.sort(merge_last(x, axes))  # NaN sorts last.
    count = tf.reduce_sum(tf.cast(~isnan(ordered), tf.float64), -1, keepdims=True)
    places = _PLACES[method](flatten(q) * tf.maximum(count - 1, 0))
    values = in_float32(_read_between)(ordered, places)
    if not skip_nan:
        values = tf.where(isnan(ordered[..., -1:]), math.nan, values)
    values = move_axes(values, -1, 0)
    if keepdims:
        values = insert_axes(values, [axis + 1 for axis in axes])
    return tf.reshape(values, sizes_of(q) + sizes_of(values)[1:])


def quantile(
    x: TensorLike, q: TensorLike, axis: Axes = None, method: str = "linear", keepdims: bool = False
) -> tf.Tensor:
    return _quantiles(x, as_dtype(q, tf.float64), axis, method, keepdims, skip_nan=False)


def nanquantile(
    x: TensorLike, q: TensorLike, axis: Axes = None, method: str = "linear", keepdims: bool = False
) -> tf.Tensor:
    return _quantiles(x, as_dtype(q, tf.float64), axis, method, keepdims, skip_nan=True)


def percentile(
    x: TensorLike, q: TensorLike, axis: Axes = None, method: str = "linear", keepdims: bool = False
) -> tf.Tensor:
    return quantile(x, as_dtype(q, tf.float64) / 100, axis, method, keepdims)


def nanpercentile(
    x: TensorLike, q: TensorLike, axis: Axes = None, method: str = "linear", keepdims: bool = False
) -> tf.Tensor:
    return nanquantile(x, as_dtype(q, tf.float64) / 100, axis, method, keepdims)


def median(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return quantile(x, 0.5, axis, keepdims=keepdims)


def nanmedian(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return nanquantile(x, 0.5, axis, keepdims=keepdims)
