"""Conversions between color spaces."""

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.image.batches import on_batch
from keras_tapeflow.src.ops.promotion import operand, precise


def _grayscale(x: tf.Tensor) -> tf.Tensor:
    if x.shape[-1] == 1:
        return x
    if x.shape[-1] not in (3, None):
        raise ValueError(
            "Invalid channel size: expected 3 (RGB) or 1 (Grayscale). "
            f"Received: {x.shape[-1]} channels"
        )
    return tf.cast(tf.image.rgb_to_grayscale(operand(x, precise)), x.dtype)


def _float_colors(x: tf.Tensor) -> tf.Tensor:
    if not x.dtype.is_floating:
        raise ValueError(f"Invalid images dtype: expected float dtype. Received: {x.dtype.name}")
    if x.shape[-1] not in (3, None):
        raise ValueError(
            f"Input images must have 3 channels, but received images with {x.shape[-1]} channels."
        )
    return x


def rgb_to_grayscale(images: TensorLike, data_format: str | None = None) -> tf.Tensor:
    return on_batch(_grayscale, images, data_format)


def rgb_to_hsv(images: TensorLike, data_format: str | None = None) -> tf.Tensor:
    return on_batch(lambda x: tf.image.rgb_to_hsv(_float_colors(x)), images, data_format)


def hsv_to_rgb(images: TensorLike, data_format: str | None = None) -> tf.Tensor:
    return on_batch(lambda x: tf.image.hsv_to_rgb(_float_colors(x)), images, data_format)
