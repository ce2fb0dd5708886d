"""Losses, in forms whose values and derivatives stay finite for any finite logits."""

import math
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import broadcast_dims, merge_dims, to_axis
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_indices
from tapeflow._src.ops.array.sorting import take_last
from tapeflow._src.ops.math.arithmetic import multiply_no_nan, widen
from tapeflow._src.ops.nn.activations import log_probabilities, shifted_logits, to_floats
from tapeflow._src.primitives.arithmetic import less, mul, neg, sub
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.layout import broadcast
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.transcendental import exp, log, softplus


@op("t")
def l2_loss(t: Any, name: Any = None) -> Tensor:
    """Returns half the sum of the squares."""
    x = to_floats(t)
    wide = widen(x)
    return cast(mul(reduce_sum(mul(wide, wide), range(len(x.dims))), 0.5), x.dtype)


@op("labels", "logits")
def softmax_cross_entropy_with_logits(
    labels: Any, logits: Any, axis: Any = -1, name: Any = None
) -> Tensor:
    """Returns -sum(labels * log_softmax(logits)) over `axis`.

    A class whose label is 0 adds nothing, even if its logit is -inf.
    """
    x = to_floats(logits)
    weights = to_tensor(labels, hint=x.dtype)
    dims = broadcast_dims(x.dims, weights.dims)
    axis = to_axis(axis, len(dims))
    surprise = neg(log_probabilities(broadcast(x, dims), axis))
    return cast(
        reduce_sum(multiply_no_nan(surprise, cast(weights, surprise.dtype)), [axis]), x.dtype
    )


@op("labels", "logits")
def sparse_softmax_cross_entropy_with_logits(labels: Any, logits: Any, name: Any = None) -> Tensor:
    """Returns -log_softmax(logits) at the class in `labels`. A label out of range is an error.

    >>> tf.nn.sparse_softmax_cross_entropy_with_logits([1], [[1000.0, 0.0]]).numpy().tolist()
    [1000.0]
    """
    x, classes = to_floats(logits), to_indices(labels, "labels")
    last = to_axis(-1, len(x.dims))
    merge_dims(classes.dims, x.dims[:last])
    shifted = shifted_logits(x, last)
    return cast(sub(log(reduce_sum(exp(shifted), [last])), take_last(shifted, classes)), x.dtype)


def _same_shape(targets: Any, outputs: Any) -> tuple[Tensor, Tensor]:
    x, z = to_tensors(outputs, targets)
    merge_dims(z.dims, to_floats(x).dims)
    return z, x


def _binary_cross_entropy(positive: Tensor, negative: Tensor, x: Tensor) -> Tensor:
    """Neither term cancels the other, and one whose weight is 0 is 0 at an infinite logit too."""
    return add(multiply_no_nan(softplus(neg(x)), positive), multiply_no_nan(softplus(x), negative))


@op("labels", "logits")
def sigmoid_cross_entropy_with_logits(
    labels: Any = None, logits: Any = None, name: Any = None
) -> Tensor:
    """Returns -labels * log(p) - (1 - labels) * log(1 - p), where p is sigmoid(logits)."""
    if labels is None or logits is None:
        raise ValueError("sigmoid_cross_entropy_with_logits needs both labels and logits")
    z, x = _same_shape(labels, logits)
    return _binary_cross_entropy(z, sub(1, z), x)


@op("labels", "logits", "pos_weight")
def weighted_cross_entropy_with_logits(
    labels: Any, logits: Any, pos_weight: Any, name: Any = None
) -> Tensor:
    """A `sigmoid_cross_entropy_with_logits` whose term for label 1 is scaled by `pos_weight`."""
    z, x = _same_shape(labels, logits)
    return _binary_cross_entropy(mul(z, to_tensor(pos_weight, x.dtype)), sub(1, z), x)


@op("targets", "log_input")
def log_poisson_loss(
    targets: Any, log_input: Any, compute_full_loss: bool = False, name: Any = None
) -> Tensor:
    """Returns exp(log_input) - targets * log_input.

    The full loss adds Stirling's approximation of log(targets!) where targets exceed 1.
    """
    z, x = _same_shape(targets, log_input)
    loss = sub(exp(x), multiply_no_nan(x, z))
    if not compute_full_loss:
        return loss
    stirling = add(sub(mul(z, log(z)), z), mul(log(mul(z, 2 * math.pi)), 0.5))
    return add(loss, select(less(1, z), stirling, 0))
