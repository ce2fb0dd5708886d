"""Moving blocks of pixels to the batch axis or the channels, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence, Sized

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import Dims, is_unknown, to_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.rearrange import add_margins, cut_margins, to_margins
from tapeflow._src.ops.nn.channels import Images, Pairs
from tapeflow._src.primitives.layout import flatten_axes, permute, reshape
from tapeflow._src.util.errors import ShapeError


def _divided(size: int, parts: int) -> int:
    if not is_unknown(size, parts) and size % parts:
        raise ShapeError(f"a size of {size} is not a multiple of the block's {parts}")
    return size // parts


def _to_blocks(x: Tensor, block: Dims) -> Tensor:
    """[batch, *spatial, ...] as [batch, *counts of blocks, *block, ...]."""
    count = len(block)
    pairs = [n for size, b in zip(x.dims[1:], block, strict=False) for n in (_divided(size, b), b)]
    x = reshape(x, (x.dims[0], *pairs, *x.dims[count + 1 :]))
    stop = 2 * count + 1
    return permute(x, [0, *range(1, stop, 2), *range(2, stop, 2), *range(stop, len(x.dims))])


def _from_blocks(x: Tensor, count: int) -> Tensor:
    """Undoes `_to_blocks`."""
    pairs = [(axis, axis + count) for axis in range(1, count + 1)]
    rest = range(2 * count + 1, len(x.dims))
    dims = (x.dims[0], *(x.dims[a] * x.dims[b] for a, b in pairs), *x.dims[rest.start :])
    return reshape(permute(x, [0, *(axis for pair in pairs for axis in pair), *rest]), dims)


def _block_and_margins(
    x: Tensor, block_shape: IntLike | Sequence[IntLike], amounts: Pairs
) -> tuple[Dims, list[Dims]]:
    block = to_dims(block_shape)
    if not isinstance(block_shape, Sized):
        block *= 2  # A single number is the side of a square.
    if len(block) >= len(x.dims) or any(not is_unknown(n) and n < 1 for n in block):
        raise ShapeError(f"{list(block)} is not the shape of a block of this tensor")
    others = [(0, 0)] * (len(x.dims) - len(block) - 1)
    return block, [(0, 0), *to_margins(amounts, len(block)), *others]


@op("input")
def space_to_batch(
    input: TensorLike,
    block_shape: IntLike | Sequence[IntLike],
    paddings: Pairs,
    name: str | None = None,
) -> Tensor:
    """Pads the axes after the first, and makes a batch of its own for each place within a block.

    Args:
        input: Shape [batch, *spatial, *rest].
        block_shape: The size of a block along each of the spatial axes, which follow the first
            axis. A single number stands for a square over two axes.
        paddings: How many zeros to add (before, after) along each spatial axis. The padded sizes
            must be multiples of the block's.
        name: A name for the operation.

    Returns:
        Shape [prod(block_shape) * batch, *(padded sizes / block_shape), *rest]. Along the first
        axis, the place within the block varies slowest.

    Examples:
        >>> tf.space_to_batch([[1, 2, 3]], [2], [[0, 1]]).numpy().tolist()
        [[1, 3], [2, 0]]
    """
    x = to_tensor(input)
    block, margins = _block_and_margins(x, block_shape, paddings)
    x, count = _to_blocks(add_margins(x, margins), block), len(block)
    stop = 2 * count + 1
    order = [*range(count + 1, stop), *range(count + 1), *range(stop, len(x.dims))]
    return flatten_axes(permute(x, order), 0, count + 1)


@op("input")
def batch_to_space(
    input: TensorLike,
    block_shape: IntLike | Sequence[IntLike],
    crops: Pairs,
    name: str | None = None,
) -> Tensor:
    """Interleaves parts of the batch into spatial blocks, and crops them. Undoes `space_to_batch`.

    Args:
        input: Shape [prod(block_shape) * batch, *spatial, *rest].
        block_shape: The size of a block along each of the spatial axes, which follow the first
            axis. A single number stands for a square over two axes.
        crops: How many elements to cut off (before, after) along each spatial axis of the result.
        name: A name for the operation.

    Returns:
        Shape [batch, *(spatial * block_shape - crops), *rest].

    Examples:
        >>> tf.batch_to_space([[1, 3], [2, 0]], [2], [[0, 1]]).numpy().tolist()
        [[1, 2, 3]]
    """
    x = to_tensor(input)
    block, margins = _block_and_margins(x, block_shape, crops)
    x, count = reshape(x, (*block, _divided(x.dims[0], math.prod(block)), *x.dims[1:])), len(block)
    stop = 2 * count + 1
    order = [*range(count, stop), *range(count), *range(stop, len(x.dims))]
    return cut_margins(_from_blocks(permute(x, order), count), margins)


def _images(input: TensorLike, block_size: int, data_format: str) -> tuple[Images, Tensor]:
    images, x = Images(2, data_format), to_tensor(input)
    if len(x.dims) != 4 or block_size < 2:
        raise ShapeError("expected a batch of images, and a block_size of at least 2")
    return images, images.channels_last(x)


@op("input")
def space_to_depth(
    input: TensorLike, block_size: int, data_format: str = "NHWC", name: str | None = None
) -> Tensor:
    """Makes one pixel of each square block, whose channels are those of the block row by row.

    Args:
        input: Images of shape [batch, height, width, channels], or as `data_format` says. The
            height and width must be multiples of `block_size`.
        block_size: The side of a block, at least 2.
        data_format: "NHWC" for channels last, or "NCHW" for channels before the spatial axes.
        name: A name for the operation.

    Returns:
        Images whose sides are `block_size` times shorter, with `block_size**2` times the channels.

    Examples:
        >>> tf.nn.space_to_depth([[[[1], [2]], [[3], [4]]]], 2).numpy().tolist()
        [[[[1, 2, 3, 4]]]]
    """
    images, x = _images(input, block_size, data_format)
    return images.restore(flatten_axes(_to_blocks(x, (block_size, block_size)), 3, 6))


@op("input")
def depth_to_space(
    input: TensorLike, block_size: int, data_format: str = "NHWC", name: str | None = None
) -> Tensor:
    """Spreads the channels of each pixel over a square block, row by row. Undoes `space_to_depth`.

    Args:
        input: Images of shape [batch, height, width, channels], or as `data_format` says. The
            number of channels must be a multiple of `block_size**2`.
        block_size: The side of a block, at least 2.
        data_format: "NHWC" for channels last, or "NCHW" for channels before the spatial axes.
        name: A name for the operation.

    Returns:
        Images whose sides are `block_size` times longer, with `block_size**2` times fewer channels.

    Examples:
        >>> tf.nn.depth_to_space([[[[1, 2, 3, 4]]]], 2).numpy().tolist()
        [[[[1], [2]], [[3], [4]]]]
    """
    images, x = _images(input, block_size, data_format)
    blocks = reshape(x, (*x.dims[:3], block_size, block_size, _divided(x.dims[3], block_size**2)))
    return images.restore(_from_blocks(blocks, 2))
