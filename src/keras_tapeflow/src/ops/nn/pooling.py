"""Pooling with a fixed window, or with the windows that give a fixed size."""

from collections.abc import Callable, Sequence

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.channels import from_channels_last, to_channels_last
from keras_tapeflow.src.ops.promotion import in_float32, inexact, operand
from keras_tapeflow.src.ops.shapes import Size, insert_axes, per_axis, size_of


def _pool(
    pool: Callable[[tf.Tensor, list[int], list[int], str], tf.Tensor],
    x: tf.Tensor,
    pool_size: int | Sequence[int],
    strides: int | Sequence[int] | None,
    padding: str,
    data_format: str | None,
) -> tf.Tensor:
    window = per_axis(pool_size, len(x.shape) - 2)
    steps = window if strides is None else per_axis(strides, len(window))
    pooled = pool(to_channels_last(x, data_format), window, steps, padding.upper())
    return from_channels_last(pooled, data_format)


def max_pool(
    inputs: TensorLike,
    pool_size: int | Sequence[int],
    strides: int | Sequence[int] | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> tf.Tensor:
    return _pool(tf.nn.max_pool, operand(inputs), pool_size, strides, padding, data_format)


def average_pool(
    inputs: TensorLike,
    pool_size: int | Sequence[int],
    strides: int | Sequence[int] | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> tf.Tensor:
    return _pool(tf.nn.avg_pool, operand(inputs, inexact), pool_size, strides, padding, data_format)


def _windows(x: tf.Tensor, axis: int, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Covers an axis with `count` windows, whose elements form the next axis.

    Short windows repeat their last element. The second result is False at those repeats.
    """
    size: Size = size_of(x, axis)
    number = tf.range(count)[:, None]
    start, stop = number * size // count, ((number + 1) * size + count - 1) // count
    places = start + tf.range((size + 2 * count - 2) // count)
    inside = insert_axes(places < stop, range(2, len(x.shape) - axis + 1))
    return tf.gather(x, tf.minimum(places, stop - 1), axis=axis), inside


def _window_max(x: tf.Tensor, axis: int, count: int) -> tf.Tensor:
    return tf.reduce_max(_windows(x, axis, count)[0], axis + 1)


def _window_mean(x: tf.Tensor, axis: int, count: int) -> tf.Tensor:
    windows, inside = _windows(x, axis, count)
    total = tf.reduce_sum(tf.where(inside, windows, 0), axis + 1)
    return total / tf.reduce_sum(tf.cast(inside, x.dtype), 1)


def _adaptive_pool(
    x: tf.Tensor,
    pool_axis: Callable[[tf.Tensor, int, int], tf.Tensor],
    output_size: int | Sequence[int],
    data_format: str | None,
) -> tf.Tensor:
    x = to_channels_last(x, data_format)
    for axis, count in enumerate(per_axis(output_size, len(x.shape) - 2), start=1):
        x = pool_axis(x, axis, count)
    return from_channels_last(x, data_format)


def adaptive_max_pool(
    inputs: TensorLike, output_size: int | Sequence[int], data_format: str | None = None
) -> tf.Tensor:
    return _adaptive_pool(operand(inputs), _window_max, output_size, data_format)


def adaptive_average_pool(
    inputs: TensorLike, output_size: int | Sequence[int], data_format: str | None = None
) -> tf.Tensor:
    x = operand(inputs, inexact)
    return in_float32(_adaptive_pool)(x, _window_mean, output_size, data_format)
