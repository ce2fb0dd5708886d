"""Convolutions, as contractions of sliding windows with a filter."""

from __future__ import annotations

from collections.abc import Hashable

from tapeflow._src.dispatch.aliases import ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import UNKNOWN, Dims, is_unknown, merge, merge_dims, to_dims, to_shape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.rearrange import cut_margins
from tapeflow._src.ops.nn.channels import Images, Padding, PerAxis
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.layout import flatten_axes, insert_axes, reshape
from tapeflow._src.primitives.windows import Window, overlap_add
from tapeflow._src.util.errors import ShapeError


def _operands(
    input: TensorLike, filters: TensorLike, count: int | None, data_format: str | None
) -> tuple[Images, Tensor, Tensor]:
    """The arrangement, the channels-last input and the filter, which by default sets `count`."""
    x, w = to_tensors(input, filters)
    images = Images(len(w.dims) - 2 if count is None else count, data_format)
    if len(w.dims) != images.count + 2 or any(not is_unknown(n) and n == 0 for n in w.dims[:-2]):
        raise ShapeError(f"the filter must have {images.count} spatial axes with taps, and 2 more")
    return images, images.channels_last(x), w


def _group_count(channels: int, w: Tensor) -> int:
    """How many groups of channels there are, each of which meets its own group of filters."""
    depth, width = w.dims[-2:]
    if is_unknown(channels, depth) or channels == depth:
        return 1
    if (
        not depth
        or not channels
        or channels % depth
        or (not is_unknown(width) and width % (channels // depth))
    ):
        raise ShapeError(f"{channels} channels do not form groups for a filter of {list(w.dims)}")
    return channels // depth


def _grouped(x: Tensor, groups: int) -> Tensor:
    """Splits the last axis into groups, if there are several."""
    return x if groups == 1 else reshape(x, (*x.dims[:-1], groups, x.dims[-1] // groups))


def _merged(x: Tensor, window: Window) -> Tensor:
    """Makes one axis of the channels, which may be in groups."""
    return flatten_axes(x, window.stop, len(x.dims))


def _labels(window: Window, groups: int) -> tuple[list[Hashable], ...]:
    """The axes of the windows, the filter and the output."""
    places = range(window.stop)
    group = [] if groups == 1 else ["group"]
    taps = [("tap", i) for i in range(len(window.sizes))]
    return [*places, *taps, *group, "in"], [*taps, "in", *group, "out"], [*places, *group, "out"]


def _correlate(
    count: int | None,
    input: TensorLike,
    filters: TensorLike,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None,
    dilations: PerAxis | None,
) -> Tensor:
    images, x, w = _operands(input, filters, count, data_format)
    window, groups = images.window(x, w.dims[:-2], strides, dilations), _group_count(x.dims[-1], w)
    patches = images.windows(_grouped(x, groups), window, padding)
    y = contract(patches, _grouped(w, groups), *_labels(window, groups))
    return images.restore(_merged(y, window))


@op("input", "filters")
def convolution(
    input: TensorLike,
    filters: TensorLike,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    data_format: str | None = None,
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """Slides filters over `input` in any number of dimensions, and sums the products at each place.

    The filters are not flipped, and their rank decides the number of spatial axes. If the input has
    g times `in` channels, they form g groups, each of which meets `out / g` of the filters. Unlike
    in TensorFlow, strides and dilations may both exceed 1.

    Args:
        input: Shape [batch, *spatial, channels], or as `data_format` says. There may be several
            batch axes.
        filters: Shape [*window, in, out], in the dtype of `input`.
        strides: How far the window moves at each step: one number, one for each spatial axis, or
            one for every axis in the order of `data_format`, with 1 for the batch and the channels.
            The default is 1.
        padding: "VALID" for none, or "SAME" for the zeros that give ceil(size / stride) outputs
            along each spatial axis, with the odd one at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: A format with the channels last, such as "NHWC", or before the spatial axes,
            such as "NCHW". None means last.
        dilations: How far apart the taps of the filter stand, in the same forms as a stride. The
            default is 1.
        name: A name for the operation.

    Returns:
        Shape [batch, *spatial, out], or as `data_format` says. With "VALID" padding, a spatial size
        n becomes (n - span) // stride + 1, where span is (window - 1) * dilation + 1.

    Examples:
        >>> tf.nn.convolution([[[1.0], [2.0], [4.0]]], [[[-1.0]], [[1.0]]]).numpy().tolist()
        [[[1.0], [2.0]]]
    """
    return _correlate(None, input, filters, strides, padding, data_format, dilations)


@op("input", "filters")
def conv1d(
    input: TensorLike,
    filters: TensorLike,
    stride: PerAxis | None,
    padding: Padding,
    data_format: str | None = "NWC",
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """Slides filters over a batch of sequences, and sums the products at each position.

    The filters are not flipped. If the input has g times `in` channels, they form g groups, each of
    which meets `out / g` of the filters.

    Args:
        input: Shape [batch, width, channels], or as `data_format` says. There may be several batch
            axes.
        filters: Shape [width, in, out], in the dtype of `input`.
        stride: How far the window moves at each step: a number, or a list with one for every axis
            in the order of `data_format`, with 1 for the batch and the channels.
        padding: "VALID" for none, or "SAME" for the zeros that give ceil(size / stride) outputs
            along each spatial axis, with the odd one at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NWC" for channels last, or "NCW" for channels before the spatial axes.
        dilations: How far apart the taps of the filter stand, in the same forms as a stride. The
            default is 1.
        name: A name for the operation.

    Returns:
        Shape [batch, width, out], or as `data_format` says. With "VALID" padding, a spatial size n
        becomes (n - span) // stride + 1, where span is (window - 1) * dilation + 1.

    Examples:
        >>> tf.nn.conv1d(tf.ones([8, 10, 3]), tf.ones([4, 3, 16]), 2, "VALID").shape
        TensorShape([8, 4, 16])
    """
    return _correlate(1, input, filters, stride, padding, data_format, dilations)


@op("input", "filters")
def conv2d(
    input: TensorLike,
    filters: TensorLike,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = "NHWC",
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """Slides filters over a batch of images, and sums the products at each position.

    The filters are not flipped. If the input has g times `in` channels, they form g groups, each of
    which meets `out / g` of the filters.

    Args:
        input: Shape [batch, height, width, channels], or as `data_format` says. There may be
            several batch axes.
        filters: Shape [height, width, in, out], in the dtype of `input`.
        strides: How far the window moves at each step: one number, one for each spatial axis, or
            one for every axis in the order of `data_format`, with 1 for the batch and the channels.
        padding: "VALID" for none, or "SAME" for the zeros that give ceil(size / stride) outputs
            along each spatial axis, with the odd one at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NHWC" for channels last, or "NCHW" for channels before the spatial axes.
        dilations: How far apart the taps of the filter stand, in the same forms as a stride. The
            default is 1.
        name: A name for the operation.

    Returns:
        Shape [batch, height, width, out], or as `data_format` says. With "VALID" padding, a spatial
        size n becomes (n - span) // stride + 1, where span is (window - 1) * dilation + 1.

    Examples:
        >>> images, filters = tf.ones([8, 28, 28, 3]), tf.ones([5, 5, 3, 16])
        >>> tf.nn.conv2d(images, filters, strides=1, padding="VALID").shape
        TensorShape([8, 24, 24, 16])
        >>> tf.nn.conv2d(images, filters, strides=2, padding="SAME").shape
        TensorShape([8, 14, 14, 16])
        >>> tf.nn.conv2d(images, filters, 1, [[0, 0], [1, 1], [0, 0], [0, 0]]).shape
        TensorShape([8, 26, 24, 16])
    """
    return _correlate(2, input, filters, strides, padding, data_format, dilations)


@op("input", "filters")
def conv3d(
    input: TensorLike,
    filters: TensorLike,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = "NDHWC",
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """Slides filters over a batch of volumes, and sums the products at each position.

    The filters are not flipped. If the input has g times `in` channels, they form g groups, each of
    which meets `out / g` of the filters.

    Args:
        input: Shape [batch, depth, height, width, channels], or as `data_format` says. There may be
            several batch axes.
        filters: Shape [depth, height, width, in, out], in the dtype of `input`.
        strides: How far the window moves at each step: one number, one for each spatial axis, or
            one for every axis in the order of `data_format`, with 1 for the batch and the channels.
        padding: "VALID" for none, or "SAME" for the zeros that give ceil(size / stride) outputs
            along each spatial axis, with the odd one at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NDHWC" for channels last, or "NCDHW" for channels before the spatial axes.
        dilations: How far apart the taps of the filter stand, in the same forms as a stride. The
            default is 1.
        name: A name for the operation.

    Returns:
        Shape [batch, depth, height, width, out], or as `data_format` says. With "VALID" padding, a
        spatial size n becomes (n - span) // stride + 1, where span is (window - 1) * dilation + 1.
    """
    return _correlate(3, input, filters, strides, padding, data_format, dilations)


@op("value", "filters")
def atrous_conv2d(
    value: TensorLike, filters: TensorLike, rate: PerAxis, padding: Padding, name: str | None = None
) -> Tensor:
    """A `conv2d` of stride 1, whose filter taps stand `rate` pixels apart.

    Args:
        value: Images of shape [batch, height, width, channels].
        filters: Shape [height, width, in, out], in the dtype of `value`.
        rate: The dilation: one number, or one for each spatial axis. With 1 it is a plain `conv2d`.
        padding: "VALID" for none, "SAME" to keep the height and width, or a (before, after) pair
            for each of the four axes.
        name: A name for the operation.

    Returns:
        Images of shape [batch, height, width, out]. With "VALID" padding, a size n becomes n -
        (window - 1) * rate.
    """
    return _correlate(2, value, filters, 1, padding, None, rate)


@op("input", "filter")
def depthwise_conv2d(
    input: TensorLike,
    filter: TensorLike,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = None,
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """Convolves each channel of a batch of images with m filters of its own.

    Args:
        input: Shape [batch, height, width, channels], or as `data_format` says.
        filter: Shape [height, width, channels, m], in the dtype of `input`.
        strides: How far the window moves at each step: one number, one for each spatial axis, or
            one for every axis in the order of `data_format`, with 1 for the batch and the channels.
        padding: "VALID" for none, or "SAME" for the zeros that give ceil(size / stride) outputs
            along each spatial axis, with the odd one at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NHWC" or None for channels last, or "NCHW" for channels before the spatial
            axes.
        dilations: How far apart the taps of the filter stand, in the same forms as a stride. The
            default is 1.
        name: A name for the operation.

    Returns:
        Images of `channels * m` channels, with the sizes that `conv2d` gives. Channel c of the
        input gives the channels from c * m up to (c + 1) * m.

    Examples:
        >>> tf.nn.depthwise_conv2d(tf.ones([1, 8, 8, 3]), tf.ones([3, 3, 3, 2]), 1, "SAME").shape
        TensorShape([1, 8, 8, 6])
    """
    images, x, w = _operands(input, filter, 2, data_format)
    merge(x.dims[-1], w.dims[2], "the channels of the input and the filter")
    one_per_group = insert_axes(flatten_axes(w, 2, 4), [2])
    return _correlate(2, input, one_per_group, strides, padding, data_format, dilations)


@op("input", "depthwise_filter", "pointwise_filter")
def separable_conv2d(
    input: TensorLike,
    depthwise_filter: TensorLike,
    pointwise_filter: TensorLike,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = None,
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """A `depthwise_conv2d`, whose channels a 1 by 1 convolution then mixes.

    The strides, padding and dilations are those of the depthwise step.

    Args:
        input: Shape [batch, height, width, channels], or as `data_format` says.
        depthwise_filter: Shape [height, width, channels, m].
        pointwise_filter: Shape [1, 1, channels * m, out].
        strides: How far the window moves at each step: one number, one for each spatial axis, or
            one for every axis in the order of `data_format`, with 1 for the batch and the channels.
        padding: "VALID" for none, or "SAME" for the zeros that give ceil(size / stride) outputs
            along each spatial axis, with the odd one at the end. Or a (before, after) pair for
            every axis in the order of `data_format`, with (0, 0) for the batch and the channels.
        data_format: "NHWC" or None for channels last, or "NCHW" for channels before the spatial
            axes.
        dilations: How far apart the taps of the filter stand, in the same forms as a stride. The
            default is 1.
        name: A name for the operation.

    Returns:
        Images of `out` channels, with the sizes that `conv2d` gives.
    """
    x, depthwise, pointwise = to_tensors(input, depthwise_filter, pointwise_filter)
    merge_dims(pointwise.dims, (1, 1, UNKNOWN, UNKNOWN))
    y = depthwise_conv2d(x, depthwise, strides, padding, data_format, dilations)
    return _correlate(2, y, pointwise, 1, "VALID", data_format, 1)


def _output_dims(images: Images, output_shape: ShapeLike, x: Tensor) -> Dims:
    """The channels-last form of `output_shape`, whose batch size may be -1."""
    batch, *rest = to_dims(output_shape) or (None,)
    if len(rest) != images.count + 1 or len(x.dims) != images.count + 2:
        raise ShapeError(f"the input and output_shape must have {images.count + 2} axes")
    rest = [*rest[1:], rest[0]] if images.first else rest
    return to_shape([x.dims[0] if batch == -1 else batch, *rest])


def _spread(
    count: int | None,
    input: TensorLike,
    filters: TensorLike,
    output_shape: ShapeLike,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None,
    dilations: PerAxis | None,
) -> Tensor:
    """The steps of `_correlate` in reverse, each replaced by its transpose."""
    images, x, w = _operands(input, filters, count, data_format)
    dims = _output_dims(images, output_shape, x)
    window, groups = images.window(x, w.dims[:-2], strides, dilations), _group_count(dims[-1], w)
    margins = images.margins(padding, dims, window)
    padded = tuple(n + before + after for n, (before, after) in zip(dims, margins, strict=True))
    merge_dims(x.dims, (dims[0], *window.counts(padded), w.dims[-1]))
    in_patches, in_filter, in_x = _labels(window, groups)
    patches = contract(_grouped(x, groups), _grouped(w, groups), in_x, in_filter, in_patches)
    patches = flatten_axes(patches, window.stop + images.count, len(patches.dims))
    y = cut_margins(overlap_add(patches, window, padded), margins)
    return images.restore(reshape(y, dims))


@op("input", "filters", sizes=["output_shape"])
def conv_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: ShapeLike,
    strides: PerAxis | None,
    padding: Padding = "SAME",
    data_format: str | None = None,
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """The transpose of the `convolution` that takes `output_shape` to the shape of `input`.

    Each input element spreads a scaled copy of the filter, so strides above 1 upsample. It is the
    gradient of `convolution` in its input, not its inverse.

    Args:
        input: Shape [batch, *spatial, in], or as `data_format` says.
        filters: Shape [*window, out, in], in the dtype of `input`.
        output_shape: The shape of the result, in the order of `data_format`. Its batch size may be
            -1 for that of `input`. It is needed because strides map several sizes to one.
        strides: The strides of the forward convolution: one number, one for each spatial axis, or
            one for every axis, with 1 for the batch and the channels.
        padding: The padding of the forward convolution, which is cut off the result: "SAME",
            "VALID", or a (before, after) pair for every axis.
        data_format: A format with the channels last, such as "NHWC", or before the spatial axes,
            such as "NCHW". None means last.
        dilations: How far apart the taps of the filter stand, in the same forms as a stride. The
            default is 1.
        name: A name for the operation.

    Returns:
        A tensor of `output_shape`.

    Examples:
        >>> x, filters = [[[1.0], [2.0]]], [[[1.0]], [[3.0]]]
        >>> tf.nn.conv_transpose(x, filters, [1, 4, 1], 2).numpy().tolist()
        [[[1.0], [3.0], [2.0], [6.0]]]
    """
    return _spread(None, input, filters, output_shape, strides, padding, data_format, dilations)


@op("input", "filters", sizes=["output_shape"])
def conv1d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: ShapeLike,
    strides: PerAxis | None,
    padding: Padding = "SAME",
    data_format: str | None = "NWC",
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """The transpose of the `conv1d` that takes `output_shape` to the shape of `input`.

    Each input element spreads a scaled copy of the filter, so strides above 1 upsample the
    sequences. It is the gradient of `conv1d` in its input, not its inverse.

    Args:
        input: Shape [batch, width, in], or as `data_format` says.
        filters: Shape [width, out, in], in the dtype of `input`.
        output_shape: The shape of the result, in the order of `data_format`. Its batch size may be
            -1 for that of `input`. It is needed because strides map several sizes to one.
        strides: The strides of the forward convolution: one number, one for each spatial axis, or
            one for every axis, with 1 for the batch and the channels.
        padding: The padding of the forward convolution, which is cut off the result: "SAME",
            "VALID", or a (before, after) pair for every axis.
        data_format: "NWC" for channels last, or "NCW" for channels before the spatial axes.
        dilations: How far apart the taps of the filter stand, in the same forms as a stride. The
            default is 1.
        name: A name for the operation.

    Returns:
        A tensor of `output_shape`.
    """
    return _spread(1, input, filters, output_shape, strides, padding, data_format, dilations)


@op("input", "filters", sizes=["output_shape"])
def conv2d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: ShapeLike,
    strides: PerAxis | None,
    padding: Padding = "SAME",
    data_format: str | None = "NHWC",
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """The transpose of the `conv2d` that takes `output_shape` to the shape of `input`.

    Each input element spreads a scaled copy of the filter, so strides above 1 upsample the images.
    It is the gradient of `conv2d` in its input, not its inverse.

    Args:
        input: Shape [batch, height, width, in], or as `data_format` says.
        filters: Shape [height, width, out, in], in the dtype of `input`.
        output_shape: The shape of the result, in the order of `data_format`. Its batch size may be
            -1 for that of `input`. It is needed because strides map several sizes to one.
        strides: The strides of the forward convolution: one number, one for each spatial axis, or
            one for every axis, with 1 for the batch and the channels.
        padding: The padding of the forward convolution, which is cut off the result: "SAME",
            "VALID", or a (before, after) pair for every axis.
        data_format: "NHWC" for channels last, or "NCHW" for channels before the spatial axes.
        dilations: How far apart the taps of the filter stand, in the same forms as a stride. The
            default is 1.
        name: A name for the operation.

    Returns:
        A tensor of `output_shape`.

    Examples:
        >>> x, filters = tf.ones([8, 7, 7, 16]), tf.ones([3, 3, 4, 16])
        >>> tf.nn.conv2d_transpose(x, filters, [8, 14, 14, 4], strides=2).shape
        TensorShape([8, 14, 14, 4])
    """
    return _spread(2, input, filters, output_shape, strides, padding, data_format, dilations)


@op("input", "filters", sizes=["output_shape"])
def conv3d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: ShapeLike,
    strides: PerAxis | None,
    padding: Padding = "SAME",
    data_format: str | None = "NDHWC",
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Tensor:
    """The transpose of the `conv3d` that takes `output_shape` to the shape of `input`.

    Each input element spreads a scaled copy of the filter, so strides above 1 upsample the volumes.
    It is the gradient of `conv3d` in its input, not its inverse.

    Args:
        input: Shape [batch, depth, height, width, in], or as `data_format` says.
        filters: Shape [depth, height, width, out, in], in the dtype of `input`.
        output_shape: The shape of the result, in the order of `data_format`. Its batch size may be
            -1 for that of `input`. It is needed because strides map several sizes to one.
        strides: The strides of the forward convolution: one number, one for each spatial axis, or
            one for every axis, with 1 for the batch and the channels.
        padding: The padding of the forward convolution, which is cut off the result: "SAME",
            "VALID", or a (before, after) pair for every axis.
        data_format: "NDHWC" for channels last, or "NCDHW" for channels before the spatial axes.
        dilations: How far apart the taps of the filter stand, in the same forms as a stride. The
            default is 1.
        name: A name for the operation.

    Returns:
        A tensor of `output_shape`.
    """
    return _spread(3, input, filters, output_shape, strides, padding, data_format, dilations)
