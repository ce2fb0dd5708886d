"""Reductions over the rows that share a segment id."""

from collections.abc import Callable
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.sorting import argsort
from tapeflow._src.ops.math.arithmetic import divide
from tapeflow._src.ops.math.factories import Compute, in_float32, named, of_kind
from tapeflow._src.ops.math.logical import is_non_decreasing
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import equal, less, less_equal, maximum, mul, quotient
from tapeflow._src.primitives.cumulative import delay, doublings
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import INTEGERS, NUMBERS, REALS, add, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import reduce_max, reduce_min
from tapeflow._src.primitives.transcendental import rsqrt
from tapeflow._src.util.errors import ShapeError

# From rows, a vector of their ids and the number of segments to a row for each segment.
Combine = Callable[[Tensor, Tensor, int], Tensor]


def id_count(ids: Tensor) -> Tensor:
    """One more than the largest id, or 0 if there is none."""
    return add(maximum(reduce_max(cast(ids, dtypes.int64), range(len(ids.dims))), -1), 1)


def _per_row(values: Tensor, rows: Tensor) -> Tensor:
    return layout.insert_axes(values, range(1, len(rows.dims)))


def _scattered(rows: Tensor, ids: Tensor, count: int, how: str, neutral: Any) -> Tensor:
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
    """A running product within each segment, which divides by nothing and so is right at zeros."""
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


def _combined(data: Any, segment_ids: Any, count: Any, combine: Combine) -> Tensor:
    rows, ids = of_kind(to_tensor(data), NUMBERS), of_kind(to_tensor(segment_ids), INTEGERS)
    rank, count = len(ids.dims), sizes.to_size(count)
    sizes.merge_dims(rows.dims[:rank], ids.dims)
    if count is not UNKNOWN and count < 0:
        raise ShapeError(f"the number of segments must not be negative, but is {count}")
    return combine(layout.flatten_axes(rows, 0, rank), layout.flatten_axes(ids, 0, rank), count)


_combined_later = op("data", "segment_ids")(_combined)


def _unsorted(kind: str, combine: Combine, result: str, example: str = "") -> Compute:
    def function(data: Any, segment_ids: Any, num_segments: Any, name: str | None = None) -> Tensor:
        return _combined(data, segment_ids, num_segments, combine)

    doc = f"""Returns, for each of `num_segments` segments, {result}.

    `segment_ids` has the shape of the first axes of `data`. What has a negative id is dropped.
    {example}"""
    return op("data", "segment_ids")(named(function, f"unsorted_segment_{kind}", doc))


def _sorted(kind: str, combine: Combine, result: str) -> Compute:
    def function(data: Any, segment_ids: Any, name: str | None = None) -> Tensor:
        ids = of_kind(to_tensor(segment_ids), INTEGERS)
        if len(ids.dims) != 1:
            raise ShapeError("segment_ids must be a vector")
        check(less_equal(0, ids), "segment_ids must not be negative, but are ", ids)
        check(is_non_decreasing(ids), "segment_ids must be sorted, but are ", ids)
        return _combined_later(data, ids, id_count(ids), combine)

    doc = f"""Returns, for each segment up to the last in `segment_ids`, {result}.

    `segment_ids` is a sorted vector with an id for each row of `data`.
    """
    return op("data", "segment_ids")(named(function, f"segment_{kind}", doc))


segment_sum = _sorted("sum", _sum, "the sum of its rows")
segment_mean = _sorted("mean", _truncated_mean, "the mean of its rows, or else 0")
segment_prod = _sorted("prod", _sorted_product, "the product of its rows")
segment_max = _sorted("max", _extremum("max", True), "the maximum of its rows, or else 0")
segment_min = _sorted("min", _extremum("min", True), "the minimum of its rows, or else 0")
unsorted_segment_sum = _unsorted(
    "sum",
    _sum,
    "the sum of its rows",
    """
    >>> tf.math.unsorted_segment_sum([1, 2, 3, 4], [2, 0, 2, -1], 3).numpy().tolist()
    [2, 0, 4]
    """,
)
unsorted_segment_mean = _unsorted("mean", _mean, "the mean of its rows, or else 0")
unsorted_segment_sqrt_n = _unsorted(
    "sqrt_n", _sum_over_root, "the sum of its rows over the square root of their number"
)
unsorted_segment_prod = _unsorted("prod", _product, "the product of its rows")
unsorted_segment_max = _unsorted(
    "max", _extremum("max", False), "the maximum of its rows, or else the dtype's least value"
)
unsorted_segment_min = _unsorted(
    "min", _extremum("min", False), "the minimum of its rows, or else the dtype's greatest value"
)
