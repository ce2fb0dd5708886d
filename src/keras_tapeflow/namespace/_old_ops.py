"""The commonest of Keras 2's functions of tensors, which programs know as `K.mean` and so on."""

from collections.abc import Callable, Sequence

import numpy as np
from keras import config, ops
from keras.src.backend.common.masking import set_keras_mask
from keras.src.layers.merging.dot import batch_dot

import tapeflow as tf
from keras_tapeflow.src.aliases import DTypeLike, TensorLike
from keras_tapeflow.src.ops.nn.losses import clip_probabilities
from keras_tapeflow.src.ops.shapes import Axes, Shape
from keras_tapeflow.src.tensors import convert_to_numpy
from keras_tapeflow.src.variable import Variable

__all__ = [
    "abs", "all", "any", "argmax", "argmin", "batch_dot", "batch_flatten", "binary_crossentropy",
    "cast", "categorical_crossentropy", "clip", "concatenate", "constant", "cos", "cumprod",
    "cumsum", "dot", "equal", "eval", "exp", "expand_dims", "flatten", "gather", "get_value",
    "greater", "greater_equal", "l2_normalize", "less", "less_equal", "log", "max", "maximum",
    "mean", "min", "minimum", "not_equal", "one_hot", "ones_like", "permute_dimensions", "pow",
    "prod", "random_normal", "random_uniform", "reshape", "round", "set_value", "shape", "sigmoid",
    "sign", "sin", "softmax", "softplus", "sparse_categorical_crossentropy", "sqrt", "square",
    "squeeze", "stack", "std", "stop_gradient", "sum", "tanh", "tile", "transpose", "var",
    "zeros_like",
]  # fmt: skip

abs, exp, log, round, sign = tf.abs, tf.exp, tf.math.log, tf.round, tf.sign
cos, sin = tf.cos, tf.sin
sigmoid, softplus, square, tanh = tf.sigmoid, tf.nn.softplus, tf.square, tf.tanh
equal, greater, greater_equal = tf.equal, tf.greater, tf.greater_equal
not_equal, less, less_equal = tf.not_equal, tf.less, tf.less_equal
cast, maximum, minimum, shape, transpose = tf.cast, tf.maximum, tf.minimum, tf.shape, tf.transpose
cumprod, cumsum, ones_like, zeros_like = tf.math.cumprod, tf.cumsum, tf.ones_like, tf.zeros_like
softmax = ops.softmax


def _reduction(
    reduce: Callable[..., tf.Tensor],
    prepare: Callable[[TensorLike], tf.Tensor] = tf.convert_to_tensor,
) -> Callable[..., tf.Tensor]:
    def function(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
        return reduce(prepare(x), axis, keepdims)

    return function


def _numbers(x: TensorLike) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    return tf.cast(x, config.floatx()) if x.dtype is tf.bool else x


def _truths(x: TensorLike) -> tf.Tensor:
    return tf.cast(x, tf.bool)


max, min = _reduction(tf.reduce_max), _reduction(tf.reduce_min)
sum, prod = _reduction(tf.reduce_sum), _reduction(tf.reduce_prod)
all, any = _reduction(tf.reduce_all, _truths), _reduction(tf.reduce_any, _truths)
mean = _reduction(tf.reduce_mean, _numbers)
std = _reduction(tf.math.reduce_std, _numbers)
var = _reduction(tf.math.reduce_variance, _numbers)


def argmax(x: TensorLike, axis: int = -1) -> tf.Tensor:
    return tf.argmax(x, axis)


def argmin(x: TensorLike, axis: int = -1) -> tf.Tensor:
    return tf.argmin(x, axis)


def sqrt(x: TensorLike) -> tf.Tensor:
    """The square root, with 0 for negative numbers."""
    return tf.sqrt(tf.maximum(x, 0))


def pow(x: TensorLike, a: TensorLike) -> tf.Tensor:
    return tf.pow(x, a)


def clip(x: TensorLike, min_value: TensorLike | None, max_value: TensorLike | None) -> tf.Tensor:
    """None is no bound. Where the bounds cross, the lower one wins."""
    below = tf.convert_to_tensor(x) if max_value is None else tf.minimum(x, max_value)
    return below if min_value is None else tf.maximum(below, min_value)


def l2_normalize(x: TensorLike, axis: Axes = None) -> tf.Tensor:
    return tf.math.l2_normalize(x, axis)


# Unlike those of `keras.ops`, these three never look for the logits behind their `output`.


def binary_crossentropy(
    target: TensorLike, output: TensorLike, from_logits: bool = False
) -> tf.Tensor:
    p = tf.convert_to_tensor(output)
    y = tf.cast(target, p.dtype)
    if from_logits:
        return tf.nn.sigmoid_cross_entropy_with_logits(y, p)
    p, epsilon = clip_probabilities(p), config.epsilon()
    return -(y * tf.math.log(p + epsilon) + (1 - y) * tf.math.log(1 - p + epsilon))


def categorical_crossentropy(
    target: TensorLike, output: TensorLike, from_logits: bool = False, axis: int = -1
) -> tf.Tensor:
    return ops.categorical_crossentropy(target, tf.identity(output), from_logits, axis)


def sparse_categorical_crossentropy(
    target: TensorLike,
    output: TensorLike,
    from_logits: bool = False,
    axis: int = -1,
    ignore_class: int | None = None,
) -> tf.Tensor:
    """`target` may have any shape with one label for each row. An ignored one has a loss of 0."""
    logits = output if from_logits else tf.math.log(clip_probabilities(output))
    logits = ops.moveaxis(logits, axis, -1)
    labels = tf.cast(target, tf.int64)
    if len(labels.shape) != len(logits.shape) - 1:
        labels = tf.reshape(labels, tf.shape(logits)[:-1])
    if ignore_class is None:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    counts = labels != ignore_class
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.where(counts, labels, 0), logits)
    losses = tf.where(counts, losses, 0)
    set_keras_mask(losses, counts)
    return losses


def dot(x: TensorLike, y: TensorLike) -> tf.Tensor:
    """Sums over the last axis of `x`, and the last but one of `y`."""
    return ops.dot(x, y)


def stop_gradient(variables: TensorLike | Sequence[TensorLike]) -> tf.Tensor | list[tf.Tensor]:
    if isinstance(variables, list | tuple):
        return [tf.stop_gradient(x) for x in variables]
    return tf.stop_gradient(variables)


def reshape(x: TensorLike, shape: Shape) -> tf.Tensor:
    return tf.reshape(x, shape)


def flatten(x: TensorLike) -> tf.Tensor:
    return tf.reshape(x, [-1])


def batch_flatten(x: TensorLike) -> tf.Tensor:
    return tf.reshape(x, [-1, tf.reduce_prod(tf.shape(x)[1:])])


def expand_dims(x: TensorLike, axis: int = -1) -> tf.Tensor:
    return tf.expand_dims(x, axis)


def squeeze(x: TensorLike, axis: int) -> tf.Tensor:
    return tf.squeeze(x, axis)


def permute_dimensions(x: TensorLike, pattern: Sequence[int]) -> tf.Tensor:
    return tf.transpose(x, pattern)


def concatenate(tensors: Sequence[TensorLike], axis: int = -1) -> tf.Tensor:
    return tf.concat(tensors, axis)


def stack(x: Sequence[TensorLike], axis: int = 0) -> tf.Tensor:
    return tf.stack(x, axis)


def tile(x: TensorLike, n: Shape) -> tf.Tensor:
    return tf.tile(x, [n] if isinstance(n, int) else n)


def gather(reference: TensorLike, indices: TensorLike) -> tf.Tensor:
    return tf.gather(reference, indices)


def one_hot(indices: TensorLike, num_classes: int) -> tf.Tensor:
    return tf.one_hot(indices, num_classes)


def constant(
    value: TensorLike,
    dtype: DTypeLike | None = None,
    shape: Shape | None = None,
    name: str | None = None,
) -> tf.Tensor:
    return tf.constant(value, dtype or config.floatx(), shape)


def random_normal(
    shape: Shape,
    mean: float = 0.0,
    stddev: float = 1.0,
    dtype: DTypeLike | None = None,
    seed: int | None = None,
) -> tf.Tensor:
    return tf.random.normal(shape, mean, stddev, dtype or config.floatx(), seed)


def random_uniform(
    shape: Shape,
    minval: float = 0.0,
    maxval: float = 1.0,
    dtype: DTypeLike | None = None,
    seed: int | None = None,
) -> tf.Tensor:
    return tf.random.uniform(shape, minval, maxval, dtype or config.floatx(), seed)


def get_value(x: TensorLike) -> np.ndarray:
    return convert_to_numpy(x)[()]


eval = get_value


def set_value(x: Variable | tf.Variable, value: TensorLike) -> None:
    x.assign(ops.convert_to_tensor(value, x.dtype))
