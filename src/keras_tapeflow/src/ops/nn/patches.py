"""Moving patches of images into the channels, and back."""

from collections.abc import Sequence

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.channels import from_channels_last, to_channels_last
from keras_tapeflow.src.ops.promotion import operand
from keras_tapeflow.src.ops.shapes import Size, merge_last, move_axes, per_axis, size_of, sizes_of

_Pair = int | Sequence[int]


def _patch_pixels(
    height: Size, width: Size, kernel_size: _Pair, dilation: _Pair, stride: _Pair
) -> tf.Tensor:
    """The flat index of the pixel under each tap of each patch, as a [taps, patches] matrix."""
    options = (per_axis(option, 2) for option in (kernel_size, dilation, stride))
    rows, columns = (
        tf.range(taps)[:, None] * gap + tf.range(0, size - (taps - 1) * gap, step)
        for size, taps, gap, step in zip((height, width), *options, strict=True)
    )
    pixels = rows[:, None, :, None] * width + columns[None, :, None, :]
    return tf.reshape(pixels, [size_of(rows, 0) * size_of(columns, 0), -1])


def unfold(
    x: TensorLike,
    kernel_size: _Pair,
    dilation: _Pair = 1,
    padding: _Pair = 0,
    stride: _Pair = 1,
) -> tf.Tensor:
    top, left = per_axis(padding, 2)
    x = tf.pad(operand(x), [[0, 0], [0, 0], [top, top], [left, left]])
    pixels = _patch_pixels(size_of(x, 2), size_of(x, 3), kernel_size, dilation, stride)
    patches = tf.gather(merge_last(x, [2, 3]), pixels, axis=2)
    batch, channels, taps, count = sizes_of(patches)
    return tf.reshape(patches, [batch, channels * taps, count])


def fold(
    x: TensorLike,
    output_size: _Pair,
    kernel_size: _Pair,
    dilation: _Pair = 1,
    padding: _Pair = 0,
    stride: _Pair = 1,
) -> tf.Tensor:
    x = operand(x)
    (rows, columns), (top, left) = per_axis(output_size, 2), per_axis(padding, 2)
    height, width = rows + 2 * top, columns + 2 * left
    pixels = _patch_pixels(height, width, kernel_size, dilation, stride)
    (batch, depth, count), taps = sizes_of(x), size_of(pixels, 0)
    patches = move_axes(tf.reshape(x, [batch, depth // taps, taps, count]), [2, 3], [0, 1])
    sums = move_axes(tf.math.unsorted_segment_sum(patches, pixels, height * width), 0, -1)
    images = tf.reshape(sums, [batch, depth // taps, height, width])
    return images[:, :, top : top + rows, left : left + columns]


def depth_to_space(x: TensorLike, block_size: int, data_format: str = "channels_last") -> tf.Tensor:
    x = to_channels_last(operand(x), data_format)
    return from_channels_last(tf.nn.depth_to_space(x, block_size), data_format)


def space_to_depth(x: TensorLike, block_size: int, data_format: str = "channels_last") -> tf.Tensor:
    x = to_channels_last(operand(x), data_format)
    return from_channels_last(tf.nn.space_to_depth(x, block_size), data_format)
