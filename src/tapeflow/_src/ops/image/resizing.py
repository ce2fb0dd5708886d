"""Resizing images."""

from __future__ import annotations

import numpy as np

from tapeflow._src.dispatch.aliases import IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import UNKNOWN, Dims, is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.image.axes import (
    height_axis,
    to_image,
    to_target,
    with_size,
)
from tapeflow._src.ops.image.resampling import METHODS, resample
from tapeflow._src.ops.math.factories import of_kind
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import REALS, cast
from tapeflow._src.util.errors import ShapeError


class ResizeMethod:
    """The names of the methods of `tf.image.resize`, which are plain strings."""

    BILINEAR = "bilinear"
    NEAREST_NEIGHBOR = "nearest"
    BICUBIC = "bicubic"
    AREA = "area"
    LANCZOS3 = "lanczos3"
    LANCZOS5 = "lanczos5"
    GAUSSIAN = "gaussian"
    MITCHELLCUBIC = "mitchellcubic"


def _to_resizable(images: TensorLike, method: str) -> Tensor:
    if method not in METHODS:
        raise ShapeError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    x = to_image(images)
    if 0 in x.dims[-3:-1]:
        raise ShapeError("an image with no pixels cannot be resized")
    return x if method == "nearest" else of_kind(x, REALS)


def _resized(x: Tensor, size: Dims, method: str, antialias: bool) -> Tensor:
    if is_unknown(*size, *x.dims):
        return with_size(x if method == "nearest" else cast(x, dtypes.float32), size)
    for axis, count in enumerate(size, height_axis(x)):
        x = resample(x, axis, count, method, antialias)
    return x


def _in_proportion(own: Dims, box: Dims) -> Dims:
    """The largest size of the same aspect ratio that fits in a box, rounded."""
    if is_unknown(*own, *box):
        return UNKNOWN, UNKNOWN
    sides = np.array(own, np.float32)
    scale = np.min(np.array(box, np.float32) / sides)
    return to_target([int(n) for n in np.rint(scale * sides)])


@op("images")
def resize(
    images: TensorLike,
    size: ShapeLike,
    method: str = ResizeMethod.BILINEAR,
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
    name: str | None = None,
) -> Tensor:
    """Resamples images to another height and width.

    The corners of the old and the new image coincide, and pixels are sampled at their centers.
    Values keep their scale, so bytes become floats up to 255. The cubic and Lanczos methods can
    overshoot the range of the input. Every method is differentiable in `images`.

    Args:
        images: [height, width, channels] or [batch, height, width, channels], of integers or
            floats.
        size: The new height and width.
        method: "bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian" or
            "mitchellcubic". `tf.image.ResizeMethod` has these names too.
        preserve_aspect_ratio: Whether to scale both axes alike, as far as fits in `size`.
        antialias: Whether to widen the kernel when shrinking, so that every pixel counts. It
            changes nothing for "nearest" and "area".
        name: A name for the op.

    Returns:
        Images of the same rank, as float32 whatever the input, except that "nearest" keeps the
        dtype.

    Examples:
        >>> tf.image.resize([[[0], [4]]], [1, 4])[0, :, 0].numpy().tolist()
        [0.0, 1.0, 3.0, 4.0]
    """
    x, target = _to_resizable(images, method), to_target(size)
    if preserve_aspect_ratio:
        target = _in_proportion(x.dims[-3:-1], target)
    return _resized(x, target, method, antialias)


@op("image")
def resize_with_pad(
    image: TensorLike,
    target_height: IntLike,
    target_width: IntLike,
    method: str = ResizeMethod.BILINEAR,
    antialias: bool = False,
) -> Tensor:
    """Resizes an image to fit a box without distortion, and fills both margins with zeros.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].
        target_height: The height of the result.
        target_width: The width of the result.
        method: As for `resize`.
        antialias: As for `resize`.

    Returns:
        An image of the same rank, with the dtype that `resize` gives.
    """
    x, box = _to_resizable(image, method), to_target([target_height, target_width])
    if is_unknown(*box, *x.dims):
        return _resized(x, box, method, antialias)
    own, room = np.array(x.dims[-3:-1], np.float32), np.array(box, np.float32)
    fitted = own / np.max(own / room)
    x = _resized(x, to_target([int(n) for n in fitted]), method, antialias)
    starts = [int(n) for n in np.maximum((room - fitted) / 2, 0)]
    batch = x.dims[:-3]
    return layout.pad(x, (*batch, *box, x.dims[-1]), (*[0] * len(batch), *starts, 0))
