"""Turning class numbers into vectors."""

import tapeflow as tf
from keras_tapeflow.src.aliases import DTypeLike, TensorLike
from keras_tapeflow.src.ops.promotion import indexing, operand
from keras_tapeflow.src.ops.shapes import to_axis
from keras_tapeflow.src.tensors import to_dtype


def one_hot(
    x: TensorLike,
    num_classes: int,
    axis: int = -1,
    dtype: DTypeLike | None = None,
    sparse: bool = False,
) -> tf.Tensor:
    if sparse:
        raise ValueError("Unsupported value `sparse=True` with the tapeflow backend.")
    classes = operand(x, indexing)
    return tf.one_hot(
        classes, num_classes, axis=to_axis(axis, len(classes.shape) + 1), dtype=to_dtype(dtype)
    )


def multi_hot(
    x: TensorLike,
    num_classes: int,
    axis: int = -1,
    dtype: DTypeLike | None = None,
    sparse: bool = False,
) -> tf.Tensor:
    x = operand(x)
    found = one_hot(x, num_classes, axis, tf.bool, sparse)
    return tf.cast(tf.reduce_any(found, 1 if len(x.shape) > 1 else 0), to_dtype(dtype))
