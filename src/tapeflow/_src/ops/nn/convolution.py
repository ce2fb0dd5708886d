"""Convolutions, as contractions of sliding windows with a filter."""

from typing import Any

from tapeflow._src.dispatch.convert import to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import UNKNOWN, Dims, merge, merge_dims, to_dims, to_shape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.rearrange import cut_margins
from tapeflow._src.ops.math.arithmetic import named
from tapeflow._src.ops.nn.channels import Images
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.layout import flatten_axes, insert_axes, reshape
from tapeflow._src.primitives.windows import Window, overlap_add
from tapeflow._src.util.errors import ShapeError


def _operands(input: Any, filters: Any, count: Any, data_format: Any) -> tuple[Any, ...]:
    """The arrangement, the channels-last input and the filter, which by default sets `count`."""
    x, w = to_tensors(input, filters)
    images = Images(len(w.dims) - 2 if count is None else count, data_format)
    if len(w.dims) != images.count + 2 or 0 in w.dims[:-2]:
        raise ShapeError(f"the filter must have {images.count} spatial axes with taps, and 2 more")
    return images, images.channels_last(x), w


def _group_count(channels: Any, w: Tensor) -> Any:
    """How many groups of channels there are, each of which meets its own share of the filters."""
    depth, width = w.dims[-2:]
    if channels == depth or UNKNOWN in (channels, depth, width):
        return 1
    if not depth or not channels or channels % depth or width % (channels // depth):
        raise ShapeError(f"{channels} channels do not form groups for a filter of {list(w.dims)}")
    return channels // depth


def _grouped(x: Tensor, groups: int) -> Tensor:
    """Splits the last axis into groups, if there are several."""
    return x if groups == 1 else reshape(x, (*x.dims[:-1], groups, x.dims[-1] // groups))


def _merged(x: Tensor, window: Window) -> Tensor:
    """Makes one axis of the channels, which may be in groups."""
    return flatten_axes(x, window.stop, len(x.dims))


def _labels(window: Window, groups: int) -> tuple[list[Any], ...]:
    """The axes of the windows, the filter and the output."""
    places, group = list(range(window.stop)), ["group"] * (groups != 1)
    taps = [("tap", i) for i in range(len(window.sizes))]
    return [*places, *taps, *group, "in"], [*taps, "in", *group, "out"], [*places, *group, "out"]


def _correlate(
    count: Any, input: Any, filters: Any, strides: Any, padding: Any, form: Any, dilations: Any
) -> Tensor:
    images, x, w = _operands(input, filters, count, form)
    window, groups = images.window(x, w.dims[:-2], strides, dilations), _group_count(x.dims[-1], w)
    patches = images.windows(_grouped(x, groups), window, padding)
    y = contract(patches, _grouped(w, groups), *_labels(window, groups))
    return images.restore(_merged(y, window))  # type: ignore[no-any-return]


@op("input", "filters")
def convolution(
    input: Any,
    filters: Any,
    strides: Any = None,
    padding: Any = "VALID",
    data_format: Any = None,
    dilations: Any = None,
    name: Any = None,
) -> Tensor:
    """Correlates `input` with `filters` of shape [*window, in, out], in any number of dimensions.

    `strides` and `dilations` are one number, one for each spatial axis, or one for every axis.
    `padding` is "VALID" for none, "SAME" for ceil(size / stride) outputs, or a (before, after) pair
    for every axis. If the input has g times `in` channels, they form g groups, each with its own
    share of the `out` filters. There may be several batch axes.

    >>> tf.nn.convolution([[[1.0], [2.0], [4.0]]], [[[-1.0]], [[1.0]]]).numpy().tolist()
    [[[1.0], [2.0]]]
    """
    return _correlate(None, input, filters, strides, padding, data_format, dilations)


@op("input", "filters")
def conv1d(
    input: Any,
    filters: Any,
    stride: Any,
    padding: Any,
    data_format: Any = "NWC",
    dilations: Any = None,
    name: Any = None,
) -> Tensor:
    """A `convolution` of sequences, with filters of shape [width, in, out]."""
    return _correlate(1, input, filters, stride, padding, data_format, dilations)


def _fixed_rank(op_name: str, count: int, default_format: str, doc: str) -> Any:
    def function(
        input: Any,
        filters: Any,
        strides: Any,
        padding: Any,
        data_format: Any = default_format,
        dilations: Any = None,
        name: Any = None,
    ) -> Tensor:
        return _correlate(count, input, filters, strides, padding, data_format, dilations)

    return op("input", "filters")(named(function, op_name, doc))


conv2d = _fixed_rank(
    "conv2d",
    2,
    "NHWC",
    "A `convolution` of images, with filters of shape [height, width, in, out].",
)
conv3d = _fixed_rank(
    "conv3d",
    3,
    "NDHWC",
    "A `convolution` of volumes, with filters of shape [depth, height, width, in, out].",
)


@op("value", "filters")
def atrous_conv2d(value: Any, filters: Any, rate: Any, padding: Any, name: Any = None) -> Tensor:
    """A `conv2d` of stride 1, whose filter taps stand `rate` pixels apart."""
    return _correlate(2, value, filters, 1, padding, None, rate)


@op("input", "filter")
def depthwise_conv2d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    data_format: Any = None,
    dilations: Any = None,
    name: Any = None,
) -> Tensor:
    """Correlates each channel with its own m filters, of shape [height, width, channels, m].

    Channel c of the input gives the channels from c * m up to (c + 1) * m of the result.
    """
    images, x, w = _operands(input, filter, 2, data_format)
    merge(x.dims[-1], w.dims[2], "the channels of the input and the filter")
    one_per_group = insert_axes(flatten_axes(w, 2, 4), [2])
    return _correlate(2, input, one_per_group, strides, padding, data_format, dilations)


@op("input", "depthwise_filter", "pointwise_filter")
def separable_conv2d(
    input: Any,
    depthwise_filter: Any,
    pointwise_filter: Any,
    strides: Any,
    padding: Any,
    data_format: Any = None,
    dilations: Any = None,
    name: Any = None,
) -> Tensor:
    """A `depthwise_conv2d`, whose channels are then mixed by a filter of shape [1, 1, in, out]."""
    x, depthwise, pointwise = to_tensors(input, depthwise_filter, pointwise_filter)
    merge_dims(pointwise.dims, (1, 1, UNKNOWN, UNKNOWN))
    y = depthwise_conv2d(x, depthwise, strides, padding, data_format, dilations)
    return _correlate(2, y, pointwise, 1, "VALID", data_format, 1)


def _output_dims(images: Images, output_shape: Any, x: Tensor) -> Dims:
    """The channels-last form of `output_shape`, whose batch size may be -1."""
    batch, *rest = to_dims(output_shape) or (None,)
    if len(rest) != images.count + 1 or len(x.dims) != images.count + 2:
        raise ShapeError(f"the input and output_shape must have {images.count + 2} axes")
    rest = [*rest[1:], rest[0]] if images.first else rest
    return to_shape([x.dims[0] if batch == -1 else batch, *rest])


def _spread(
    count: Any,
    input: Any,
    filters: Any,
    output_shape: Any,
    strides: Any,
    padding: Any,
    form: Any,
    dilations: Any,
) -> Tensor:
    """The steps of `_correlate` in reverse, each replaced by its transpose."""
    images, x, w = _operands(input, filters, count, form)
    dims = _output_dims(images, output_shape, x)
    window, groups = images.window(x, w.dims[:-2], strides, dilations), _group_count(dims[-1], w)
    margins = images.margins(padding, dims, window)
    padded = tuple(n + before + after for n, (before, after) in zip(dims, margins, strict=True))
    merge_dims(x.dims, (dims[0], *window.counts(padded), w.dims[-1]))
    in_patches, in_filter, in_x = _labels(window, groups)
    patches = contract(_grouped(x, groups), _grouped(w, groups), in_x, in_filter, in_patches)
    patches = flatten_axes(patches, window.stop + images.count, len(patches.dims))
    y = cut_margins(overlap_add(patches, window, padded), margins)
    return images.restore(reshape(y, dims))  # type: ignore[no-any-return]


def _transposed(op_name: str, count: int | None, default_format: str | None, doc: str) -> Any:
    def function(
        input: Any,
        filters: Any,
        output_shape: Any,
        strides: Any,
        padding: Any = "SAME",
        data_format: Any = default_format,
        dilations: Any = None,
        name: Any = None,
    ) -> Tensor:
        return _spread(
            count, input, filters, output_shape, strides, padding, data_format, dilations
        )

    return op("input", "filters")(named(function, op_name, doc))


conv_transpose = _transposed(
    "conv_transpose",
    None,
    None,
    """The transpose of the `convolution` that takes `output_shape` to the shape of `input`.

    Each input element spreads a scaled copy of the filter, whose shape is [*window, out, in].

    >>> tf.nn.conv_transpose([[[1.0], [2.0]]], [[[1.0]], [[3.0]]], [1, 4, 1], 2).numpy().tolist()
    [[[1.0], [3.0], [2.0], [6.0]]]
    """,
)
conv1d_transpose = _transposed("conv1d_transpose", 1, "NWC", "A `conv_transpose` of sequences.")
conv2d_transpose = _transposed("conv2d_transpose", 2, "NHWC", "A `conv_transpose` of images.")
conv3d_transpose = _transposed("conv3d_transpose", 3, "NDHWC", "A `conv_transpose` of volumes.")
