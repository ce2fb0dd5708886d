"""Norms of vectors and of matrices."""

import math

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.promotion import in_float32, inexact, operand
from keras_tapeflow.src.ops.shapes import Axes, insert_axes, move_axes, to_axes


def _euclidean(x: tf.Tensor, axes: list[int]) -> tf.Tensor:
    return tf.math.real(tf.math.reduce_euclidean_norm(x, axes))


def _vector_norm(x: tf.Tensor, order: float | str, axis: int) -> tf.Tensor:
    if isinstance(order, str):
        raise ValueError(f"Invalid `ord` argument for vector norm. Received: ord={order}")
    if order == 2:
        return _euclidean(x, [axis])
    sizes = tf.abs(x)
    if order > 0:
        return tf.norm(sizes, order, axis)
    if order == 0:
        return tf.reduce_sum(tf.cast(tf.not_equal(sizes, 0), sizes.dtype), axis)
    if order == -math.inf:
        return tf.reduce_min(sizes, axis)
    return tf.reduce_sum(sizes**order, axis) ** (1 / order)


def _matrix_norm(x: tf.Tensor, order: float | str, axes: list[int]) -> tf.Tensor:
    x = move_axes(x, axes, [-2, -1])
    if order == "fro":
        return _euclidean(x, [-2, -1])
    if order == "nuc":
        return tf.reduce_sum(tf.linalg.svd(x, compute_uv=False), -1)
    if isinstance(order, str) or abs(order) not in (1, 2, math.inf):
        raise ValueError(f"Invalid `ord` argument for matrix norm. Received: ord={order}")
    if abs(order) == 2:
        gains = tf.linalg.svd(x, compute_uv=False)
    else:
        gains = tf.reduce_sum(tf.abs(x), -2 if abs(order) == 1 else -1)
    return tf.reduce_max(gains, -1) if order > 0 else tf.reduce_min(gains, -1)


def norm(
    x: TensorLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> tf.Tensor:
    x = operand(x, inexact)
    axes = to_axes(axis, len(x.shape))
    if ord is None:
        result = in_float32(_euclidean)(x, axes)
    elif len(axes) == 1:
        result = in_float32(_vector_norm)(x, ord, axes[0])
    elif len(axes) == 2:
        result = in_float32(_matrix_norm)(x, ord, axes)
    else:
        raise ValueError(f"A norm with `ord` takes one axis or two. Received: axes {axes}")
    return insert_axes(result, axes) if keepdims else result
