"""Cropping, padding, flipping and turning images, which moves pixels and changes none."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tapeflow._src.dispatch.aliases import IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import UNKNOWN, Dims, is_unknown, replace, some_size
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_indices, to_scalar
from tapeflow._src.ops.image.axes import (
    height_axis,
    to_image,
    to_target,
    with_size,
)
from tapeflow._src.ops.nn.channels import Images
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import cast, select
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.util.errors import ShapeError


def cut(x: Tensor, axis: int, start: Tensor, length: int) -> Tensor:
    """`length` positions along an axis, from a start that is only known at run time."""
    return gather(x, iota(length, start.dtype) + start, axis)


def _check_box(offsets: Sequence[TensorLike], inner: Dims, outer: Dims) -> None:
    """Raises now for a box that is known not to fit, since that is a ValueError too."""
    for offset, length, room in zip(offsets, inner, outer, strict=False):
        numbers = all(isinstance(n, int | np.integer) for n in (offset, length, room))
        if numbers and not 0 <= np.asarray(offset) <= room - length:
            raise ShapeError(f"{list(inner)} pixels at {offsets} do not fit in {list(outer)}")


def _own_size(x: Tensor) -> Dims:
    return () if x.dims is None else x.dims[-3:-1]


def _to_offset(value: TensorLike, length: int, room: int) -> Tensor:
    offset = cast(to_scalar(to_indices(value, "an offset"), "an offset"), dtypes.int64)
    if not is_unknown(length, room):
        if length > room:
            raise ShapeError(f"{length} pixels do not fit in {room}")
        fits = (offset >= 0) & (offset <= room - length)
        check(fits, "the smaller image does not fit in the larger at the offset ", offset)
    return offset


@op("image", "*offsets")
def _crop(image: Tensor, offsets: Sequence[TensorLike], size: ShapeLike) -> Tensor:
    x = to_image(image)
    for axis, (offset, length) in enumerate(
        zip(offsets, to_target(size), strict=True), height_axis(x)
    ):
        x = cut(x, axis, _to_offset(offset, length, x.dims[axis]), length)
    return x


def crop_to_bounding_box(
    image: TensorLike,
    offset_height: TensorLike,
    offset_width: TensorLike,
    target_height: IntLike,
    target_width: IntLike,
) -> Tensor:
    """Cuts a rectangle out of an image.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].
        offset_height: The first row to keep.
        offset_width: The first column to keep.
        target_height: The height of the result.
        target_width: The width of the result.

    Returns:
        An image of the same rank and dtype.

    Raises:
        InvalidArgumentError: If the rectangle does not lie within the image.

    Examples:
        >>> image = tf.reshape(tf.range(9), [3, 3, 1])
        >>> tf.image.crop_to_bounding_box(image, 1, 0, 2, 2)[..., 0].numpy().tolist()
        [[3, 4], [6, 7]]
    """
    x, offsets, size = (
        to_tensor(image),
        [offset_height, offset_width],
        (target_height, target_width),
    )
    _check_box(offsets, size, _own_size(x))
    return _crop(x, offsets, size)


@op("image", "*offsets")
def _pad(image: Tensor, offsets: Sequence[TensorLike], size: ShapeLike) -> Tensor:
    x = to_image(image)
    for axis, (offset, room) in enumerate(
        zip(offsets, to_target(size), strict=True), height_axis(x)
    ):
        start = _to_offset(offset, x.dims[axis], room)
        # Zeros at the end come round to the front.
        padded = layout.pad(x, sizes.replace(x.dims, axis, room), (0,) * len(x.dims))
        sources = iota(room, dtypes.int64) - start
        if not is_unknown(room):
            sources = select(sources < 0, sources + room, sources)
        x = gather(padded, sources, axis)
    return x


def pad_to_bounding_box(
    image: TensorLike,
    offset_height: TensorLike,
    offset_width: TensorLike,
    target_height: IntLike,
    target_width: IntLike,
) -> Tensor:
    """Places an image in a larger one of zeros.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].
        offset_height: How many rows of zeros to put above it.
        offset_width: How many columns of zeros to put to its left.
        target_height: The height of the result.
        target_width: The width of the result.

    Returns:
        An image of the same rank and dtype.

    Raises:
        InvalidArgumentError: If the image does not fit there.
    """
    x, offsets, size = (
        to_tensor(image),
        [offset_height, offset_width],
        (target_height, target_width),
    )
    _check_box(offsets, _own_size(x), size)
    return _pad(x, offsets, size)


@op("image")
def resize_with_crop_or_pad(
    image: TensorLike, target_height: IntLike, target_width: IntLike
) -> Tensor:
    """Gives an image another size by cutting its edges off, or by adding zeros, on both sides.

    Of an odd number of rows or columns, the bottom or the right gets one more.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].
        target_height: The height of the result.
        target_width: The width of the result.

    Returns:
        An image of the same rank and dtype.
    """
    x, size = to_image(image), to_target([target_height, target_width])
    if is_unknown(*size, *x.dims):
        return with_size(x, size)
    for axis, length in enumerate(size, height_axis(x)):
        if length < x.dims[axis]:
            x = layout.narrow(x, axis, (x.dims[axis] - length) // 2, length)
        else:
            starts = sizes.replace((0,) * len(x.dims), axis, (length - x.dims[axis]) // 2)
            x = layout.pad(x, sizes.replace(x.dims, axis, length), starts)
    return x


@op("image")
def central_crop(image: TensorLike, central_fraction: float) -> Tensor:
    """Keeps the middle of an image.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].
        central_fraction: The part of the height and of the width to keep, in (0, 1]. The margin
            that goes from each side is rounded down.

    Returns:
        An image of the same rank and dtype.
    """
    x = to_image(image)
    if is_unknown(central_fraction):
        return with_size(x, (UNKNOWN, UNKNOWN))
    if not 0 < central_fraction <= 1:
        raise ShapeError(f"central_fraction must be in (0, 1], not {central_fraction}")
    for axis, n in enumerate(x.dims[-3:-1], height_axis(x)):
        if is_unknown(n):
            x = layout.reshape(x, replace(x.dims, axis, some_size(n)))
        else:
            margin = int((float(n) - float(n) * central_fraction) / 2)
            x = layout.narrow(x, axis, margin, n - 2 * margin)
    return x


@op("image")
def flip_left_right(image: TensorLike) -> Tensor:
    """Reverses the columns of an image.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    x = to_image(image)
    return layout.reverse(x, [height_axis(x) + 1])


@op("image")
def flip_up_down(image: TensorLike) -> Tensor:
    """Reverses the rows of an image.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].

    Returns:
        A tensor with the shape and dtype of `image`.
    """
    x = to_image(image)
    return layout.reverse(x, [height_axis(x)])


@op("image")
def transpose(image: TensorLike, name: str | None = None) -> Tensor:
    """Swaps the rows of an image with its columns.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].
        name: A name for the op.

    Returns:
        An image of the same rank and dtype.
    """
    x = to_image(image)
    return layout.move_axis(x, height_axis(x), height_axis(x) + 1)


@op("image")
def rot90(image: TensorLike, k: IntLike = 1, name: str | None = None) -> Tensor:
    """Turns an image counter-clockwise by quarter turns.

    Args:
        image: [height, width, channels] or [batch, height, width, channels].
        k: The number of turns, an integer scalar. A negative one turns clockwise.
        name: A name for the op.

    Returns:
        An image of the same rank and dtype.

    Examples:
        >>> tf.image.rot90([[[1], [2]], [[3], [4]]])[..., 0].numpy().tolist()
        [[2, 4], [1, 3]]
    """
    x, turns = to_image(image), sizes.to_size(k)
    if is_unknown(turns):
        return x if x.dims[-3] == x.dims[-2] else with_size(x, (UNKNOWN, UNKNOWN))
    for _ in range(turns % 4):
        x = transpose(flip_left_right(x))
    return x


@op("images")
def extract_patches(
    images: TensorLike,
    sizes: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: str,
    name: str | None = None,
) -> Tensor:
    """Gathers the pixels that a convolution would see at each position, into the last axis.

    Args:
        images: [batch, height, width, channels].
        sizes: `[1, rows, columns, 1]`, the size of a patch.
        strides: `[1, rows, columns, 1]`, how far one patch is from the next.
        rates: `[1, rows, columns, 1]`, how far apart the pixels of a patch are.
        padding: "VALID" for whole patches only, or "SAME" to fill the rest with zeros.
        name: A name for the op.

    Returns:
        [batch, positions down, positions across, rows * columns * channels].

    Examples:
        >>> image, two = tf.reshape(tf.range(8), [1, 2, 4, 1]), [1, 2, 2, 1]
        >>> tf.image.extract_patches(image, two, two, [1, 1, 1, 1], "VALID").numpy().tolist()
        [[[[0, 1, 4, 5], [2, 3, 6, 7]]]]
    """
    x, plane = to_tensor(images), Images(2, None)
    if len(x.dims) != 4:
        raise ShapeError("images must be [batch, height, width, channels]")
    window = plane.window(x, plane.per_axis(sizes, "sizes"), strides, rates)
    return layout.flatten_axes(plane.windows(x, window, padding), 3, 6)
