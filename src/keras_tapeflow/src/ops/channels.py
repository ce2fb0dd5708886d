"""Keras's two data formats. Ops work with the channels last, and the compiler drops the moves."""

from keras.src.backend.common.standardization import standardize_data_format

import tapeflow as tf
from keras_tapeflow.src.ops.shapes import move_axes


def is_channels_first(data_format: str | None) -> bool:
    return standardize_data_format(data_format) == "channels_first"


def to_channels_last(batch: tf.Tensor, data_format: str | None) -> tf.Tensor:
    return move_axes(batch, 1, -1) if is_channels_first(data_format) else batch


def from_channels_last(batch: tf.Tensor, data_format: str | None) -> tf.Tensor:
    return move_axes(batch, -1, 1) if is_channels_first(data_format) else batch
