"""Version 1's weighted losses."""

from typing import Any

import tapeflow as tf
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.graph_mode.ops import graph_trace
from tapeflow._src.util.errors import ShapeError

__all__ = ["Reduction", "softmax_cross_entropy"]


class Reduction:
    """What becomes of the weighted losses of a batch: nothing, or a sum, perhaps divided."""

    NONE = "none"
    SUM = "weighted_sum"
    MEAN = "weighted_mean"  # Divides by the sum of the weights.
    SUM_OVER_BATCH_SIZE = "weighted_sum_over_batch_size"
    SUM_BY_NONZERO_WEIGHTS = SUM_OVER_NONZERO_WEIGHTS = "weighted_sum_by_nonzero_weights"

    @classmethod
    def all(cls) -> tuple[str, ...]:
        """Returns every reduction."""
        return tuple(value for key, value in vars(cls).items() if key.isupper())

    @classmethod
    def validate(cls, key: str) -> None:
        """Raises ValueError unless `key` is a reduction."""
        if key not in cls.all():
            raise ValueError(f"a reduction must be one of {cls.all()}, not {key!r}")


def _reduced(losses: Any, weights: Any, reduction: str) -> Any:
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
def _cross_entropy(labels: Any, logits: Any, weights: Any, smoothing: Any, reduction: str) -> Any:
    logits = to_tensor(logits)
    labels, weights, smoothing = (
        tf.cast(to_tensor(x, hint=logits.dtype), logits.dtype) for x in (labels, weights, smoothing)
    )
    logits.shape.assert_is_compatible_with(labels.shape)
    labels = labels * (1 - smoothing) + smoothing / labels.dims[-1]
    losses = tf.nn.softmax_cross_entropy_with_logits(tf.stop_gradient(labels), logits)
    return _reduced(losses, weights, reduction)


def softmax_cross_entropy(
    onehot_labels: Any,
    logits: Any,
    weights: Any = 1.0,
    label_smoothing: Any = 0,
    scope: str | None = None,
    loss_collection: Any = "losses",
    reduction: str = Reduction.SUM_BY_NONZERO_WEIGHTS,
) -> Any:
    """Returns the cross entropy of each example, weighted and reduced. Labels get no gradient.

    `label_smoothing` spreads that share of each label evenly over the classes. In a graph, the loss
    is added to `loss_collection`.
    """
    Reduction.validate(reduction)
    if onehot_labels is None or logits is None:
        raise ValueError("onehot_labels and logits must not be None")
    with tf.name_scope(scope or "softmax_cross_entropy_loss"):
        loss = _cross_entropy(onehot_labels, logits, weights, label_smoothing, reduction)
    if loss_collection and (trace := graph_trace()):
        trace.owner.add_to_collection(loss_collection, loss)
    return loss
