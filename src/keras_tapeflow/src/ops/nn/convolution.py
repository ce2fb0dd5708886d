"""Convolutions in any number of spatial dimensions."""

from collections.abc import Sequence

from keras.src.backend.common import backend_utils

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.channels import from_channels_last, to_channels_last
from keras_tapeflow.src.ops.promotion import promote
from keras_tapeflow.src.ops.shapes import Size, larger, per_axis, size_of, sizes_of, smaller


def _operands(
    inputs: TensorLike, kernel: TensorLike, data_format: str | None
) -> tuple[tf.Tensor, tf.Tensor]:
    x, w = promote(inputs, kernel)
    if len(x.shape) != len(w.shape):
        raise ValueError(
            "The inputs and the kernel of a convolution must have the same rank. "
            f"Received: inputs.shape={x.shape}, kernel.shape={w.shape}"
        )
    return to_channels_last(x, data_format), w


def _convolve(
    x: tf.Tensor,
    w: tf.Tensor,
    strides: int | Sequence[int],
    padding: str,
    dilation_rate: int | Sequence[int],
) -> tf.Tensor:
    count = len(w.shape) - 2
    strides, dilations = per_axis(strides, count), per_axis(dilation_rate, count)
    y = tf.nn.convolution(x, w, strides, padding.upper(), dilations=dilations)
    if 0 in y.shape[1:-1] and 0 not in x.shape:
        raise ValueError(
            "The convolution operation resulted in an empty output, since the kernel is larger "
            f"than the input. Received: inputs.shape={x.shape}, kernel.shape={w.shape}"
        )
    return y


def conv(
    inputs: TensorLike,
    kernel: TensorLike,
    strides: int | Sequence[int] = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: int | Sequence[int] = 1,
) -> tf.Tensor:
    x, w = _operands(inputs, kernel, data_format)
    return from_channels_last(_convolve(x, w, strides, padding, dilation_rate), data_format)


def depthwise_conv(
    inputs: TensorLike,
    kernel: TensorLike,
    strides: int | Sequence[int] = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: int | Sequence[int] = 1,
) -> tf.Tensor:
    x, w = _operands(inputs, kernel, data_format)
    backend_utils.check_conv_input_channels(x, w, "channels_last")
    # It is a convolution with a group for each channel.
    *window, channels, multiplier = sizes_of(w)
    w = tf.reshape(w, [*window, 1, channels * multiplier])
    return from_channels_last(_convolve(x, w, strides, padding, dilation_rate), data_format)


def separable_conv(
    inputs: TensorLike,
    depthwise_kernel: TensorLike,
    pointwise_kernel: TensorLike,
    strides: int | Sequence[int] = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: int | Sequence[int] = 1,
) -> tf.Tensor:
    x = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(x, pointwise_kernel, data_format=data_format)


def _overhang(span: Size, stride: int, padding: str, output_padding: int | None) -> Size:
    """By how much an uncropped transposed convolution is longer than the one that Keras wants."""
    if padding == "valid":
        return smaller(span - stride, 0) if output_padding is None else -output_padding
    if padding == "same":
        return span - stride if output_padding is None else span - span % 2 - output_padding
    raise ValueError(f'Argument `padding` must be "valid" or "same". Received: {padding!r}')


def conv_transpose(
    inputs: TensorLike,
    kernel: TensorLike,
    strides: int | Sequence[int] = 1,
    padding: str = "valid",
    output_padding: int | Sequence[int] | None = None,
    data_format: str | None = None,
    dilation_rate: int | Sequence[int] = 1,
) -> tf.Tensor:
    x, w = _operands(inputs, kernel, data_format)
    backend_utils.check_conv_transpose_input_channels(x, w, "channels_last")
    count = len(w.shape) - 2
    strides, dilations = per_axis(strides, count), per_axis(dilation_rate, count)
    extras = [None] * count if output_padding is None else per_axis(output_padding, count)
    sizes, crops, margins = [], [], []
    for axis, stride in enumerate(strides):
        span = (size_of(w, axis) - 1) * dilations[axis] + 1
        overhang = _overhang(span, stride, padding, extras[axis])
        crop = larger(overhang, 0)
        sizes.append((size_of(x, axis + 1) - 1) * stride + span - crop)
        crops.append([crop // 2, crop - crop // 2])
        margins.append([0, crop - overhang])
    shape = [size_of(x, 0), *sizes, size_of(w, -2)]
    y = tf.nn.conv_transpose(x, w, shape, strides, [[0, 0], *crops, [0, 0]], dilations=dilations)
    return from_channels_last(tf.pad(y, [[0, 0], *margins, [0, 0]]), data_format)
