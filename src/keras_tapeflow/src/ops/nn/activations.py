"""Activation functions."""

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.factories import unary
from keras_tapeflow.src.ops.nn.logits import remember_logits
from keras_tapeflow.src.ops.promotion import as_dtype, in_float32, inexact, numeric, operand
from keras_tapeflow.src.ops.shapes import along, flatten, size_of, spread, to_axis


def _hard_sigmoid(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu6(x + 3) / 6


def _sparse_plus(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x >= 1, x, tf.square(tf.nn.relu(x + 1)) / 4)


relu = unary(tf.nn.relu, numeric)
relu6 = unary(tf.nn.relu6, numeric)
selu = unary(tf.nn.selu, inexact)
silu = unary(tf.nn.silu, inexact)
softplus = unary(tf.nn.softplus, inexact)
softsign = unary(tf.nn.softsign, inexact)
sigmoid = unary(lambda x: remember_logits(tf.sigmoid(x), x, None), inexact)
log_sigmoid = unary(tf.math.log_sigmoid, inexact)
hard_sigmoid = unary(in_float32(_hard_sigmoid), inexact)
hard_silu = unary(in_float32(lambda x: x * _hard_sigmoid(x)), inexact)
sparse_sigmoid = unary(lambda x: tf.clip_by_value((x + 1) / 2, 0, 1), inexact)
sparse_plus = unary(in_float32(_sparse_plus), inexact)
tanh = unary(tf.tanh, inexact)
tanh_shrink = unary(in_float32(lambda x: x - tf.tanh(x)), inexact)
hard_tanh = unary(lambda x: tf.clip_by_value(x, -1, 1), inexact)


def leaky_relu(x: TensorLike, negative_slope: TensorLike = 0.2) -> tf.Tensor:
    x = operand(x, inexact)
    return tf.nn.leaky_relu(x, as_dtype(negative_slope, x.dtype))


def elu(x: TensorLike, alpha: TensorLike = 1.0) -> tf.Tensor:
    x = operand(x, inexact)
    return tf.where(x > 0, x, as_dtype(alpha, x.dtype) * tf.nn.elu(x))


def celu(x: TensorLike, alpha: TensorLike = 1.0) -> tf.Tensor:
    x = operand(x, inexact)
    alpha = as_dtype(alpha, x.dtype)
    return tf.where(x > 0, x, alpha * tf.math.expm1(tf.minimum(x, 0) / alpha))


def gelu(x: TensorLike, approximate: bool = True) -> tf.Tensor:
    return tf.nn.gelu(operand(x, inexact), approximate)


def _squareplus(x: tf.Tensor, b: TensorLike) -> tf.Tensor:
    b = as_dtype(b, x.dtype)
    root = tf.sqrt(tf.square(x) + b)
    # The second form is the same, and does not cancel for negative x.
    return tf.where(x >= 0, x + root, b / (root - x)) / 2


def squareplus(x: TensorLike, b: TensorLike = 4) -> tf.Tensor:
    return in_float32(_squareplus)(operand(x, inexact), b)


def soft_shrink(x: TensorLike, threshold: TensorLike = 0.5) -> tf.Tensor:
    x = operand(x, inexact)
    threshold = as_dtype(threshold, x.dtype)
    return x - tf.clip_by_value(x, -threshold, threshold)


def hard_shrink(x: TensorLike, threshold: TensorLike = 0.5) -> tf.Tensor:
    x = operand(x, inexact)
    return tf.where(tf.abs(x) <= as_dtype(threshold, x.dtype), 0, x)


def threshold(x: TensorLike, threshold: TensorLike, default_value: TensorLike) -> tf.Tensor:
    x = operand(x, inexact)
    return tf.where(x > as_dtype(threshold, x.dtype), x, as_dtype(default_value, x.dtype))


def glu(x: TensorLike, axis: int = -1) -> tf.Tensor:
    x = operand(x, inexact)
    if (x.shape[to_axis(axis, len(x.shape))] or 0) % 2:
        raise ValueError(f"axis size must be divisible by 2. Received: {x.shape}, axis={axis}")
    values, gates = tf.split(x, 2, axis)
    return values * tf.sigmoid(gates)


def softmax(x: TensorLike, axis: int | None = -1) -> tf.Tensor:
    x = operand(x, inexact)
    if axis is None:
        return tf.reshape(tf.nn.softmax(flatten(x)), tf.shape(x))
    return remember_logits(tf.nn.softmax(x, axis), x, to_axis(axis, len(x.shape)))


def log_softmax(x: TensorLike, axis: int | None = -1) -> tf.Tensor:
    x = operand(x, inexact)
    if axis is None:
        return tf.reshape(tf.nn.log_softmax(flatten(x)), tf.shape(x))
    return tf.nn.log_softmax(x, axis)


def _sparsemax(x: tf.Tensor, axis: int) -> tf.Tensor:
    """Projects onto the simplex, by lowering all values until the positive ones sum to 1."""
    x = x - tf.stop_gradient(tf.reduce_max(x, axis, keepdims=True))
    # Keeping the k largest would take the k-th of these levels, and the right one is the highest.
    counts = spread(tf.cast(tf.range(size_of(x, axis)) + 1, x.dtype), axis, len(x.shape))
    levels = (tf.cumsum(tf.sort(x, axis, "DESCENDING"), axis) - 1) / counts
    kept = x > tf.reduce_max(levels, axis, keepdims=True)
    total = tf.reduce_sum(tf.where(kept, x, 0), axis, keepdims=True)
    level = (total - 1) / tf.reduce_sum(tf.cast(kept, x.dtype), axis, keepdims=True)
    return tf.nn.relu(x - level)


def sparsemax(x: TensorLike, axis: int | None = -1) -> tf.Tensor:
    x = operand(x, inexact)
    return tf.reshape(in_float32(_sparsemax)(*along(x, axis)), tf.shape(x))
