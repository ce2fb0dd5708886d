"""Ops that change a tensor's shape or the order of its elements."""

from collections.abc import Sequence

import numpy as np
from keras.src.backend.common.backend_utils import normalize_shift_and_axis

import tapeflow as tf
from keras_tapeflow.src.aliases import DTypeLike, TensorLike
from keras_tapeflow.src.ops import borders
from keras_tapeflow.src.ops.promotion import as_dtype, operand
from keras_tapeflow.src.ops.shapes import (
    Axes,
    Shape,
    Size,
    along,
    flatten,
    insert_axes,
    merge_last,
    move_axes,
    size_of,
    sizes_of,
    to_axes,
    to_axis,
    to_shape,
)
from keras_tapeflow.src.tensors import to_dtype

_PAD_BORDERS = {
    "reflect": borders.mirror_at_center,
    "symmetric": borders.mirror_at_edge,
    "edge": borders.clamp,
    "wrap": borders.wrap,
}


def ndim(x: TensorLike) -> int:
    return len(operand(x).shape)


def size(x: TensorLike) -> tf.Tensor:
    return tf.size(operand(x))


def reshape(x: TensorLike, newshape: Shape) -> tf.Tensor:
    return tf.reshape(operand(x), to_shape(newshape))


def ravel(x: TensorLike) -> tf.Tensor:
    return flatten(operand(x))


def broadcast_to(x: TensorLike, shape: Shape) -> tf.Tensor:
    return tf.broadcast_to(operand(x), to_shape(shape))


def expand_dims(x: TensorLike, axis: int | Sequence[int]) -> tf.Tensor:
    x = operand(x)
    if isinstance(axis, int):
        return tf.expand_dims(x, axis)
    axes = to_axes(axis, len(x.shape) + np.size(axis))
    if len(set(axes)) < len(axes):
        raise ValueError(f"Argument `axis` has a repeated axis. Received: axis={axis}")
    return insert_axes(x, axes)


def squeeze(x: TensorLike, axis: Axes = None) -> tf.Tensor:
    x = operand(x)
    if axis is None:
        return tf.squeeze(x)
    axes = to_axes(axis, len(x.shape))
    return tf.squeeze(x, axes) if axes else x


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> tf.Tensor:
    x = operand(x)
    return tf.transpose(x, None if axes is None else to_axes(axes, len(x.shape)))


def moveaxis(
    x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int]
) -> tf.Tensor:
    return move_axes(operand(x), source, destination)


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> tf.Tensor:
    x = operand(x)
    first, second = to_axes([axis1, axis2], len(x.shape))
    return x if first == second else move_axes(x, [first, second], [second, first])


def flip(x: TensorLike, axis: Axes = None) -> tf.Tensor:
    x = operand(x)
    return tf.reverse(x, to_axes(axis, len(x.shape)))


def fliplr(x: TensorLike) -> tf.Tensor:
    return flip(x, 1)


def flipud(x: TensorLike) -> tf.Tensor:
    return flip(x, 0)


def rot90(array: TensorLike, k: int = 1, axes: Sequence[int] = (0, 1)) -> tf.Tensor:
    x = operand(array)
    if len(x.shape) < 2:
        raise ValueError(f"A rotation needs at least 2 dimensions. Received: shape={x.shape}")
    if len(axes) != 2 or len(set(to_axes(axes, len(x.shape)))) != 2:
        raise ValueError(f"Invalid axes: {axes}. A rotation needs two different ones.")
    for _ in range(k % 4):
        x = swapaxes(flip(x, axes[1]), axes[0], axes[1])
    return x


def roll(x: TensorLike, shift: Size | Sequence[int], axis: Axes = None) -> tf.Tensor:
    x = operand(x)
    if axis is None:
        return tf.reshape(tf.roll(flatten(x), tf.reduce_sum(shift), 0), tf.shape(x))
    if tf.is_tensor(shift):
        axes = to_axes(axis, len(x.shape))
        return tf.roll(x, tf.broadcast_to(shift, [len(axes)]), axes)
    return tf.roll(x, *normalize_shift_and_axis(shift, axis))


def tile(x: TensorLike, repeats: Shape) -> tf.Tensor:
    x, counts = operand(x), to_shape(repeats)
    if isinstance(counts, tf.Tensor):
        counts = [*tf.unstack(tf.cast(counts, tf.int32))]
    extra = len(counts) - len(x.shape)
    return tf.tile(insert_axes(x, range(extra)), [1] * max(-extra, 0) + list(counts))


def repeat(x: TensorLike, repeats: TensorLike, axis: int | None = None) -> tf.Tensor:
    x, axis = along(operand(x), axis)
    return tf.repeat(x, repeats if isinstance(repeats, int) else operand(repeats), axis)


def pad(
    x: TensorLike,
    pad_width: TensorLike,
    mode: str = "constant",
    constant_values: TensorLike | None = None,
) -> tf.Tensor:
    x = operand(x)
    widths = tf.broadcast_to(as_dtype(pad_width, tf.int32), [len(x.shape), 2])
    if mode == "constant":
        value = tf.zeros([], x.dtype) if constant_values is None else constant_values
        return tf.pad(x, widths, constant_values=as_dtype(value, x.dtype))
    if constant_values is not None:
        raise ValueError(
            "Argument `constant_values` can only be provided when `mode == 'constant'`. "
            f"Received: mode={mode}"
        )
    if mode not in _PAD_BORDERS:
        raise ValueError(f"Unknown `mode` {mode!r}. Expected one of {['constant', *_PAD_BORDERS]}")
    known = tf.get_static_value(widths)
    for axis in range(len(x.shape)):
        if known is None or known[axis].any():
            length = size_of(x, axis)
            places = tf.range(-widths[axis, 0], length + widths[axis, 1])
            x = tf.gather(x, _PAD_BORDERS[mode](places, length), axis=axis)
    return x


def view(x: TensorLike, dtype: DTypeLike | None = None) -> tf.Tensor:
    x = operand(x)
    target = x.dtype if dtype is None else to_dtype(dtype)
    if target is x.dtype:
        return x
    if target is tf.bool:
        return tf.cast(view(x, tf.uint8), tf.bool)
    if x.dtype is tf.bool:
        x = tf.cast(x, tf.uint8)
    if target.size == x.dtype.size:
        return tf.bitcast(x, target)
    last = to_axis(-1, len(x.shape))
    if target.size < x.dtype.size:
        return merge_last(tf.bitcast(x, target), [last, last + 1])
    pieces = target.size // x.dtype.size
    if (x.shape[-1] or 0) % pieces:
        raise ValueError(
            f"To view {x.dtype.name} as {target.name}, the size of the last dimension must be a "
            f"multiple of {pieces}. Received: shape={x.shape}"
        )
    *leading, length = sizes_of(x)
    return tf.bitcast(tf.reshape(x, [*leading, length // pieces, pieces]), target)
