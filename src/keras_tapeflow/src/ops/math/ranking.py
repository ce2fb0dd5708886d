"""The largest values along the last axis."""

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.numpy.indexing import take_along_axis
from keras_tapeflow.src.ops.numpy.logic import isnan
from keras_tapeflow.src.ops.promotion import indexing, operand
from keras_tapeflow.src.ops.shapes import Size


def top_k(
    x: TensorLike, k: Size, sorted: bool = True, is_stable: bool = True
) -> tuple[tf.Tensor, tf.Tensor]:
    """The result is always sorted and stable."""
    values, indices = tf.math.top_k(operand(x), k)
    return values, indices


def in_top_k(targets: TensorLike, predictions: TensorLike, k: Size) -> tf.Tensor:
    """A target that is no class, such as the -1 of padding, is not among the best."""
    scores, labels = operand(predictions), tf.cast(operand(targets, indexing), tf.int64)
    is_class = (labels >= 0) & (labels < tf.shape(scores, tf.int64)[-1])
    own = take_along_axis(scores, tf.where(is_class, labels, 0)[..., None], -1)
    better = tf.reduce_sum(tf.cast(scores > own, tf.int32), -1)
    return is_class & (better < k) & ~isnan(own[..., 0])
