"""Joining tensors, and splitting them."""

import itertools
from collections.abc import Sequence

import numpy as np

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.promotion import operand, promote
from keras_tapeflow.src.ops.shapes import (
    Size,
    flatten,
    insert_axes,
    narrow,
    size_of,
    smaller,
    to_axis,
)


def concatenate(xs: Sequence[TensorLike], axis: int | None = 0) -> tf.Tensor:
    parts = promote(*xs)
    return tf.concat(list(map(flatten, parts)), 0) if axis is None else tf.concat(parts, axis)


def append(x1: TensorLike, x2: TensorLike, axis: int | None = None) -> tf.Tensor:
    return concatenate([x1, x2], axis)


def stack(x: Sequence[TensorLike], axis: int = 0) -> tf.Tensor:
    return tf.stack(promote(*x), axis)


def _raised(xs: Sequence[TensorLike], *new_axes: Sequence[int]) -> list[tf.Tensor]:
    """Raises the ranks of tensors: one of rank r gets the axes `new_axes[r]`, if that is listed."""
    by_rank = dict(enumerate(new_axes))
    return [insert_axes(x, by_rank.get(len(x.shape), ())) for x in promote(*xs)]


def hstack(xs: Sequence[TensorLike]) -> tf.Tensor:
    parts = _raised(xs, [0])
    return tf.concat(parts, 0 if len(parts[0].shape) == 1 else 1)


def vstack(xs: Sequence[TensorLike]) -> tf.Tensor:
    return tf.concat(_raised(xs, [0, 1], [0]), 0)


def dstack(xs: Sequence[TensorLike]) -> tf.Tensor:
    return tf.concat(_raised(xs, [0, 1, 2], [0, 2], [2]), 2)


def column_stack(xs: Sequence[TensorLike]) -> tf.Tensor:
    return tf.concat(_raised(xs, [0, 1], [1]), 1)


def _cut(x: tf.Tensor, cuts: Sequence[Size], axis: int) -> list[tf.Tensor]:
    return [narrow(x, axis, *ends) for ends in itertools.pairwise([None, *cuts, None])]


def split(
    x: TensorLike, indices_or_sections: Size | Sequence[int], axis: int = 0
) -> list[tf.Tensor]:
    x = operand(x)
    axis = to_axis(axis, len(x.shape))
    if isinstance(indices_or_sections, tf.Tensor) and len(indices_or_sections.shape) == 1:
        return _cut(x, tf.unstack(indices_or_sections), axis)
    if isinstance(indices_or_sections, Sequence):
        return _cut(x, indices_or_sections, axis)
    if np.ndim(indices_or_sections):
        return _cut(x, np.ravel(indices_or_sections).tolist(), axis)
    return tf.split(x, indices_or_sections, axis)


def array_split(x: TensorLike, indices_or_sections: int, axis: int = 0) -> list[tf.Tensor]:
    x = operand(x)
    length = size_of(x, to_axis(axis, len(x.shape)))
    each, longer = length // indices_or_sections, length % indices_or_sections
    return _cut(x, [i * each + smaller(i, longer) for i in range(1, indices_or_sections)], axis)


def hsplit(x: TensorLike, indices_or_sections: Size | Sequence[int]) -> list[tf.Tensor]:
    x = operand(x)
    return split(x, indices_or_sections, 0 if len(x.shape) == 1 else 1)


def vsplit(x: TensorLike, indices_or_sections: Size | Sequence[int]) -> list[tf.Tensor]:
    return split(x, indices_or_sections, 0)


def dsplit(x: TensorLike, indices_or_sections: Size | Sequence[int]) -> list[tf.Tensor]:
    return split(x, indices_or_sections, 2)
