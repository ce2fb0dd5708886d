"""Blurring, and finding edges."""

from collections.abc import Sequence

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.image.batches import on_batch, restore_dtype
from keras_tapeflow.src.ops.promotion import as_dtype, inexact, operand, precise
from keras_tapeflow.src.ops.shapes import Size, size_of


def blur(x: tf.Tensor, sizes: tf.Tensor, sigmas: tf.Tensor) -> tf.Tensor:
    """Blurs a batch down its columns and then along its rows, with zeros around it."""
    for axis in range(2):
        places = tf.cast(2 * tf.range(sizes[axis]) + 1 - sizes[axis], x.dtype) / 2
        taps = tf.nn.softmax(-tf.square(places / sigmas[axis]) / 2)
        taps = tf.expand_dims(taps[:, None, None], 1 - axis)
        x = tf.nn.depthwise_conv2d(x, tf.tile(taps, [1, 1, size_of(x, 3), 1]), 1, "SAME")
    return x


def gaussian_blur(
    images: TensorLike,
    kernel_size: Sequence[Size] | tf.Tensor = (3, 3),
    sigma: TensorLike = (1.0, 1.0),
    data_format: str | None = None,
) -> tf.Tensor:
    def compute(x: tf.Tensor) -> tf.Tensor:
        wide = operand(x, precise)
        sizes, sigmas = as_dtype(kernel_size, tf.int32), as_dtype(sigma, wide.dtype)
        return restore_dtype(blur(wide, sizes, sigmas), x.dtype)

    return on_batch(compute, images, data_format)


def sobel_edges(images: TensorLike, data_format: str | None = None) -> tf.Tensor:
    return on_batch(tf.image.sobel_edges, operand(images, inexact), data_format)
