"""Reductions over the rows that share a segment id."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.sorting import argsort
from tapeflow._src.ops.math.arithmetic import divide
from tapeflow._src.ops.math.factories import OPERANDS, docstring, in_float32, named, of_kind, widen
from tapeflow._src.ops.math.logical import is_non_decreasing
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    div,
    equal,
    less,
    less_equal,
    maximum,
    mul,
    quotient,
    sub,
)
from tapeflow._src.primitives.cumulative import delay, doublings
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import (
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REALS,
    add,
    cast,
    select,
    stop_gradient,
)
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import reduce_max, reduce_min
from tapeflow._src.primitives.transcendental import exp, log, rsqrt
from tapeflow._src.util.errors import ShapeError

# From rows, a vector of their ids and the number of segments to a row for each segment.
Combine = Callable[[Tensor, Tensor, int], Tensor]


class SegmentOp(Protocol):
    """The signature of `segment_sum` and its relatives."""

    def __call__(
        self, data: TensorLike, segment_ids: TensorLike, name: str | None = None
    ) -> Tensor: ...


class UnsortedSegmentOp(Protocol):
    """The signature of `unsorted_segment_sum` and its relatives."""

    def __call__(
        self,
        data: TensorLike,
        segment_ids: TensorLike,
        num_segments: IntLike,
        name: str | None = None,
    ) -> Tensor: ...


def id_count(ids: Tensor) -> Tensor:
    """One more than the largest id, or 0 if there is none."""
    return add(maximum(reduce_max(cast(ids, dtypes.int64), range(len(ids.dims))), -1), 1)


def _per_row(values: Tensor, rows: Tensor) -> Tensor:
    return layout.insert_axes(values, range(1, len(rows.dims)))


def _scattered(rows: Tensor, ids: Tensor, count: int, how: str, neutral: float) -> Tensor:
    """A row whose id is negative is dropped: it is sent to segment 0 as the neutral value."""
    table = layout.full((count, *rows.dims[1:]), neutral, rows.dtype)
    if count == 0:
        check(less(ids, 0), "there are no segments, but segment_ids are ", ids)
        return table
    return scatter(table, maximum(ids, 0), select(_per_row(less(ids, 0), rows), neutral, rows), how)


@in_float32
def _sum(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    return _scattered(rows, ids, count, "add", 0)


def _sizes(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    return _per_row(_sum(layout.full(ids.dims, 1, dtypes.int64), ids, count), rows)


def _divisors(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    return cast(maximum(_sizes(rows, ids, count), 1), rows.dtype)


@in_float32
def _mean(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    return divide(_sum(rows, ids, count), _divisors(rows, ids, count))


def _truncated_mean(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    if not rows.dtype.is_integer:
        return _mean(rows, ids, count)
    wide = cast(rows, dtypes.int64) if rows.dtype.size < 8 else rows
    return cast(quotient(_sum(wide, ids, count), _divisors(wide, ids, count)), rows.dtype)


@in_float32
def _sum_over_root(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    return mul(_sum(rows, ids, count), rsqrt(_divisors(rows, ids, count)))


@in_float32
def _sorted_product(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    """The last of each segment's cumulative products. It never divides, so it is right at zeros."""
    for steps in doublings(rows.dims[0]):
        same = _per_row(equal(ids, delay(ids, 0, steps, 0)), rows)
        rows = mul(rows, select(same, delay(rows, 0, steps, 1), 1))
    return _scattered(rows, ids, count, "set", 1)


def _product(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    order = argsort(ids, stable=True)
    return _sorted_product(gather(rows, order), gather(ids, order), count)


def _extremum(how: str, zero_if_empty: bool) -> Combine:
    def combine(rows: Tensor, ids: Tensor, count: int) -> Tensor:
        dtype, largest = of_kind(rows, REALS).dtype, how == "max"
        neutral = (reduce_max if largest else reduce_min).neutral(dtype)
        empty = 0 if zero_if_empty else dtype.min if largest else dtype.max
        found = _scattered(rows, ids, count, how, neutral)
        return select(equal(_sizes(rows, ids, count), 0), empty, found)

    return combine


def _combined(
    data: TensorLike, segment_ids: TensorLike, count: IntLike, combine: Combine
) -> Tensor:
    rows, ids = of_kind(to_tensor(data), NUMBERS), of_kind(to_tensor(segment_ids), INTEGERS)
    rank, count = len(ids.dims), sizes.to_size(count)
    sizes.merge_dims(rows.dims[:rank], ids.dims)
    if not is_unknown(count) and count < 0:
        raise ShapeError(f"the number of segments must not be negative, but is {count}")
    return combine(layout.flatten_axes(rows, 0, rank), layout.flatten_axes(ids, 0, rank), count)


@op("logits", "ids", sizes=["count"])
def segment_softmax(logits: Tensor, ids: Tensor, count: IntLike, logarithm: bool = False) -> Tensor:
    """The softmax over the rows of each segment, or its logarithm."""
    wide = widen(of_kind(logits, FLOATS))
    sizes.merge_dims(wide.dims[:1], ids.dims)
    peaks = _scattered(stop_gradient(wide), ids, sizes.to_size(count), "max", -math.inf)
    shifted = sub(wide, gather(peaks, ids))
    totals = gather(_sum(exp(shifted), ids, peaks.dims[0]), ids)
    return cast(sub(shifted, log(totals)) if logarithm else div(exp(shifted), totals), logits.dtype)


# An op of its own, so that a number of segments that is only known at run time becomes static.
_combined_later = op("data", "segment_ids", sizes=["count"])(_combined)


def _unsorted(
    kind: str, combine: Combine, result: str, notes: str, kinds: str = NUMBERS, example: str = ""
) -> UnsortedSegmentOp:
    def function(
        data: TensorLike, segment_ids: TensorLike, num_segments: IntLike, name: str | None = None
    ) -> Tensor:
        return _combined(data, segment_ids, num_segments, combine)

    doc = docstring(
        f"Returns the {result} of the rows in each segment, with ids in any order.\n\n{notes}",
        {
            "data": f"{OPERANDS[kinds]}.",
            "segment_ids": "Integers below `num_segments`, in the shape of the leading axes of\n"
            "`data`. A row with a negative id is dropped.",
            "num_segments": "The number of segments.",
        },
        "A tensor with the dtype of `data`, and the shape\n"
        "`[num_segments, *data.shape[segment_ids.ndim:]]`.",
        example,
    )
    return op("data", "segment_ids", sizes=["num_segments"])(
        named(function, f"unsorted_segment_{kind}", doc)
    )


def _sorted(
    kind: str, combine: Combine, result: str, notes: str, kinds: str = NUMBERS, example: str = ""
) -> SegmentOp:
    def function(data: TensorLike, segment_ids: TensorLike, name: str | None = None) -> Tensor:
        ids = of_kind(to_tensor(segment_ids), INTEGERS)
        if len(ids.dims) != 1:
            raise ShapeError("segment_ids must be a vector")
        check(less_equal(0, ids), "segment_ids must not be negative, but are ", ids)
        check(is_non_decreasing(ids), "segment_ids must be sorted, but are ", ids)
        return _combined_later(data, ids, id_count(ids), combine)

    doc = docstring(
        f"Returns the {result} of the rows in each segment, whose ids must be sorted.\n\n{notes}",
        {
            "data": f"{OPERANDS[kinds]}.",
            "segment_ids": "A sorted integer vector with an id for each row of `data`. None may\n"
            "be negative.",
        },
        "A tensor with the dtype of `data` and a row for each segment from 0 to the last id.",
        example,
    )
    return op("data", "segment_ids")(named(function, f"segment_{kind}", doc))


_EMPTY_IS_0 = "An empty segment gives 0."
_EMPTY_IS_1 = "An empty segment gives 1."
_TIES = "Tied elements share the gradient evenly."

segment_sum = _sorted(
    "sum",
    _sum,
    "sum",
    _EMPTY_IS_0,
    example="""
    >>> tf.math.segment_sum([1, 2, 3, 4], [0, 0, 2, 2]).numpy().tolist()
    [3, 0, 7]
    """,
)
segment_mean = _sorted(
    "mean", _truncated_mean, "mean", f"{_EMPTY_IS_0} For integers it is rounded toward zero."
)
segment_prod = _sorted("prod", _sorted_product, "product", _EMPTY_IS_1)
segment_max = _sorted("max", _extremum("max", True), "maximum", f"{_EMPTY_IS_0} {_TIES}", REALS)
segment_min = _sorted("min", _extremum("min", True), "minimum", f"{_EMPTY_IS_0} {_TIES}", REALS)
unsorted_segment_sum = _unsorted(
    "sum",
    _sum,
    "sum",
    _EMPTY_IS_0,
    example="""
    >>> tf.math.unsorted_segment_sum([1, 2, 3, 4], [2, 0, 2, -1], 3).numpy().tolist()
    [2, 0, 4]
    """,
)
unsorted_segment_mean = _unsorted(
    "mean", _mean, "mean", f"{_EMPTY_IS_0} Integers give floats instead, as in `divide`."
)
unsorted_segment_sqrt_n = _unsorted(
    "sqrt_n",
    _sum_over_root,
    "scaled sum",
    f"Each sum is divided by the square root of its number of rows. {_EMPTY_IS_0}",
    INEXACT,
)
unsorted_segment_prod = _unsorted("prod", _product, "product", _EMPTY_IS_1)
unsorted_segment_max = _unsorted(
    "max",
    _extremum("max", False),
    "maximum",
    f"An empty segment gives the dtype's least finite value. {_TIES}",
    REALS,
)
unsorted_segment_min = _unsorted(
    "min",
    _extremum("min", False),
    "minimum",
    f"An empty segment gives the dtype's greatest finite value. {_TIES}",
    REALS,
)
