"""Reading a tensor between its elements, and past its ends."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops import borders
from keras_tapeflow.src.ops.image.batches import restore_dtype
from keras_tapeflow.src.ops.promotion import as_dtype, operand, precise
from keras_tapeflow.src.ops.shapes import product, sizes_of, spread

_BORDERS = {
    "constant": borders.clamp,
    "nearest": borders.clamp,
    "wrap": borders.wrap,
    "mirror": borders.mirror_at_center,
    "reflect": borders.mirror_at_edge,
}


class _Tap(NamedTuple):
    """One of the elements along an axis that a sample blends."""

    place: tf.Tensor
    weight: tf.Tensor


def _taps(coordinate: tf.Tensor, linear: bool) -> list[_Tap]:
    if not linear:  # Halves round away from zero.
        nearest = tf.sign(coordinate) * tf.floor(tf.abs(coordinate) + 0.5)
        return [_Tap(tf.cast(nearest, tf.int32), tf.ones_like(coordinate))]
    below = tf.floor(coordinate)
    place, fraction = tf.cast(below, tf.int32), coordinate - below
    return [_Tap(place, 1 - fraction), _Tap(place + 1, fraction)]


def sample(
    x: tf.Tensor,
    coordinates: Sequence[tf.Tensor],
    linear: bool,
    fill_mode: str,
    fill_value: TensorLike,
) -> tf.Tensor:
    """Reads x[batch, *space, channels] at a [batch, *points] coordinate for each axis of space."""
    if fill_mode not in _BORDERS:
        raise ValueError(
            f"Invalid value for argument `fill_mode`. Expected one of {list(_BORDERS)}. "
            f"Received: fill_mode={fill_mode!r}"
        )
    batch, *space, channels = sizes_of(x)
    dtype = precise(x.dtype) if linear else x.dtype
    table = tf.reshape(as_dtype(x, dtype), [product([batch, *space]), channels])

    def read(corner: Sequence[_Tap]) -> tf.Tensor:
        row = spread(tf.range(batch), 0, len(coordinates[0].shape))
        inside = tf.constant(True)
        for (place, _), size in zip(corner, space, strict=True):
            row = row * size + _BORDERS[fill_mode](place, size)
            inside &= (place >= 0) & (place < size)
        values = tf.gather(table, row)
        if fill_mode == "constant":
            values = tf.where(inside[..., None], values, as_dtype(fill_value, dtype))
        if not linear:
            return values
        weight = functools.reduce(operator.mul, [tap.weight for tap in corner])
        return values * as_dtype(weight, dtype)[..., None]

    corners = itertools.product(*[_taps(coordinate, linear) for coordinate in coordinates])
    blend = functools.reduce(operator.add, map(read, corners))
    return restore_dtype(blend, x.dtype) if linear else blend


def map_coordinates(
    inputs: TensorLike,
    coordinates: TensorLike,
    order: int,
    fill_mode: str = "constant",
    fill_value: TensorLike = 0,
) -> tf.Tensor:
    x, points = operand(inputs), operand(coordinates, precise)
    if len(points.shape) and points.shape[0] not in (len(x.shape), None):
        raise ValueError(
            "First dim of `coordinates` must be the same as the rank of `inputs`. "
            f"Received: inputs.shape={x.shape}, coordinates.shape={points.shape}"
        )
    if len(points.shape) < 2:
        raise ValueError(
            f"Invalid coordinates rank: expected at least rank 2. Received: shape={points.shape}"
        )
    if order not in (0, 1):
        raise ValueError(f"Invalid value for argument `order`. Expected 0 or 1. Received: {order}")
    per_axis = tf.unstack(points[:, None], len(x.shape))
    return sample(x[None, ..., None], per_axis, order == 1, fill_mode, fill_value)[0, ..., 0]
