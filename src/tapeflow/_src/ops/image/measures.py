"""Edges in an image, and how alike two images are."""

from __future__ import annotations

import functools
import math

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.rearrange import pad
from tapeflow._src.ops.image.axes import (
    height_axis,
    to_image,
    to_images,
)
from tapeflow._src.ops.image.color import as_floats
from tapeflow._src.ops.math.factories import of_kind, widen
from tapeflow._src.ops.math.reductions import reduce_mean
from tapeflow._src.ops.nn.activations import softmax
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import absolute
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import FLOATS, cast
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.transcendental import log
from tapeflow._src.primitives.windows import Window, windows
from tapeflow._src.util.errors import ShapeError


def _to_batch(image: TensorLike) -> Tensor:
    x = to_tensor(image)
    if len(x.dims) != 4:
        raise ShapeError("image must be [batch, height, width, channels]")
    return x


def _differences(x: Tensor, axis: int, apart: int = 1) -> Tensor:
    if x.dims[axis] == 0:
        return x
    length = x.dims[axis] - apart
    return layout.narrow(x, axis, apart, length) - layout.narrow(x, axis, 0, length)


@op("image")
def image_gradients(image: TensorLike) -> tuple[Tensor, Tensor]:
    """Returns the difference from each pixel to the one below it, and to the one on its right.

    Args:
        image: [batch, height, width, channels].

    Returns:
        `(dy, dx)`, each with the shape and dtype of `image`. The last row of `dy` and the last
        column of `dx` are zeros.

    Examples:
        >>> dy, dx = tf.image.image_gradients(tf.reshape([1.0, 2.0, 4.0], [1, 1, 3, 1]))
        >>> dx[0, 0, :, 0].numpy().tolist()
        [1.0, 2.0, 0.0]
    """
    x = _to_batch(image)
    dy, dx = (layout.pad(_differences(x, axis), x.dims, (0, 0, 0, 0)) for axis in (1, 2))
    return dy, dx


def _smoothed(x: Tensor, axis: int) -> Tensor:
    before, here, after = (layout.narrow(x, axis, i, x.dims[axis] - 2) for i in range(3))
    return before + 2 * here + after


@op("image")
def sobel_edges(image: TensorLike) -> Tensor:
    """Applies the two Sobel filters to each channel. The image is mirrored at its borders.

    Args:
        image: [batch, height, width, channels] of floats, at least 2 by 2.

    Returns:
        [batch, height, width, channels, 2], with the slope downwards and then that to the right.
    """
    x = of_kind(_to_batch(image), FLOATS)
    padded = pad(widen(x), [(0, 0), (1, 1), (1, 1), (0, 0)], "REFLECT")
    slopes = [_smoothed(_differences(padded, a, 2), b) for a, b in ((1, 2), (2, 1))]
    return cast(layout.concat([layout.insert_axes(s, [4]) for s in slopes], 4), x.dtype)


@op("images")
def total_variation(images: TensorLike, name: str | None = None) -> Tensor:
    """Sums the absolute differences between neighbouring pixels, which measures noise.

    Args:
        images: [height, width, channels] or [batch, height, width, channels], of floats or signed
            integers.
        name: A name for the op.

    Returns:
        A number for each image, of the same dtype.
    """
    x = of_kind(to_image(images), "if")
    first = height_axis(x)
    down, across = (
        reduce_sum(absolute(_differences(widen(x), axis)), range(first, first + 3))
        for axis in (first, first + 1)
    )
    return cast(down + across, x.dtype)


def _to_pair(a: TensorLike, b: TensorLike, max_val: TensorLike) -> tuple[Tensor, Tensor, Tensor]:
    """Two images and their range, as floats of one dtype."""
    x, y = to_images(a), to_images(b)
    sizes.merge_dims(x.dims[-3:], y.dims[-3:])
    peak = as_floats(cast(to_tensor(max_val, hint=x.dtype), x.dtype))
    return as_floats(x), cast(as_floats(y), peak.dtype), peak


@op("a", "b", "max_val")
def psnr(a: TensorLike, b: TensorLike, max_val: TensorLike, name: str | None = None) -> Tensor:
    """Returns the peak signal-to-noise ratio of two images, in decibels.

    Args:
        a: [..., height, width, channels], of integers or floats.
        b: Images of the same size, whose leading axes broadcast with those of `a`.
        max_val: The range of the values of `a`, such as 255 or 1.0.
        name: A name for the op.

    Returns:
        A float32 number for each pair of images, which is infinite if they are equal.

    Examples:
        >>> round(float(tf.image.psnr(tf.zeros([2, 2, 1]), tf.fill([2, 2, 1], 0.1), 1.0)))
        20
    """
    x, y, peak = _to_pair(a, b, max_val)
    error = reduce_mean((x - y) * (x - y), [-3, -2, -1])
    return cast((2 * log(peak) - log(error)) * (10 / math.log(10)), dtypes.float32)


def _blurred(x: Tensor, weights: Tensor) -> Tensor:
    """Convolves the rows, and then the columns, without padding."""
    for axis in (height_axis(x), height_axis(x) + 1):
        labels = list(range(len(x.dims) + 1))
        spread = windows(x, Window(axis, weights.dims, (1,), (1,)))
        x = contract(spread, weights, labels, [axis + 1], sizes.replace(labels, axis + 1))
    return x


@op("img1", "img2", "max_val", "filter_sigma", "k1", "k2")
def ssim(
    img1: TensorLike,
    img2: TensorLike,
    max_val: TensorLike,
    filter_size: IntLike = 11,
    filter_sigma: TensorLike = 1.5,
    k1: TensorLike = 0.01,
    k2: TensorLike = 0.03,
    return_index_map: bool = False,
) -> Tensor:
    """Returns the structural similarity of two images (Wang and others, 2004), 1 if they are equal.

    Means, variances and covariances are taken under a Gaussian window, for each channel by itself.

    Args:
        img1: [..., height, width, channels], of integers or floats, no smaller than the window.
        img2: Images of the same size, whose leading axes broadcast with those of `img1`.
        max_val: The range of the values of `img1`, such as 255 or 1.0.
        filter_size: The height and width of the window.
        filter_sigma: Its standard deviation, in pixels.
        k1: Keeps the comparison of the means stable near 0, as a part of `max_val`.
        k2: Does the same for the variances.
        return_index_map: Whether to keep a number for each position of the window.

    Returns:
        A float32 number for each pair of images, or with `return_index_map` a matrix that is
        `filter_size - 1` smaller than they are. Either is a mean over the channels.
    """
    x, y, peak = _to_pair(img1, img2, max_val)
    size = sizes.to_size(filter_size)
    if any(not is_unknown(n, size) and not 0 < size <= n for n in x.dims[-3:-1]):
        raise ShapeError(f"a window of {size} pixels does not fit in the images")
    sigma, k1, k2 = (cast(to_tensor(v, hint=x.dtype), x.dtype) for v in (filter_sigma, k1, k2))
    offsets = iota(size, x.dtype)
    offsets = (offsets - reduce_mean(offsets)) / sigma
    blur = functools.partial(_blurred, weights=softmax(-0.5 * offsets * offsets))
    c1, c2 = k1 * peak * k1 * peak, k2 * peak * k2 * peak
    mean_x, mean_y = blur(x), blur(y)
    products, squares = 2 * mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    luminance = (products + c1) / (squares + c1)
    structure = (2 * blur(x * y) - products + c2) / (blur(x * x + y * y) - squares + c2)
    axes = [-1] if return_index_map else [-3, -2, -1]
    return cast(reduce_mean(luminance * structure, axes), dtypes.float32)
