"""Remembers the logits behind probabilities, so that a cross entropy can start from those.

A model that ends in a softmax then keeps its gradient where a probability rounds to 0 or 1, as it
does on TensorFlow.
"""

from typing import NamedTuple

from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr

import tapeflow as tf

_ATTRIBUTE = "_tapeflow_logits"


class _Source(NamedTuple):
    logits: tf.Tensor
    axis: int | None  # That of a softmax, or None for a sigmoid.


def remember_logits(probabilities: tf.Tensor, logits: tf.Tensor, axis: int | None) -> tf.Tensor:
    set_tensor_attr(probabilities, _ATTRIBUTE, _Source(logits, axis))
    return probabilities


def recall_logits(probabilities: tf.Tensor, axis: int | None) -> tf.Tensor | None:
    """The operand of the softmax along `axis`, or of the sigmoid, that gave the probabilities."""
    source = get_tensor_attr(probabilities, _ATTRIBUTE)
    return source.logits if source is not None and source.axis == axis else None
