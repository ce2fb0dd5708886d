"""Cross entropies, and the peak signal-to-noise ratio."""

import math

from keras.src.backend import config

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.nn.logits import logits_for_loss
from keras_tapeflow.src.ops.promotion import as_dtype, indexing, inexact, operand, precise, promote
from keras_tapeflow.src.ops.shapes import move_axes, to_axis


def _check_shapes(target: tf.Tensor, output: tf.Tensor) -> None:
    if len(target.shape) != len(output.shape):
        demand = "the same rank (ndim)"
    elif not target.shape.is_compatible_with(output.shape):
        demand = "the same shape"
    else:
        return
    raise ValueError(
        f"Arguments `target` and `output` must have {demand}. "
        f"Received: target.shape={target.shape}, output.shape={output.shape}"
    )


def _class_axis(output: tf.Tensor, axis: int) -> int:
    if not len(output.shape):
        raise ValueError("Arguments `target` and `output` must be at least rank 1.")
    return to_axis(axis, len(output.shape))


def clip_probabilities(probabilities: TensorLike) -> tf.Tensor:
    """Keeps probabilities off 0 and 1, where a logarithm is infinite."""
    return tf.clip_by_value(probabilities, config.epsilon(), 1 - config.epsilon())


def categorical_crossentropy(
    target: TensorLike, output: TensorLike, from_logits: bool = False, axis: int = -1
) -> tf.Tensor:
    output = operand(output, inexact)
    target, axis = as_dtype(target, output.dtype), _class_axis(output, axis)
    _check_shapes(target, output)
    logits = logits_for_loss(output, from_logits, axis)
    if logits is not None:
        return tf.nn.softmax_cross_entropy_with_logits(target, logits, axis)
    probabilities = clip_probabilities(output / tf.reduce_sum(output, axis, keepdims=True))
    return -tf.reduce_sum(target * tf.math.log(probabilities), axis)


def sparse_categorical_crossentropy(
    target: TensorLike, output: TensorLike, from_logits: bool = False, axis: int = -1
) -> tf.Tensor:
    output = operand(output, inexact)
    axis = _class_axis(output, axis)
    labels = operand(target, indexing)
    if len(labels.shape) == len(output.shape) and labels.shape[axis] == 1:
        labels = tf.squeeze(labels, axis)
    logits = logits_for_loss(output, from_logits, axis)
    logits = move_axes(
        tf.math.log(clip_probabilities(output)) if logits is None else logits, axis, -1
    )
    if not labels.shape.is_compatible_with(logits.shape[:-1]):
        raise ValueError(
            "Arguments `target` and `output` must have the same shape up until the last dimension. "
            f"Received: target.shape={labels.shape}, output.shape={logits.shape}"
        )
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def binary_crossentropy(
    target: TensorLike, output: TensorLike, from_logits: bool = False
) -> tf.Tensor:
    output = operand(output, inexact)
    target = as_dtype(target, output.dtype)
    _check_shapes(target, output)
    logits = logits_for_loss(output, from_logits, None)
    if logits is not None:
        return tf.nn.sigmoid_cross_entropy_with_logits(target, logits)
    # In 16 bits, 1 - epsilon would round to 1.
    p = clip_probabilities(operand(output, precise))
    y = as_dtype(target, p.dtype)
    return as_dtype(-(y * tf.math.log(p) + (1 - y) * tf.math.log1p(-p)), output.dtype)


def psnr(x1: TensorLike, x2: TensorLike, max_val: TensorLike) -> tf.Tensor:
    x, y = promote(x1, x2, rule=inexact)
    if not x.shape.is_compatible_with(y.shape):
        raise ValueError(f"Input shapes {x.shape} and {y.shape} must match for PSNR calculation.")
    noise = tf.reduce_mean(tf.square(x - y))
    return (2 * tf.math.log(as_dtype(max_val, x.dtype)) - tf.math.log(noise)) * (10 / math.log(10))
