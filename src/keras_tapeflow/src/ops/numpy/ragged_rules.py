"""The NumPy ops that take ragged tensors: enough to embed each row's tokens and pool them."""

import functools
from collections.abc import Callable

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.numpy import indexing, reductions, sparse_rules
from keras_tapeflow.src.ops.shapes import Axes
from keras_tapeflow.src.ops.sparse import AnyTensor

Result = AnyTensor | tf.RaggedTensor


def take(x: TensorLike, indices: TensorLike | tf.RaggedTensor, axis: int | None = None) -> Result:
    if not isinstance(indices, tf.RaggedTensor):
        return indexing.take(x, indices, axis)
    if axis not in (0, None):
        raise ValueError(f"ragged indices can only take from axis 0, not from axis {axis}")
    return indices.with_flat_values(indexing.take(x, indices.flat_values, axis))


def _reduction(
    other: Callable[..., AnyTensor], ragged: Callable[..., Result]
) -> Callable[..., Result]:
    @functools.wraps(other)
    def reduce(
        x: TensorLike | tf.RaggedTensor,
        axis: Axes = None,
        keepdims: bool = False,
        *initial: TensorLike | None,
        **named: TensorLike | None,
    ) -> Result:
        if isinstance(x, tf.RaggedTensor) and all(v is None for v in (*initial, *named.values())):
            return ragged(x, axis, keepdims)
        return other(x, axis, keepdims, *initial, **named)

    return reduce


sum = _reduction(sparse_rules.sum, tf.reduce_sum)
mean = _reduction(sparse_rules.mean, tf.reduce_mean)
max = _reduction(reductions.max, tf.reduce_max)
min = _reduction(reductions.min, tf.reduce_min)
