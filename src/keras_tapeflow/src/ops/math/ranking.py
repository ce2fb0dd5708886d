"""The largest values along the last axis."""

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.numpy.indexing import take_along_axis
from keras_tapeflow.src.ops.numpy.logic import isnan
from keras_tapeflow.src.ops.promotion import operand
from keras_tapeflow.src.ops.shapes import Size


def top_k(
    x: TensorLike, k: Size, sorted: bool = True, is_stable: bool = True
) -> tuple[tf.Tensor, tf.Tensor]:
    """The result is always sorted and stable."""
    values, indices = tf.math.top_k(operand(x), k)
    return values, indices


def in_top_k(targets: TensorLike, predictions: TensorLike, k: Size) -> tf.Tensor:
    scores = operand(predictions)
    own = take_along_axis(scores, operand(targets)[..., None], -1)
    better = tf.reduce_sum(tf.cast(scores > own, tf.int32), -1)
    return (better < k) & ~isnan(own[..., 0])
