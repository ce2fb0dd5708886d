"""Connectionist temporal classification (Graves and others, 2006).

An alignment walks through the states blank, label 0, blank, label 1, ..., blank. At each frame it
stays, moves on, or skips a blank between two labels that differ. One loop over the frames sums all
alignments, and its derivatives are those of any loop.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import ones_like, positions, to_indices
from tapeflow._src.ops.array.sorting import argsort
from tapeflow._src.ops.control_flow.loops import sweep
from tapeflow._src.ops.math.factories import of_kind, widen
from tapeflow._src.ops.nn.activations import log_softmax
from tapeflow._src.ops.sparse.conversion import to_dense
from tapeflow._src.ops.sparse.tensor import SparseTensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import equal, maximum, not_equal
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.cumulative import delay
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import FLOATS, add, cast, select, stop_gradient
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.transcendental import exp, log
from tapeflow._src.util.errors import ShapeError

# Stands for log(0) in states that cannot be reached, where -inf would make derivatives NaN.
_NEVER = -1e30


def _log_sum(*terms: Tensor) -> Tensor:
    peak = stop_gradient(functools.reduce(maximum, terms))
    return peak + log(functools.reduce(add, [exp(term - peak) for term in terms]))


def _to_lengths(value: TensorLike, what: str, batch: int, limit: int) -> Tensor:
    """A column of lengths, one for each example."""
    lengths = cast(to_indices(value, what), dtypes.int64)
    sizes.merge_dims(lengths.dims, (batch,))
    check((lengths >= 0) & (lengths <= limit), f"{what} must be in [0, {limit}], but is ", lengths)
    return layout.reshape(lengths, (batch, 1))


def _states(labels: Tensor, blank: int) -> tuple[Tensor, Tensor]:
    """The class of each state, and whether it can be entered from two states back."""
    batch, longest = labels.dims
    region = (batch, 2 * longest + 1), (0, 1), (1, 2)
    differs = not_equal(labels, delay(labels, 1, 1, -1))
    return layout.pad(labels, *region, fill=blank), layout.pad(differs, *region)


def _forward(scores: Tensor, active: Tensor, skips: Tensor) -> Tensor:
    """The log-probability of being in each state after the last active frame."""
    start = select(equal(positions(skips.dims[1], 1, 2), 0), constant(0, scores.dtype), _NEVER)

    def step(before: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[()]]:
        score, is_active = frame
        moved, skipped = (delay(before, 1, steps, _NEVER) for steps in (1, 2))
        after = _log_sum(before, moved, select(skips, skipped, _NEVER)) + score
        return select(is_active, after, before), ()

    return sweep(step, layout.broadcast(start, skips.dims), (scores, active))[0]


@op("labels", "logits", "label_length", "logit_length")
def _ctc_loss(
    labels: TensorLike,
    logits: TensorLike,
    label_length: TensorLike,
    logit_length: TensorLike,
    time_major: bool,
    blank_index: IntLike,
) -> Tensor:
    given, labels = of_kind(to_tensor(logits), FLOATS), to_indices(labels, "labels")
    if len(given.dims) != 3 or len(labels.dims) != 2:
        raise ShapeError("logits must have three axes, and labels two")
    x = widen(given if time_major else layout.move_axis(given, 1, 0))
    frames, batch, classes = x.dims
    batch, blank = sizes.merge(batch, labels.dims[0], "batch sizes"), sizes.to_size(blank_index)
    if is_unknown(*x.dims, *labels.dims, blank):
        return layout.reshape(given, (batch,))  # Only its type is used.
    if not -classes <= blank < classes:
        raise ShapeError(f"blank_index {blank} is not one of {classes} classes")
    label_counts = _to_lengths(label_length, "label_length", batch, labels.dims[1])
    frame_counts = _to_lengths(logit_length, "logit_length", batch, frames)

    labels = select(positions(labels.dims[1], 1, 2) < label_counts, cast(labels, dtypes.int64), 0)
    check((labels >= 0) & (labels < classes), f"labels must be in [0, {classes}), but are ", labels)
    emitted, skips = _states(labels, blank % classes)
    active = positions(frames, 0, 3) < frame_counts
    log_probs = maximum(_NEVER, log_softmax(select(active, x, 0)))
    scores = gather(layout.move_axis(log_probs, 0, 1), emitted, 2, 1)
    last = _forward(layout.move_axis(scores, 1, 0), active, skips)

    # An alignment ends in the last label, or in the blank after it.
    ends = [gather(row, 2 * label_counts, 1, 1) for row in (last, delay(last, 1, 1, _NEVER))]
    total = layout.reshape(_log_sum(*ends), (batch,))
    return cast(select(total < _NEVER / 2, math.inf, -total), given.dtype)


@op("values", "present")
def _packed(values: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Moves the labels of each row to its front, and counts them."""
    absent = cast(~present, dtypes.int32)
    return gather(values, argsort(absent), 1, 1), reduce_sum(1 - absent, [1])


def _dense_labels(labels: SparseTensor) -> tuple[Tensor, Tensor]:
    present = labels.with_values(ones_like(labels.values, dtypes.bool))
    return _packed(to_dense(labels), to_dense(present))


def ctc_loss(
    labels: TensorLike | SparseTensor,
    logits: TensorLike,
    label_length: TensorLike | None,
    logit_length: TensorLike,
    logits_time_major: bool = True,
    unique: Sequence[TensorLike] | None = None,
    blank_index: IntLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns minus the log-probability of a sequence of labels, over all its alignments in time.

    An alignment gives each frame a class. It spells the labels once repeats are merged and blanks
    are dropped. The loss is differentiable in `logits` to any order.

    Args:
        labels: [batch, longest] integers, of which those past `label_length` are not read. Or a
            SparseTensor, whose entries in each row are the labels.
        logits: [frames, batch, classes] floats, before the softmax.
        label_length: The number of labels in each example. Not used for sparse labels.
        logit_length: The number of frames in each example.
        logits_time_major: If false, `logits` is [batch, frames, classes].
        unique: Not used. It only makes TensorFlow's computation faster.
        blank_index: The class of the blank, by default 0. A negative one counts from the end.
            With sparse labels it must be given.
        name: Not used.

    Returns:
        A vector with the dtype of `logits`. An example with too few frames for its labels has an
        infinite loss, and a gradient of zeros.

    Raises:
        InvalidArgumentError: If a length or a label is out of range.

    Examples:
        >>> loss = tf.nn.ctc_loss([[1]], tf.zeros([2, 1, 2]), [1], [2])
        >>> round(float(tf.exp(-loss)), 4)  # Three of the four alignments spell the label.
        0.75
    """
    if isinstance(labels, SparseTensor):
        if blank_index is None:
            raise ValueError("ctc_loss: sparse labels need a blank_index")
        labels, label_length = _dense_labels(labels)
    elif label_length is None:
        raise ValueError("ctc_loss: dense labels need a label_length")
    blank = 0 if blank_index is None else blank_index
    return _ctc_loss(labels, logits, label_length, logit_length, logits_time_major, blank)
