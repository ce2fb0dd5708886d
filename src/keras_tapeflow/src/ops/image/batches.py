"""Lets an op that is written for batches with the channels last take any of Keras's images."""

from collections.abc import Callable

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.channels import is_channels_first, to_channels_last
from keras_tapeflow.src.ops.promotion import operand
from keras_tapeflow.src.ops.shapes import move_axes


def on_batch(
    compute: Callable[[tf.Tensor], tf.Tensor], images: TensorLike, data_format: str | None
) -> tf.Tensor:
    """Computes on [batch, height, width, channels], and lays the result out as `images` were."""
    x = operand(images)
    if len(x.shape) not in (3, 4):
        raise ValueError(
            "Invalid images rank: expected rank 3 (single image) or rank 4 (batch of images). "
            f"Received: images.shape={x.shape}"
        )
    single = len(x.shape) == 3
    result = compute(to_channels_last(x[None] if single else x, data_format))
    if is_channels_first(data_format):
        result = move_axes(result, 3, 1)
    return result[0] if single else result


def restore_dtype(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Casts computed pixels back. Integers take the nearest value that they have."""
    return tf.cast(values if dtype.is_floating else tf.round(values), dtype)
