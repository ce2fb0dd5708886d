"""Losses, in forms whose values and derivatives stay finite for any finite logits."""

from __future__ import annotations

import math

from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import broadcast_dims, merge_dims, to_axis
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_indices
from tapeflow._src.ops.array.sorting import take_last
from tapeflow._src.ops.math.arithmetic import multiply_no_nan
from tapeflow._src.ops.math.factories import widen
from tapeflow._src.ops.nn.activations import (
    log_probabilities,
    shifted_logits,
    to_floats,
    total_weight,
)
from tapeflow._src.primitives.arithmetic import less, mul, neg, sub
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.layout import broadcast
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.transcendental import exp, log, softplus


@op("t", shape=shape_rules.of_rank(0))
def l2_loss(t: TensorLike, name: str | None = None) -> Tensor:
    """Returns half the sum of the squares.

    Args:
        t: A float tensor of any shape.
        name: A name for the operation.

    Returns:
        A scalar of the same dtype.

    Examples:
        >>> float(tf.nn.l2_loss([3.0, 4.0]))
        12.5
    """
    x = to_floats(t)
    wide = widen(x)
    return cast(mul(reduce_sum(mul(wide, wide), range(len(x.dims))), 0.5), x.dtype)


@op("labels", "logits")
def softmax_cross_entropy_with_logits(
    labels: TensorLike, logits: TensorLike, axis: IntLike = -1, name: str | None = None
) -> Tensor:
    """Returns -sum(labels * log_softmax(logits)) over `axis`.

    A class whose label is 0 adds nothing, even if its logit is -inf. Gradients flow to the labels
    as well as the logits.

    Args:
        labels: A probability for each class, such as one-hot rows. They broadcast with `logits`,
            and are not checked to sum to 1.
        logits: Unnormalized log-probabilities, a float tensor.
        axis: The axis of the classes.
        name: A name for the operation.

    Returns:
        The loss of each example, in the dtype of `logits` and their shape without `axis`.

    Examples:
        >>> tf.nn.softmax_cross_entropy_with_logits([[0.5, 0.5]], [[100.0, 0.0]]).numpy().tolist()
        [50.0]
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
def sparse_softmax_cross_entropy_with_logits(
    labels: TensorLike, logits: TensorLike, name: str | None = None
) -> Tensor:
    """Returns -log_softmax(logits) at the class that each label names.

    Args:
        labels: Integers in [0, classes), of shape [...].
        logits: Unnormalized log-probabilities, floats of shape [..., classes].
        name: A name for the operation.

    Returns:
        The loss of each example, with the shape of `labels` and the dtype of `logits`.

    Raises:
        InvalidArgumentError: If a label is out of range.

    Examples:
        >>> tf.nn.sparse_softmax_cross_entropy_with_logits([1], [[1000.0, 0.0]]).numpy().tolist()
        [1000.0]
    """
    x, classes = to_floats(logits), to_indices(labels, "labels")
    last = to_axis(-1, len(x.dims))
    merge_dims(classes.dims, x.dims[:last])
    shifted = shifted_logits(x, last)
    return cast(
        sub(log(total_weight(exp(shifted), last, keepdims=False)), take_last(shifted, classes)),
        x.dtype,
    )


def _same_shape(targets: TensorLike, outputs: TensorLike) -> tuple[Tensor, Tensor]:
    x, z = to_tensors(outputs, targets)
    merge_dims(z.dims, to_floats(x).dims)
    return z, x


def _binary_cross_entropy(positive: Tensor, negative: Tensor, x: Tensor) -> Tensor:
    """Neither term cancels the other, and one whose weight is 0 is 0 at an infinite logit too."""
    return add(multiply_no_nan(softplus(neg(x)), positive), multiply_no_nan(softplus(x), negative))


@op("labels", "logits")
def sigmoid_cross_entropy_with_logits(
    labels: TensorLike | None = None, logits: TensorLike | None = None, name: str | None = None
) -> Tensor:
    """Returns -labels * log(p) - (1 - labels) * log(1 - p), where p is sigmoid(logits).

    Each element is a binary problem of its own. The loss stays finite and accurate for large
    logits. Both `labels` and `logits` are required.

    Args:
        labels: The probability of class 1, in [0, 1], with the shape and dtype of `logits`.
        logits: The log-odds of class 1, a float tensor.
        name: A name for the operation.

    Returns:
        The loss of each element, with the shape and dtype of `logits`.

    Examples:
        >>> tf.nn.sigmoid_cross_entropy_with_logits([0.0, 1.0], [200.0, 200.0]).numpy().tolist()
        [200.0, 0.0]
    """
    if labels is None or logits is None:
        raise ValueError("sigmoid_cross_entropy_with_logits needs both labels and logits")
    z, x = _same_shape(labels, logits)
    return _binary_cross_entropy(z, sub(1, z), x)


@op("labels", "logits", "pos_weight")
def weighted_cross_entropy_with_logits(
    labels: TensorLike, logits: TensorLike, pos_weight: TensorLike, name: str | None = None
) -> Tensor:
    """A `sigmoid_cross_entropy_with_logits` whose term for label 1 is scaled by `pos_weight`.

    Args:
        labels: The probability of class 1, in [0, 1], with the shape and dtype of `logits`.
        logits: The log-odds of class 1, a float tensor.
        pos_weight: The weight of positive labels, which broadcasts with them. Above 1, it favours
            recall over precision.
        name: A name for the operation.

    Returns:
        The loss of each element, with the shape and dtype of `logits`.
    """
    z, x = _same_shape(labels, logits)
    return _binary_cross_entropy(mul(z, to_tensor(pos_weight, x.dtype)), sub(1, z), x)


@op("targets", "log_input")
def log_poisson_loss(
    targets: TensorLike,
    log_input: TensorLike,
    compute_full_loss: bool = False,
    name: str | None = None,
) -> Tensor:
    """Returns exp(log_input) - targets * log_input, the Poisson loss without its constant term.

    Args:
        targets: The observed counts, with the shape and dtype of `log_input`.
        log_input: The logarithms of the predicted means, a float tensor.
        compute_full_loss: Whether to add Stirling's approximation of log(targets!) where targets
            exceed 1, which makes the loss close to the negative log-likelihood.
        name: A name for the operation.

    Returns:
        The loss of each element, with the shape and dtype of `log_input`.
    """
    z, x = _same_shape(targets, log_input)
    loss = sub(exp(x), multiply_no_nan(x, z))
    if not compute_full_loss:
        return loss
    stirling = add(sub(mul(z, log(z)), z), mul(log(mul(z, 2 * math.pi)), 0.5))
    return add(loss, select(less(1, z), stirling, 0))
