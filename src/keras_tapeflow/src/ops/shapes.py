"""Sizes and axes, for ops that must work whether or not a size is known while tracing."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from keras.src.backend.common.backend_utils import canonicalize_axis

import tapeflow as tf

# A number where the size is known, and an int32 scalar where it is not.
Size: TypeAlias = int | tf.Tensor
Shape: TypeAlias = Size | Sequence[Size]
Axes: TypeAlias = int | Sequence[int] | None  # None stands for every axis.


def size_of(x: tf.Tensor, axis: int) -> Size:
    size = x.shape[axis]
    return tf.shape(x)[axis] if size is None else size


def sizes_of(x: tf.Tensor) -> list[Size]:
    return [size_of(x, axis) for axis in range(len(x.shape))]


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def larger(a: Size, b: Size) -> Size:
    if isinstance(a, tf.Tensor) or isinstance(b, tf.Tensor):
        return tf.maximum(a, b)
    return max(a, b)


def smaller(a: Size, b: Size) -> Size:
    return -larger(-a, -b)


def to_shape(shape: Shape) -> list[Size] | tf.Tensor:
    """A shape as tapeflow's ops take it. One number is the length of a vector."""
    if isinstance(shape, tf.Tensor):
        return tf.reshape(shape, [-1])
    if isinstance(shape, np.ndarray):
        return shape.ravel().tolist()
    sizes = list(shape) if isinstance(shape, Iterable) else [shape]
    return [tf.cast(size, tf.int32) if isinstance(size, tf.Tensor) else size for size in sizes]


def to_axis(axis: int, rank: int) -> int:
    """An axis as a number from 0, or a ValueError if there is no such axis."""
    return canonicalize_axis(operator.index(axis), rank)


def to_axes(axis: Axes, rank: int) -> list[int]:
    if axis is None:
        return list(range(rank))
    return [to_axis(item, rank) for item in np.ravel(axis).tolist()]


def per_axis(value: int | Sequence[int], count: int) -> list[int]:
    """An option that is given once for all axes, or for each."""
    values = np.ravel(value).tolist()
    if len(values) not in (1, count):
        raise ValueError(f"Expected one number or {count} of them. Received: {value}")
    return values * (count // len(values))


def flatten(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1])


def along(x: tf.Tensor, axis: int | None) -> tuple[tf.Tensor, int]:
    """A tensor and the axis to work along. With no axis, NumPy works on the flat tensor."""
    return (flatten(x), 0) if axis is None else (x, to_axis(axis, len(x.shape)))


def move_axes(x: tf.Tensor, source: int | Sequence[int], target: int | Sequence[int]) -> tf.Tensor:
    """Puts some axes in new places. The others keep their order."""
    rank = len(x.shape)
    sources, targets = to_axes(source, rank), to_axes(target, rank)
    if not len(set(sources)) == len(set(targets)) == len(sources) == len(targets):
        raise ValueError(f"Cannot move the axes {source} to {target}: they must pair up.")
    placed = dict(zip(targets, sources, strict=True))
    others = (axis for axis in range(rank) if axis not in sources)
    order = [placed[axis] if axis in placed else next(others) for axis in range(rank)]
    return x if order == sorted(order) else tf.transpose(x, order)


def merge_last(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """Makes one last axis of `axes`."""
    kept = len(x.shape) - len(axes)
    x = move_axes(x, axes, range(kept, len(x.shape)))
    sizes = sizes_of(x)
    return tf.reshape(x, [*sizes[:kept], product(sizes[kept:])])


def insert_axes(x: tf.Tensor, axes: Iterable[int]) -> tf.Tensor:
    """Adds axes of size 1, at the given places in the result."""
    return functools.reduce(tf.expand_dims, sorted(axes), x)


def spread(vector: tf.Tensor, axis: int, rank: int) -> tf.Tensor:
    """Lays a vector along one axis, to broadcast with a tensor of `rank`."""
    return insert_axes(vector, set(range(rank)) - {to_axis(axis, rank)})


def narrow(x: tf.Tensor, axis: int, start: Size | None, stop: Size | None) -> tf.Tensor:
    """Slices one axis."""
    return x[(slice(None),) * to_axis(axis, len(x.shape)) + (slice(start, stop),)]


def pad_axis(x: tf.Tensor, axis: int, before: Size, after: Size) -> tf.Tensor:
    """Adds zeros at the ends of one axis."""
    margins: list[list[Size]] = [[0, 0] for _ in x.shape]
    margins[axis] = [before, after]
    return tf.pad(x, margins)
