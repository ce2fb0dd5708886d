"""Remembers the logits behind probabilities, so that a cross entropy can start from those.

A model that ends in a softmax then keeps its gradient where a probability rounds to 0 or 1.
TensorFlow does so even where the head does not suit the loss, and programs have come to rely on it.
"""

import inspect
import warnings
from typing import NamedTuple

import tapeflow as tf
from tapeflow._src.dispatch.results import NotedCall, call_behind, note_call


class _Head(NamedTuple):
    logits: tf.Tensor
    axis: int | None  # Of a softmax. None stands for a sigmoid, here and below.


def remember_logits(probabilities: tf.Tensor, logits: tf.Tensor, axis: int | None) -> tf.Tensor:
    """Notes the call eagerly too, where ops note none."""
    note_call(probabilities, NotedCall("activation", _Head(logits, axis), {}))
    return probabilities


def logits_for_loss(output: tf.Tensor, from_logits: bool, axis: int | None) -> tf.Tensor | None:
    """What a cross entropy along `axis` starts from, or None if there are only probabilities."""
    if (head := _head_behind(output, axis)) is None:
        return output if from_logits else None
    if from_logits or head.axis != axis:
        wanted = "logits (`from_logits=True`)" if from_logits else f"the result of {_named(axis)}"
        warnings.warn(
            f"a crossentropy expects {wanted}, but got the result of {_named(head.axis)}. As on"
            " TensorFlow, it starts from the logits before that activation. Was this intended?",
            stacklevel=2,
        )
    return head.logits


def _head_behind(output: tf.Tensor, axis: int | None) -> _Head | None:
    """Any activation of Keras's, or an op of ours if it is the one that the loss expects."""
    if (call := call_behind(output)) is None:
        return None
    if isinstance(call.args, _Head):
        return call.args
    op, function = ("sigmoid", tf.sigmoid) if axis is None else ("softmax", tf.nn.softmax)
    if call.op != op:
        return None
    given = inspect.signature(function).bind(*call.args, **call.kwargs).arguments
    logits, along = next(iter(given.values())), given.get("axis")
    if not isinstance(logits, tf.Tensor) or not isinstance(along, int | None):
        return None
    same_axis = axis is None or (-1 if along is None else along) % len(output.shape) == axis
    return _Head(logits, axis) if same_axis else None


def _named(axis: int | None) -> str:
    return "a sigmoid" if axis is None else f"a softmax along axis {axis}"
