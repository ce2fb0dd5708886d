"""Turning class numbers into vectors."""

import tapeflow as tf
from keras_tapeflow.src.aliases import DTypeLike, TensorLike
from keras_tapeflow.src.ops.promotion import indexing, operand
from keras_tapeflow.src.ops.shapes import to_axis
from keras_tapeflow.src.ops.sparse import AnyTensor, sparse_one_hot
from keras_tapeflow.src.tensors import to_dtype


def one_hot(
    x: TensorLike,
    num_classes: int,
    axis: int = -1,
    dtype: DTypeLike | None = None,
    sparse: bool = False,
) -> AnyTensor:
    classes = operand(x, indexing)
    axis = to_axis(axis, len(classes.shape) + 1)
    if sparse:
        return sparse_one_hot(classes, num_classes, axis, tf.ones_like(classes, to_dtype(dtype)))
    return tf.one_hot(classes, num_classes, axis=axis, dtype=to_dtype(dtype))


def multi_hot(
    x: TensorLike,
    num_classes: int,
    axis: int = -1,
    dtype: DTypeLike | None = None,
    sparse: bool = False,
) -> AnyTensor:
    x = operand(x)
    found, across = one_hot(x, num_classes, axis, tf.int32, sparse), 1 if len(x.shape) > 1 else 0
    if isinstance(found, tf.SparseTensor):
        counts = tf.sparse.reduce_sum(found, across, output_is_sparse=True)
        return counts.with_values(tf.ones_like(counts.values, to_dtype(dtype)))
    return tf.cast(tf.reduce_any(found > 0, across), to_dtype(dtype))
