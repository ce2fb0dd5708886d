"""The values of pixels: their dtype, color space, brightness and contrast.

Floats run from 0 to 1, and integers from 0 to the largest of their dtype.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_scalar
from tapeflow._src.ops.image.axes import (
    channel,
    check_channels,
    to_images,
)
from tapeflow._src.ops.math.casts import saturate_cast
from tapeflow._src.ops.math.factories import of_kind, widen
from tapeflow._src.ops.math.reductions import reduce_mean
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import absolute, equal, floor, maximum, minimum
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import FLOATS, REALS, cast, select
from tapeflow._src.primitives.reductions import reduce_min, reduce_sum
from tapeflow._src.primitives.transcendental import rsqrt
from tapeflow._src.util.errors import DTypeError

_LUMA = 0.2989, 0.587, 0.114  # Of red, green and blue, by ITU-R BT.601.


@op("image")
def convert_image_dtype(
    image: TensorLike, dtype: DTypeLike, saturate: bool = False, name: str | None = None
) -> Tensor:
    """Casts an image, and scales it so that white stays white.

    White is 1 for floats, and the largest value of the dtype for integers.

    Args:
        image: A tensor of integers or floats.
        dtype: An integer or float dtype.
        saturate: Whether integers that do not fit are clipped, rather than wrapped. Floats that
            become integers are always clipped.
        name: A name for the op.

    Returns:
        A tensor of the same shape.

    Examples:
        >>> tf.image.convert_image_dtype([0.0, 0.5, 1.0], tf.uint8).numpy().tolist()
        [0, 127, 255]
    """
    x, dtype = of_kind(to_tensor(image), REALS), dtypes.as_dtype(dtype)
    if dtype.kind not in REALS:
        raise DTypeError(f"an image holds integers or floats, not {dtype.name}")
    if x.dtype is dtype or (x.dtype.is_floating and dtype.is_floating):
        return cast(x, dtype)
    if dtype.is_floating:
        wide = dtype if dtype is dtypes.float64 else dtypes.float32
        return cast(cast(x, wide) * (1 / int(x.dtype.max)), dtype)
    if x.dtype.is_floating:
        return cast(widen(x) * (int(dtype.max) + 0.5), dtype)
    convert = saturate_cast if saturate else cast
    old, new = int(x.dtype.max) + 1, int(dtype.max) + 1
    return convert(x // (old // new), dtype) if old > new else convert(x, dtype) * (new // old)


def as_floats(x: Tensor) -> Tensor:
    """An image as float32, or as float64 if it is that already."""
    return x if x.dtype is dtypes.float64 else convert_image_dtype(x, dtypes.float32)


def _amount(value: TensorLike, like: Tensor) -> Tensor:
    return cast(to_tensor(value, hint=like.dtype), like.dtype)


def _channels(values: Sequence[float], like: Tensor) -> Tensor:
    return constant(values, like.dtype)


@op("images")
def rgb_to_grayscale(images: TensorLike, name: str | None = None) -> Tensor:
    """Returns the brightness of each pixel: 0.2989 red + 0.587 green + 0.114 blue.

    Args:
        images: A tensor of integers or floats, whose last axis has size 3.
        name: A name for the op.

    Returns:
        A tensor of the same dtype, whose last axis has size 1.
    """
    x = to_tensor(images)
    check_channels(x, 3)
    floats = as_floats(x)
    gray = reduce_sum(floats * _channels(_LUMA, floats), [len(x.dims) - 1], keepdims=True)
    return convert_image_dtype(gray, x.dtype)


@op("images")
def grayscale_to_rgb(images: TensorLike, name: str | None = None) -> Tensor:
    """Repeats the one channel of an image three times.

    Args:
        images: A tensor whose last axis has size 1.
        name: A name for the op.

    Returns:
        A tensor of the same dtype, whose last axis has size 3.
    """
    x = to_tensor(images)
    check_channels(x, 1)
    return layout.broadcast(x, (*x.dims[:-1], 3))


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """top / bottom, and 0 unless `bottom` is positive."""
    undefined = bottom <= 0
    return select(undefined, 0, top / select(undefined, 1, bottom))


def _to_hsv(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_channels(x, 3)
    red, green, blue = (channel(x, i) for i in range(3))
    value = maximum(maximum(red, green), blue)
    spread = value - minimum(minimum(red, green), blue)
    not_red = select(equal(green, value), blue - red + 2 * spread, red - green + 4 * spread)
    hue = _ratio(select(equal(red, value), green - blue, not_red), 6 * spread)
    return select(hue < 0, hue + 1, hue), _ratio(spread, value), value


def _to_rgb(hue: Tensor, saturation: Tensor, value: Tensor) -> Tensor:
    # Each channel of a pure color is a trapezoid in the hue. Red's is upside down.
    distance = absolute(6 * hue - _channels((3, 2, 4), hue))
    ramp = distance * _channels((1, -1, -1), hue) + _channels((-1, 2, 2), hue)
    return (1 - saturation + saturation * minimum(maximum(ramp, 0), 1)) * value


@op("images")
def rgb_to_hsv(images: TensorLike, name: str | None = None) -> Tensor:
    """Converts red, green and blue to hue, saturation and value, all from 0 to 1.

    Args:
        images: A tensor of floats in [0, 1], whose last axis has size 3.
        name: A name for the op.

    Returns:
        A tensor of the same shape and dtype. Gray has a hue of 0.

    Examples:
        >>> tf.image.rgb_to_hsv([0.0, 0.5, 0.5]).numpy().tolist()
        [0.5, 1.0, 0.5]
    """
    x = of_kind(to_tensor(images), FLOATS)
    return cast(layout.concat(_to_hsv(widen(x)), len(x.dims) - 1), x.dtype)


@op("images")
def hsv_to_rgb(images: TensorLike, name: str | None = None) -> Tensor:
    """Converts hue, saturation and value to red, green and blue, all from 0 to 1.

    Args:
        images: A tensor of floats in [0, 1], whose last axis has size 3.
        name: A name for the op.

    Returns:
        A tensor of the same shape and dtype.
    """
    x = of_kind(to_tensor(images), FLOATS)
    check_channels(x, 3)
    return cast(_to_rgb(*(channel(widen(x), i) for i in range(3))), x.dtype)


@op("image", "delta")
def adjust_brightness(image: TensorLike, delta: TensorLike) -> Tensor:
    """Adds a number to every channel of every pixel.

    Args:
        image: A tensor of integers or floats.
        delta: What to add, on the scale on which white is 1.

    Returns:
        A tensor of the same shape and dtype. Integers are clipped, and floats are not.

    Examples:
        >>> tf.image.adjust_brightness(np.uint8([0, 200]), 0.5).numpy().tolist()
        [127, 255]
    """
    x = to_tensor(image)
    floats = as_floats(x)
    return convert_image_dtype(floats + _amount(delta, floats), x.dtype)


@op("images", "contrast_factor")
def adjust_contrast(images: TensorLike, contrast_factor: TensorLike) -> Tensor:
    """Scales how far each pixel is from the mean of its channel in its image.

    Args:
        images: [..., height, width, channels], of integers or floats.
        contrast_factor: The factor, a scalar.

    Returns:
        A tensor of the same shape and dtype. Integers are clipped, and floats are not.
    """
    x = to_images(images)
    floats = as_floats(x)
    factor = to_scalar(_amount(contrast_factor, floats), "contrast_factor")
    mean = reduce_mean(floats, [-3, -2], keepdims=True)
    return convert_image_dtype((floats - mean) * factor + mean, x.dtype)


@op("image", "saturation_factor")
def adjust_saturation(
    image: TensorLike, saturation_factor: TensorLike, name: str | None = None
) -> Tensor:
    """Scales the saturation of each pixel, as far as 1.

    Args:
        image: Red, green and blue along the last axis, as integers or floats.
        saturation_factor: The factor, a scalar. 0 gives gray.
        name: A name for the op.

    Returns:
        A tensor of the same shape and dtype.
    """
    x = to_tensor(image)
    hue, saturation, value = _to_hsv(as_floats(x))
    factor = to_scalar(_amount(saturation_factor, hue), "saturation_factor")
    scaled = minimum(maximum(saturation * factor, 0), 1)
    return convert_image_dtype(_to_rgb(hue, scaled, value), x.dtype)


@op("image", "delta")
def adjust_hue(image: TensorLike, delta: TensorLike, name: str | None = None) -> Tensor:
    """Turns the hue of each pixel around the color wheel.

    Args:
        image: Red, green and blue along the last axis, as integers or floats.
        delta: A scalar: the part of a whole turn. 1/3 takes red to green.
        name: A name for the op.

    Returns:
        A tensor of the same shape and dtype.
    """
    x = to_tensor(image)
    floats = as_floats(x)
    hue, _, high = _to_hsv(floats)
    hue += to_scalar(_amount(delta, hue), "delta")
    # A saturation could not express pixels that are below 0, as normalized images have.
    low, one = reduce_min(floats, [len(x.dims) - 1], keepdims=True), constant(1, hue.dtype)
    return convert_image_dtype(low + _to_rgb(hue - floor(hue), one, high - low), x.dtype)


@op("image")
def per_image_standardization(image: TensorLike) -> Tensor:
    """Gives each image a mean of 0 and a variance of 1.

    The standard deviation is taken to be at least 1 / sqrt(n) for an image of n numbers, so a plain
    image becomes zeros.

    Args:
        image: [..., height, width, channels], of integers or floats.

    Returns:
        A float32 tensor of the same shape.
    """
    x = cast(of_kind(to_images(image), REALS), dtypes.float32)
    centered = x - reduce_mean(x, [-3, -2, -1], keepdims=True)
    variance = reduce_mean(centered * centered, [-3, -2, -1], keepdims=True)
    count = math.prod(x.dims[-3:])
    if not is_unknown(count):
        variance = maximum(variance, 1 / constant(count, x.dtype))
    return centered * rsqrt(variance)
