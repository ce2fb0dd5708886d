"""Moments, and normalizing by them. Keras composes the other normalizations itself."""

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.promotion import as_dtype, inexact, operand, precise
from keras_tapeflow.src.ops.shapes import Axes, flatten, spread, to_axes


def moments(
    x: TensorLike, axes: Axes, keepdims: bool = False, synchronized: bool = False
) -> tuple[tf.Tensor, tf.Tensor]:
    if synchronized:
        raise NotImplementedError(
            "Argument synchronized=True is not supported with the tapeflow backend."
        )
    x = operand(x, inexact)
    wide = operand(x, precise)
    mean, variance = tf.nn.moments(wide, to_axes(axes, len(x.shape)), keepdims=keepdims)
    if x.dtype is tf.float16:  # Keras wants the largest number in place of an overflow.
        variance = tf.minimum(variance, float(tf.float16.max))
    return as_dtype(mean, x.dtype), as_dtype(variance, x.dtype)


def batch_normalization(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    axis: int,
    offset: TensorLike | None = None,
    scale: TensorLike | None = None,
    epsilon: float = 1e-3,
) -> tf.Tensor:
    x = operand(x, inexact)
    rank = len(x.shape)

    def per_channel(values: TensorLike) -> tf.Tensor:
        return spread(flatten(operand(values, inexact)), axis, rank)

    offset, scale = (None if values is None else per_channel(values) for values in (offset, scale))
    return tf.nn.batch_normalization(
        x, per_channel(mean), per_channel(variance), offset, scale, epsilon
    )
