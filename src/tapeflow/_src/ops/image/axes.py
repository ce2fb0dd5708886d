"""The axes of images, and the checks that ops on them share."""

from __future__ import annotations

from tapeflow._src.dispatch.aliases import ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import sizes
from tapeflow._src.ir.sizes import Dims, is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.util.errors import ShapeError


def to_image(value: TensorLike) -> Tensor:
    """Converts an image, or a batch of them with one leading axis."""
    x = to_tensor(value)
    if len(x.dims) not in (3, 4):
        raise ShapeError("an image must be [height, width, channels], with or without a batch axis")
    return x


def to_images(value: TensorLike) -> Tensor:
    """Converts images with any number of leading axes."""
    x = to_tensor(value)
    if len(x.dims) < 3:
        raise ShapeError("images must end in the axes [height, width, channels]")
    return x


def height_axis(x: Tensor) -> int:
    return len(x.dims) - 3


def to_target(size: ShapeLike) -> Dims:
    """A height and a width to give an image."""
    try:
        target = sizes.to_dims(size)
    except TypeError:
        target = ()
    if len(target) != 2 or any(not is_unknown(n) and n < 1 for n in target):
        raise ShapeError(f"a height and a width must be two positive integers, not {size}")
    return target


def with_size(x: Tensor, size: Dims) -> Tensor:
    """Stands for a result of this height and width while some size is UNKNOWN. It never runs."""
    return layout.reshape(x, (*x.dims[:-3], *size, x.dims[-1]))


def check_channels(x: Tensor, count: int) -> None:
    if not x.dims or not sizes.compatible(x.dims[-1], count):
        raise ShapeError(f"the last axis must have size {count}")


def channel(x: Tensor, index: int) -> Tensor:
    """One channel, which keeps its axis."""
    return layout.narrow(x, len(x.dims) - 1, index, 1)
