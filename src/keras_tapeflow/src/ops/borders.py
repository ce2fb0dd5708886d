"""Where an index past the end of an axis lands, for padding and for sampling images."""

import tapeflow as tf
from keras_tapeflow.src.ops.shapes import Size, larger


def clamp(indices: tf.Tensor, size: Size) -> tf.Tensor:
    """Repeats the edge: a a | a b c | c c."""
    return tf.clip_by_value(indices, 0, size - 1)


def wrap(indices: tf.Tensor, size: Size) -> tf.Tensor:
    """Starts over: b c | a b c | a b."""
    return indices % size


def mirror_at_edge(indices: tf.Tensor, size: Size) -> tf.Tensor:
    """Mirrors, and repeats the edge: b a | a b c | c b."""
    phase = indices % (2 * size)
    return tf.minimum(phase, 2 * size - 1 - phase)


def mirror_at_center(indices: tf.Tensor, size: Size) -> tf.Tensor:
    """Mirrors about the middle of the edge: c b | a b c | b a."""
    period = larger(2 * size - 2, 1)
    phase = indices % period
    return tf.minimum(phase, period - phase)
