"""Random changes to images."""

from __future__ import annotations

import math

from tapeflow._src.dispatch.aliases import ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.shapes import shape
from tapeflow._src.ops.array.static import get_static_value
from tapeflow._src.ops.image import color
from tapeflow._src.ops.image.axes import (
    height_axis,
    to_image,
)
from tapeflow._src.ops.image.geometry import cut
from tapeflow._src.ops.random import samplers
from tapeflow._src.ops.random.stateless import seed_key
from tapeflow._src.ops.random.streams import next_key
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import select
from tapeflow._src.util.errors import ShapeError


@op("key", "value")
def _crop(key: Tensor, value: TensorLike, size: ShapeLike) -> Tensor:
    x, target = to_tensor(value), sizes.to_shape(size)
    if len(target) != len(x.dims):
        raise ShapeError(f"size must have a number for each axis, but is {list(target)}")
    if is_unknown(*target, *x.dims):
        return layout.reshape(x, target)
    if any(length > room for length, room in zip(target, x.dims, strict=True)):
        raise ShapeError(f"a crop of {list(target)} does not fit")
    draws = samplers.uniform(key, [len(target)], None, None, dtypes.int64)
    starts = draws % (shape(x, dtypes.int64) - constant(target, dtypes.int64) + 1)
    for axis, length in enumerate(target):
        if length != x.dims[axis]:
            x = cut(x, axis, starts[axis], length)
    return x


def random_crop(
    value: TensorLike, size: ShapeLike, seed: int | None = None, name: str | None = None
) -> Tensor:
    """Cuts a block out of a tensor, at a place that is drawn uniformly.

    All the images of a batch are cut at the same place. Use `tf.vectorized_map` for one each.

    Args:
        value: A tensor of any rank.
        size: The shape of the block, with the full size of each axis that is not to be cut.
        seed: Selects a repeatable sequence of places, as in `tf.random.uniform`.
        name: Not used.

    Returns:
        A tensor of shape `size`.

    Examples:
        >>> tf.image.random_crop(tf.zeros([32, 32, 3]), [24, 24, 3]).shape
        TensorShape([24, 24, 3])
    """
    return _crop(next_key(seed), value, size)


@op("key", "image")
def _flip(key: Tensor, image: TensorLike, axis: int) -> Tensor:
    x = to_image(image)
    draws = samplers.uniform(key, (*x.dims[:-3], 1, 1, 1), None, None, dtypes.float32)
    return select(draws < 0.5, layout.reverse(x, [height_axis(x) + axis]), x)


def random_flip_left_right(image: TensorLike, seed: int | None = None) -> Tensor:
    """Reverses the columns of an image, or of each in a batch by itself, half of the time.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].
        seed: Selects a repeatable sequence of choices, as in `tf.random.uniform`.

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    return _flip(next_key(seed), image, 1)


def random_flip_up_down(image: TensorLike, seed: int | None = None) -> Tensor:
    """Reverses the rows of an image, or of each in a batch by itself, half of the time.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].
        seed: Selects a repeatable sequence of choices, as in `tf.random.uniform`.

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    return _flip(next_key(seed), image, 0)


def _delta(largest: float, limit: float, key: Tensor) -> Tensor:
    known = get_static_value(largest)
    if known is not None and not 0 <= known <= limit:
        raise ValueError(f"max_delta must be in [0, {limit}], not {known}")
    return samplers.uniform(key, [], -largest, largest, dtypes.float32)


def _factor(lower: float, upper: float, key: Tensor) -> Tensor:
    low, high = get_static_value(lower), get_static_value(upper)
    if low is not None and high is not None and not 0 <= low < high:
        raise ValueError(f"the limits must have 0 <= lower < upper, but are {low} and {high}")
    return samplers.uniform(key, [], lower, upper, dtypes.float32)


def random_brightness(image: TensorLike, max_delta: float, seed: int | None = None) -> Tensor:
    """Calls `adjust_brightness` with one uniform draw, which a whole batch shares.

    Args:
        image: A tensor of integers or floats.
        max_delta: The most to add or take away, on the scale on which white is 1.
        seed: Selects a repeatable sequence of draws, as in `tf.random.uniform`.

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    return color.adjust_brightness(image, _delta(max_delta, math.inf, next_key(seed)))


def random_contrast(
    image: TensorLike, lower: float, upper: float, seed: int | None = None
) -> Tensor:
    """Calls `adjust_contrast` with one uniform draw, which a whole batch shares.

    Args:
        image: [..., height, width, channels], of integers or floats.
        lower: The least factor, which must not be negative.
        upper: The limit of the factor, above `lower`.
        seed: Selects a repeatable sequence of draws, as in `tf.random.uniform`.

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    return color.adjust_contrast(image, _factor(lower, upper, next_key(seed)))


def random_saturation(
    image: TensorLike, lower: float, upper: float, seed: int | None = None
) -> Tensor:
    """Calls `adjust_saturation` with one uniform draw, which a whole batch shares.

    Args:
        image: Red, green and blue along the last axis, as integers or floats.
        lower: The least factor, which must not be negative.
        upper: The limit of the factor, above `lower`.
        seed: Selects a repeatable sequence of draws, as in `tf.random.uniform`.

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    return color.adjust_saturation(image, _factor(lower, upper, next_key(seed)))


def random_hue(image: TensorLike, max_delta: float, seed: int | None = None) -> Tensor:
    """Calls `adjust_hue` with one uniform draw, which a whole batch shares.

    Args:
        image: Red, green and blue along the last axis, as integers or floats.
        max_delta: The most to turn either way, up to half a turn: 0.5.
        seed: Selects a repeatable sequence of draws, as in `tf.random.uniform`.

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    return color.adjust_hue(image, _delta(max_delta, 0.5, next_key(seed)))


def stateless_random_crop(
    value: TensorLike, size: ShapeLike, seed: TensorLike, name: str | None = None
) -> Tensor:
    """Like `random_crop`, but gives the same result for the same seed.

    Args:
        value: As for `random_crop`.
        size: As for `random_crop`.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.
        name: Not used.

    Returns:
        A tensor of shape `size`.
    """
    return _crop(seed_key(seed), value, size)


def stateless_random_flip_left_right(image: TensorLike, seed: TensorLike) -> Tensor:
    """Like `random_flip_left_right`, but gives the same result for the same seed.

    Args:
        image: As for `random_flip_left_right`.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    return _flip(seed_key(seed), image, 1)


def stateless_random_flip_up_down(image: TensorLike, seed: TensorLike) -> Tensor:
    """Like `random_flip_up_down`, but gives the same result for the same seed.

    Args:
        image: As for `random_flip_up_down`.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    return _flip(seed_key(seed), image, 0)


def stateless_random_brightness(image: TensorLike, max_delta: float, seed: TensorLike) -> Tensor:
    """Like `random_brightness`, but gives the same result for the same seed.

    Args:
        image: As for `random_brightness`.
        max_delta: As for `random_brightness`.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    return color.adjust_brightness(image, _delta(max_delta, math.inf, seed_key(seed)))


def stateless_random_contrast(
    image: TensorLike, lower: float, upper: float, seed: TensorLike
) -> Tensor:
    """Like `random_contrast`, but gives the same result for the same seed.

    Args:
        image: As for `random_contrast`.
        lower: As for `random_contrast`.
        upper: As for `random_contrast`.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    return color.adjust_contrast(image, _factor(lower, upper, seed_key(seed)))
