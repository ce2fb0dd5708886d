"""Reductions over the rows that share an id. A row whose id is negative counts nowhere."""

import math
from collections.abc import Callable
from typing import Protocol

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.promotion import indexing, operand
from keras_tapeflow.src.ops.shapes import Size, spread


class _SegmentOp(Protocol):
    def __call__(
        self,
        data: TensorLike,
        segment_ids: TensorLike,
        num_segments: Size | None = None,
        sorted: bool = False,
    ) -> tf.Tensor: ...


def _segment_op(
    reduce: Callable[[tf.Tensor, tf.Tensor, Size], tf.Tensor], if_empty: float | None = None
) -> _SegmentOp:
    """`if_empty` is what an empty segment of floats gives, where `reduce` has another answer."""

    def function(
        data: TensorLike,
        segment_ids: TensorLike,
        num_segments: Size | None = None,
        sorted: bool = False,
    ) -> tf.Tensor:
        rows, ids = operand(data), operand(segment_ids, indexing)
        if num_segments is None:
            num_segments = tf.reduce_max(tf.concat([ids + 1, [0]], 0))
        result = reduce(rows, ids, num_segments)
        if if_empty is None or not rows.dtype.is_floating:
            return result
        counts = tf.math.unsorted_segment_sum(tf.ones_like(ids), ids, num_segments)
        return tf.where(spread(counts, 0, len(rows.shape)) > 0, result, if_empty)

    return function


segment_sum = _segment_op(tf.math.unsorted_segment_sum)
segment_prod = _segment_op(tf.math.unsorted_segment_prod)
segment_max = _segment_op(tf.math.unsorted_segment_max, -math.inf)
segment_min = _segment_op(tf.math.unsorted_segment_min, math.inf)
