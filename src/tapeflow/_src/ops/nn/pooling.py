"""Pooling, as reductions of sliding windows."""

from __future__ import annotations

import math
from collections.abc import Callable

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import Dims, to_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.factories import of_kind, widen
from tapeflow._src.ops.nn.channels import Images, Padding, PerAxis
from tapeflow._src.primitives.arithmetic import div
from tapeflow._src.primitives.elementwise import FLOATS, REALS, cast
from tapeflow._src.primitives.layout import full, insert_axes, reshape
from tapeflow._src.primitives.reductions import reduce_first_max, reduce_sum
from tapeflow._src.primitives.windows import Window
from tapeflow._src.util.errors import ShapeError

Reduce = Callable[[Images, Tensor, Window, Padding], Tensor]


def _taps(window: Window) -> range:
    return range(window.stop, window.stop + len(window.sizes))


def _largest(images: Images, x: Tensor, window: Window, padding: Padding) -> Tensor:
    lowest = reduce_first_max.neutral(of_kind(x, REALS).dtype)
    return reduce_first_max(images.windows(x, window, padding, lowest), _taps(window))


def _average(images: Images, x: Tensor, window: Window, padding: Padding) -> Tensor:
    def sums(values: Tensor) -> Tensor:
        return reduce_sum(images.windows(values, window, padding), _taps(window))

    wide = widen(of_kind(x, FLOATS))
    if isinstance(padding, str) and padding == "VALID":
        return cast(div(sums(wide), math.prod(window.sizes)), x.dtype)
    # The padding does not count, so windows at the edge have fewer elements.
    one_image = (*[1] * window.axis, *x.dims[window.axis : window.stop], 1)
    return cast(div(sums(wide), sums(full(one_image, 1, wide.dtype))), x.dtype)


def _pool(
    reduce: Reduce,
    images: Images,
    x: Tensor,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    dilations: PerAxis | None,
) -> Tensor:
    x = images.channels_last(x)
    window = images.window(x, images.per_axis(ksize, "the window"), strides, dilations)
    return images.restore(reduce(images, x, window, padding))


def _across_channels(
    reduce: Reduce, x: Tensor, sizes: Dims, steps: Dims, padding: Padding
) -> Tensor:
    """Pools with the channels as one more spatial axis."""
    rank = len(x.dims)
    images, spaced = Images(rank - 1, None), insert_axes(x, [rank])
    y = _pool(reduce, images, spaced, (*sizes, 1), (*steps, 1), padding, None)
    return reshape(y, y.dims[:-1])


def _plain_pool(
    reduce: Reduce,
    count: int | None,
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None,
) -> Tensor:
    """Pools without dilation over `count` spatial axes, or for None over all that there are."""
    x = to_tensor(input)
    images = Images(count or len(x.dims) - 2, data_format)
    sizes, steps = to_dims(ksize), to_dims(1 if strides is None else strides)
    if len(sizes) == len(steps) == len(x.dims) and sizes[1 if images.first else -1] != 1:
        return _across_channels(reduce, x, sizes, steps, padding)
    return _pool(reduce, images, x, ksize, strides, padding, None)


@op("input")
def max_pool(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns the maximum of each window, in any number of spatial dimensions.

    Padding never wins over an element. Of tied elements, the first takes the whole gradient.

    Args:
        input: Real numbers of shape [batch, *spatial, channels], or as `data_format` says.
        ksize: The size of the window: one number, one for each spatial axis, or one for every axis
            in the order of `data_format`. If both it and `strides` list every axis, the window may
            span channels too.
        strides: How far the window moves at each step, in the same forms as its size. None means 1.
        padding: "VALID" for none, or "SAME" for the padding that gives ceil(size / stride) outputs
            along each spatial axis, with the odd element at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: A format with the channels last, such as "NHWC", or before the spatial axes,
            such as "NCHW". None means last.
        name: A name for the operation.

    Returns:
        A tensor with the dtype and format of `input`. With "VALID" padding, a spatial size n
        becomes (n - ksize) // stride + 1.

    Examples:
        >>> tf.nn.max_pool([[[1.0], [5.0], [2.0]]], 2, 2, "SAME").numpy().tolist()
        [[[5.0], [2.0]]]
    """
    return _plain_pool(_largest, None, input, ksize, strides, padding, data_format)


@op("input")
def max_pool1d(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = "NWC",
    name: str | None = None,
) -> Tensor:
    """Returns the maximum of each window of a batch of sequences.

    Padding never wins over an element. Of tied elements, the first takes the whole gradient.

    Args:
        input: Real numbers of shape [batch, width, channels], or as `data_format` says.
        ksize: The size of the window: one number, one for each spatial axis, or one for every axis
            in the order of `data_format`. If both it and `strides` list every axis, the window may
            span channels too.
        strides: How far the window moves at each step, in the same forms as its size. None means 1.
        padding: "VALID" for none, or "SAME" for the padding that gives ceil(size / stride) outputs
            along each spatial axis, with the odd element at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NWC" for channels last, or "NCW" for channels before the spatial axes.
        name: A name for the operation.

    Returns:
        A tensor with the dtype and format of `input`. With "VALID" padding, a spatial size n
        becomes (n - ksize) // stride + 1.
    """
    return _plain_pool(_largest, 1, input, ksize, strides, padding, data_format)


@op("input")
def max_pool2d(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = "NHWC",
    name: str | None = None,
) -> Tensor:
    """Returns the maximum of each window of a batch of images.

    Padding never wins over an element. Of tied elements, the first takes the whole gradient.

    Args:
        input: Real numbers of shape [batch, height, width, channels], or as `data_format` says.
        ksize: The size of the window: one number, one for each spatial axis, or one for every axis
            in the order of `data_format`. If both it and `strides` list every axis, the window may
            span channels too.
        strides: How far the window moves at each step, in the same forms as its size. None means 1.
        padding: "VALID" for none, or "SAME" for the padding that gives ceil(size / stride) outputs
            along each spatial axis, with the odd element at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NHWC" for channels last, or "NCHW" for channels before the spatial axes.
        name: A name for the operation.

    Returns:
        A tensor with the dtype and format of `input`. With "VALID" padding, a spatial size n
        becomes (n - ksize) // stride + 1.

    Examples:
        >>> tf.nn.max_pool2d(tf.ones([8, 28, 28, 3]), ksize=2, strides=2, padding="VALID").shape
        TensorShape([8, 14, 14, 3])
    """
    return _plain_pool(_largest, 2, input, ksize, strides, padding, data_format)


@op("input")
def max_pool3d(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = "NDHWC",
    name: str | None = None,
) -> Tensor:
    """Returns the maximum of each window of a batch of volumes.

    Padding never wins over an element. Of tied elements, the first takes the whole gradient.

    Args:
        input: Real numbers of shape [batch, depth, height, width, channels], or as `data_format`
            says.
        ksize: The size of the window: one number, one for each spatial axis, or one for every axis
            in the order of `data_format`. If both it and `strides` list every axis, the window may
            span channels too.
        strides: How far the window moves at each step, in the same forms as its size. None means 1.
        padding: "VALID" for none, or "SAME" for the padding that gives ceil(size / stride) outputs
            along each spatial axis, with the odd element at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NDHWC" for channels last, or "NCDHW" for channels before the spatial axes.
        name: A name for the operation.

    Returns:
        A tensor with the dtype and format of `input`. With "VALID" padding, a spatial size n
        becomes (n - ksize) // stride + 1.
    """
    return _plain_pool(_largest, 3, input, ksize, strides, padding, data_format)


@op("input")
def avg_pool(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns the mean of each window, in any number of spatial dimensions.

    Padding does not count toward a mean, so windows at the edge average fewer elements.

    Args:
        input: Floats of shape [batch, *spatial, channels], or as `data_format` says.
        ksize: The size of the window: one number, one for each spatial axis, or one for every axis
            in the order of `data_format`. If both it and `strides` list every axis, the window may
            span channels too.
        strides: How far the window moves at each step, in the same forms as its size. None means 1.
        padding: "VALID" for none, or "SAME" for the padding that gives ceil(size / stride) outputs
            along each spatial axis, with the odd element at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: A format with the channels last, such as "NHWC", or before the spatial axes,
            such as "NCHW". None means last.
        name: A name for the operation.

    Returns:
        A tensor with the dtype and format of `input`. With "VALID" padding, a spatial size n
        becomes (n - ksize) // stride + 1.

    Examples:
        >>> tf.nn.avg_pool([[[1.0], [5.0], [2.0]]], 2, 2, "SAME").numpy().tolist()
        [[[3.0], [2.0]]]
    """
    return _plain_pool(_average, None, input, ksize, strides, padding, data_format)


@op("input")
def avg_pool1d(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = "NWC",
    name: str | None = None,
) -> Tensor:
    """Returns the mean of each window of a batch of sequences.

    Padding does not count toward a mean, so windows at the edge average fewer elements.

    Args:
        input: Floats of shape [batch, width, channels], or as `data_format` says.
        ksize: The size of the window: one number, one for each spatial axis, or one for every axis
            in the order of `data_format`. If both it and `strides` list every axis, the window may
            span channels too.
        strides: How far the window moves at each step, in the same forms as its size. None means 1.
        padding: "VALID" for none, or "SAME" for the padding that gives ceil(size / stride) outputs
            along each spatial axis, with the odd element at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NWC" for channels last, or "NCW" for channels before the spatial axes.
        name: A name for the operation.

    Returns:
        A tensor with the dtype and format of `input`. With "VALID" padding, a spatial size n
        becomes (n - ksize) // stride + 1.
    """
    return _plain_pool(_average, 1, input, ksize, strides, padding, data_format)


@op("input")
def avg_pool2d(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = "NHWC",
    name: str | None = None,
) -> Tensor:
    """Returns the mean of each window of a batch of images.

    Padding does not count toward a mean, so windows at the edge average fewer elements.

    Args:
        input: Floats of shape [batch, height, width, channels], or as `data_format` says.
        ksize: The size of the window: one number, one for each spatial axis, or one for every axis
            in the order of `data_format`. If both it and `strides` list every axis, the window may
            span channels too.
        strides: How far the window moves at each step, in the same forms as its size. None means 1.
        padding: "VALID" for none, or "SAME" for the padding that gives ceil(size / stride) outputs
            along each spatial axis, with the odd element at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NHWC" for channels last, or "NCHW" for channels before the spatial axes.
        name: A name for the operation.

    Returns:
        A tensor with the dtype and format of `input`. With "VALID" padding, a spatial size n
        becomes (n - ksize) // stride + 1.

    Examples:
        >>> tf.nn.avg_pool2d(tf.ones([8, 28, 28, 3]), ksize=2, strides=2, padding="VALID").shape
        TensorShape([8, 14, 14, 3])
    """
    return _plain_pool(_average, 2, input, ksize, strides, padding, data_format)


@op("input")
def avg_pool3d(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = "NDHWC",
    name: str | None = None,
) -> Tensor:
    """Returns the mean of each window of a batch of volumes.

    Padding does not count toward a mean, so windows at the edge average fewer elements.

    Args:
        input: Floats of shape [batch, depth, height, width, channels], or as `data_format` says.
        ksize: The size of the window: one number, one for each spatial axis, or one for every axis
            in the order of `data_format`. If both it and `strides` list every axis, the window may
            span channels too.
        strides: How far the window moves at each step, in the same forms as its size. None means 1.
        padding: "VALID" for none, or "SAME" for the padding that gives ceil(size / stride) outputs
            along each spatial axis, with the odd element at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NDHWC" for channels last, or "NCDHW" for channels before the spatial axes.
        name: A name for the operation.

    Returns:
        A tensor with the dtype and format of `input`. With "VALID" padding, a spatial size n
        becomes (n - ksize) // stride + 1.
    """
    return _plain_pool(_average, 3, input, ksize, strides, padding, data_format)


@op("input")
def pool(
    input: TensorLike,
    window_shape: PerAxis,
    pooling_type: str,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    data_format: str | None = None,
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns the maximum or the mean of each window, which may be dilated.

    Padding and ties are treated as in `max_pool` and `avg_pool`.

    Args:
        input: Shape [batch, *spatial, channels], or as `data_format` says.
        window_shape: The size of the window along each spatial axis.
        pooling_type: "MAX" or "AVG".
        strides: How far the window moves at each step: one number, or one for each spatial axis.
            The default is 1.
        padding: "VALID" for none, or "SAME" for the padding that gives ceil(size / stride) outputs
            along each spatial axis, with the odd element at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: A format with the channels last, such as "NHWC", or before the spatial axes,
            such as "NCHW". None means last.
        dilations: How far apart the elements of a window stand, in the same forms as `strides`. The
            default is 1.
        name: A name for the operation.

    Returns:
        A tensor with the dtype and format of `input`. With "VALID" padding, a spatial size n
        becomes (n - span) // stride + 1, where span is (window - 1) * dilation + 1.

    Examples:
        >>> tf.nn.pool([[[1.0], [9.0], [3.0]]], [2], "AVG", dilations=[2]).numpy().tolist()
        [[[2.0]]]
    """
    if pooling_type not in ("MAX", "AVG"):
        raise ShapeError(f'pooling_type must be "MAX" or "AVG", not {pooling_type!r}')
    reduce = _largest if pooling_type == "MAX" else _average
    images = Images(len(to_dims(window_shape)), data_format)
    return _pool(reduce, images, to_tensor(input), window_shape, strides, padding, dilations)
