"""Picking elements by index, by a condition, or by the diagonal that they lie on."""

from collections.abc import Sequence

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.numpy.creation import diagonal_offsets
from keras_tapeflow.src.ops.numpy.logic import truth
from keras_tapeflow.src.ops.promotion import as_dtype, indexing, is_inexact, operand, promote
from keras_tapeflow.src.ops.shapes import (
    Shape,
    Size,
    along,
    flatten,
    larger,
    move_axes,
    size_of,
    smaller,
    to_shape,
)


def _positions(indices: TensorLike, size: Size) -> tf.Tensor:
    """Indices that count from the start. One out of range stays so, for `gather` to refuse."""
    indices = operand(indices)
    if is_inexact(indices.dtype) and 0 not in indices.shape:
        raise ValueError(f"Indices must be integers. Received: dtype={indices.dtype.name}")
    indices = operand(indices, indexing)
    return tf.where(indices < 0, indices + tf.cast(size, indices.dtype), indices)


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> tf.Tensor:
    x, axis = along(operand(x), axis)
    return tf.gather(x, _positions(indices, size_of(x, axis)), axis=axis)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = None) -> tf.Tensor:
    positions = operand(indices)
    if axis is None:
        return take(x, flatten(positions))
    x, axis = along(operand(x), axis)
    if len(positions.shape) != len(x.shape):
        raise ValueError(
            "`x` and `indices` must have the same number of dimensions. "
            f"Received: x.shape={x.shape}, indices.shape={positions.shape}"
        )
    x, positions = move_axes(x, axis, -1), move_axes(positions, axis, -1)
    batch = tf.broadcast_dynamic_shape(tf.shape(x)[:-1], tf.shape(positions)[:-1])
    x, positions = (
        tf.broadcast_to(rows, tf.concat([batch, tf.shape(rows)[-1:]], 0)) for rows in (x, positions)
    )
    last = len(x.shape) - 1
    picked = tf.gather(x, _positions(positions, size_of(x, last)), axis=last, batch_dims=last)
    return move_axes(picked, -1, axis)


def nonzero(x: TensorLike) -> tuple[tf.Tensor, ...]:
    mask = truth(x)
    mask = mask if len(mask.shape) else flatten(mask)
    return tuple(tf.unstack(tf.cast(tf.where(mask), tf.int32), axis=1))


def where(
    condition: TensorLike, x1: TensorLike | None = None, x2: TensorLike | None = None
) -> tf.Tensor | tuple[tf.Tensor, ...]:
    if x1 is None or x2 is None:
        return nonzero(condition)
    if_true, if_false = promote(x1, x2)
    return tf.where(truth(condition), if_true, if_false)


def select(
    condlist: Sequence[TensorLike], choicelist: Sequence[TensorLike], default: TensorLike = 0
) -> tf.Tensor:
    *choices, result = promote(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = tf.where(truth(condition), choice, result)
    return result


def unravel_index(indices: TensorLike, shape: Shape) -> tuple[tf.Tensor, ...]:
    if isinstance(shape, Sequence) and any(size is None for size in shape):
        raise ValueError(f"Argument `shape` cannot contain `None`. Received: shape={shape}")
    indices = operand(indices)
    rows = tf.unravel_index(tf.cast(flatten(indices), tf.int64), tf.cast(to_shape(shape), tf.int64))
    rows = tf.cast(rows, indices.dtype)
    return tuple(tf.reshape(row, tf.shape(indices)) for row in tf.unstack(rows))


def diagonal(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> tf.Tensor:
    x = move_axes(operand(x), [axis1, axis2], [-2, -1])
    corner = x[..., max(-offset, 0) :, max(offset, 0) :]
    length = smaller(size_of(corner, -2), size_of(corner, -1))
    return tf.linalg.diag_part(corner[..., :length, :length])


def diagflat(x: TensorLike, k: int = 0) -> tf.Tensor:
    x = flatten(operand(x))
    above, below = larger(k, 0), larger(-k, 0)
    margins = [[below, above], [above, below]]
    return tf.pad(tf.linalg.diag(x), margins, constant_values=tf.zeros([], x.dtype))


def diag(x: TensorLike, k: int = 0) -> tf.Tensor:
    x = operand(x)
    if len(x.shape) not in (1, 2):
        raise ValueError(f"`x` must be 1-D or 2-D. Received: x.shape={x.shape}")
    return diagflat(x, k) if len(x.shape) == 1 else diagonal(x, k)


def _offsets(x: tf.Tensor) -> tf.Tensor:
    """The diagonal of each element. A vector stands for the square that has it in every row."""
    return diagonal_offsets(size_of(x, -min(len(x.shape), 2)), size_of(x, -1))


def tril(x: TensorLike, k: Size = 0) -> tf.Tensor:
    x = operand(x)
    return tf.where(_offsets(x) <= as_dtype(k, tf.int32), x, tf.zeros([], x.dtype))


def triu(x: TensorLike, k: Size = 0) -> tf.Tensor:
    x = operand(x)
    return tf.where(_offsets(x) >= as_dtype(k, tf.int32), x, tf.zeros([], x.dtype))
