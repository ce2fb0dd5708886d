"""Remembers the logits behind probabilities, so that a cross entropy can start from those.

A model that ends in a softmax then keeps its gradient where a probability rounds to 0 or 1, as it
does on TensorFlow.
"""

import inspect

import tapeflow as tf
from tapeflow._src.dispatch.results import NotedCall, call_behind, note_call


def remember_logits(probabilities: tf.Tensor, logits: tf.Tensor, axis: int | None) -> tf.Tensor:
    """Notes the call eagerly too. `axis` is that of a softmax, or None for a sigmoid."""
    op, args = ("sigmoid", (logits,)) if axis is None else ("softmax", (logits, axis))
    note_call(probabilities, NotedCall(op, args, {}))
    return probabilities


def recall_logits(probabilities: tf.Tensor, axis: int | None) -> tf.Tensor | None:
    """The operand of the softmax along `axis`, or of the sigmoid, that gave the probabilities."""
    op, function = ("sigmoid", tf.sigmoid) if axis is None else ("softmax", tf.nn.softmax)
    if (call := call_behind(probabilities)) is None or call.op != op:
        return None
    given = inspect.signature(function).bind(*call.args, **call.kwargs).arguments
    logits, along = next(iter(given.values())), given.get("axis")
    if not isinstance(logits, tf.Tensor) or not isinstance(along, int | None):
        return None
    same_axis = axis is None or (-1 if along is None else along) % len(probabilities.shape) == axis
    return logits if same_axis else None
