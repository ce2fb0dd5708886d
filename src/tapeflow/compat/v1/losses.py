"""Version 1's weighted losses."""

from __future__ import annotations

import tapeflow as tf
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.graph_mode.ops import graph_trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util.errors import ShapeError

__all__ = ["Reduction", "softmax_cross_entropy"]


class Reduction:
    """What becomes of the weighted losses of a batch.

    Attributes:
        NONE: They are returned as they are.
        SUM: Their sum.
        MEAN: Their sum, divided by the sum of the weights.
        SUM_OVER_BATCH_SIZE: Their sum, divided by their number.
        SUM_BY_NONZERO_WEIGHTS: Their sum, divided by the number of weights that are not zero.
        SUM_OVER_NONZERO_WEIGHTS: The same.
    """

    NONE = "none"
    SUM = "weighted_sum"
    MEAN = "weighted_mean"
    SUM_OVER_BATCH_SIZE = "weighted_sum_over_batch_size"
    SUM_BY_NONZERO_WEIGHTS = SUM_OVER_NONZERO_WEIGHTS = "weighted_sum_by_nonzero_weights"

    @classmethod
    def all(cls) -> tuple[str, ...]:
        """Lists the reductions.

        Returns:
            The value of each attribute.
        """
        return tuple(value for key, value in vars(cls).items() if key.isupper())

    @classmethod
    def validate(cls, key: str) -> None:
        """Checks the name of a reduction.

        Args:
            key: The value to check.

        Raises:
            ValueError: If it is not one of `all()`.
        """
        if key not in cls.all():
            raise ValueError(f"a reduction must be one of {cls.all()}, not {key!r}")


def _reduced(losses: Tensor, weights: Tensor, reduction: str) -> Tensor:
    if len(weights.dims) not in (0, len(losses.dims)):
        raise ShapeError(f"weights must be a scalar, or have the rank of the losses {losses.shape}")
    weights = tf.ones_like(losses) * weights
    losses.shape.assert_is_compatible_with(weights.shape)
    if reduction == Reduction.NONE:
        return losses * weights
    total = tf.reduce_sum(losses * weights)
    if reduction == Reduction.SUM:
        return total
    if reduction == Reduction.SUM_OVER_BATCH_SIZE:
        weights = tf.ones_like(weights)
    elif reduction == Reduction.SUM_BY_NONZERO_WEIGHTS:
        weights = tf.cast(weights != 0, weights.dtype)
    return tf.math.divide_no_nan(total, tf.reduce_sum(weights))


@op("labels", "logits", "weights", "smoothing")
def _cross_entropy(
    labels: TensorLike,
    logits: TensorLike,
    weights: TensorLike,
    smoothing: TensorLike,
    reduction: str,
) -> Tensor:
    logits = to_tensor(logits)
    labels, weights, smoothing = (
        tf.cast(to_tensor(x, hint=logits.dtype), logits.dtype) for x in (labels, weights, smoothing)
    )
    logits.shape.assert_is_compatible_with(labels.shape)
    labels = labels * (1 - smoothing) + smoothing / labels.dims[-1]
    losses = tf.nn.softmax_cross_entropy_with_logits(tf.stop_gradient(labels), logits)
    return _reduced(losses, weights, reduction)


def softmax_cross_entropy(
    onehot_labels: TensorLike,
    logits: TensorLike,
    weights: TensorLike = 1.0,
    label_smoothing: TensorLike = 0,
    scope: str | None = None,
    loss_collection: str | None = "losses",
    reduction: str = Reduction.SUM_BY_NONZERO_WEIGHTS,
) -> Tensor:
    """Computes the cross entropy of each example, and weights and reduces those.

    Args:
        onehot_labels: The probability of each class, in the last axis. They get no gradient.
        logits: Scores before the softmax, of the same shape.
        weights: A scalar, or a tensor of the rank of the losses that broadcasts to them.
        label_smoothing: The fraction of each label that is spread evenly over the classes.
        scope: The name scope of the operations.
        loss_collection: In a `tf.Graph`, the collection that the loss is added to, or None.
        reduction: One of `Reduction`. A division by zero gives 0.

    Returns:
        A scalar or, with `Reduction.NONE`, a tensor of shape `logits.shape[:-1]`.

    Examples:
        >>> loss = tf.compat.v1.losses.softmax_cross_entropy([[0.0, 1.0]], [[0.0, 0.0]])
        >>> round(float(loss), 4)
        0.6931
    """
    Reduction.validate(reduction)
    if onehot_labels is None or logits is None:
        raise ValueError("onehot_labels and logits must not be None")
    with tf.name_scope(scope or "softmax_cross_entropy_loss"):
        loss = _cross_entropy(onehot_labels, logits, weights, label_smoothing, reduction)
    if loss_collection and (trace := graph_trace()):
        trace.owner.add_to_collection(loss_collection, loss)
    return loss
