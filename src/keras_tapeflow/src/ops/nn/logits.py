"""Remembers the logits behind probabilities, so that a cross entropy can start from those.

A model that ends in a softmax then keeps its gradient where a probability rounds to 0 or 1, as it
does on TensorFlow.
"""

import inspect
from typing import NamedTuple

from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr

import tapeflow as tf
from tapeflow._src.dispatch.results import call_behind

_ATTRIBUTE = "_tapeflow_logits"


class _Source(NamedTuple):
    logits: tf.Tensor
    axis: int | None  # That of a softmax, or None for a sigmoid.


def remember_logits(probabilities: tf.Tensor, logits: tf.Tensor, axis: int | None) -> tf.Tensor:
    set_tensor_attr(probabilities, _ATTRIBUTE, _Source(logits, axis))
    return probabilities


def _traced_source(probabilities: tf.Tensor) -> _Source | None:
    """In a trace `tf.nn.softmax` and `tf.sigmoid` count too, and not only Keras's own."""
    if (call := call_behind(probabilities)) is None:
        return None
    function = tf.sigmoid if call.op == "sigmoid" else tf.nn.softmax
    given = inspect.signature(function).bind(*call.args, **call.kwargs).arguments
    logits, axis = next(iter(given.values())), given.get("axis")
    if not isinstance(logits, tf.Tensor) or not isinstance(axis, int | None):
        return None
    if function is tf.sigmoid:
        return _Source(logits, None)
    rank = len(probabilities.shape)
    return _Source(logits, (-1 if axis is None else axis) % rank)


def recall_logits(probabilities: tf.Tensor, axis: int | None) -> tf.Tensor | None:
    """The operand of the softmax along `axis`, or of the sigmoid, that gave the probabilities."""
    source = get_tensor_attr(probabilities, _ATTRIBUTE) or _traced_source(probabilities)
    return source.logits if source is not None and source.axis == axis else None
