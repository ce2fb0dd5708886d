"""Sorting, searching and counting."""

from typing import Any, NamedTuple

from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import merge_dims, to_axis, to_shape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_indices, to_scalar
from tapeflow._src.ops.array.masks import true_positions
from tapeflow._src.primitives import layout, sorting
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    bitwise_or,
    div,
    equal,
    invert,
    less,
    less_equal,
    maximum,
    minimum,
    mul,
    not_equal,
    sub,
)
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import reduce_min, reduce_sum
from tapeflow._src.util.errors import ShapeError


class TopKV2(NamedTuple):
    values: Tensor
    indices: Tensor


class Unique(NamedTuple):
    y: Tensor
    idx: Tensor


class UniqueWithCounts(NamedTuple):
    y: Tensor
    idx: Tensor
    count: Tensor  # type: ignore[assignment]


def take_last(x: Tensor, indices: Tensor) -> Tensor:
    """Picks along the last axis, with indices of its own for each row."""
    last = len(x.dims) - 1
    return gather(x, indices, last, last)


def _order(values: Any, axis: Any, direction: str) -> tuple[Tensor, Tensor, int]:
    """The values with `axis` moved last, the order that sorts them, and where that axis was."""
    if direction not in ("ASCENDING", "DESCENDING"):
        raise ShapeError(f'direction must be "ASCENDING" or "DESCENDING", not {direction!r}')
    x = to_tensor(values)
    axis = to_axis(axis, len(x.dims))
    x = layout.move_axis(x, axis, len(x.dims) - 1)
    return x, sorting.argsort(x, direction == "DESCENDING"), axis


@op("values")
def sort(values: Any, axis: Any = -1, direction: str = "ASCENDING", name: Any = None) -> Tensor:
    """Sorts along `axis`, in "ASCENDING" or "DESCENDING" order. NaN counts as the largest."""
    x, order, axis = _order(values, axis, direction)
    return layout.move_axis(take_last(x, order), len(x.dims) - 1, axis)


@op("values")
def argsort(
    values: Any,
    axis: Any = -1,
    direction: str = "ASCENDING",
    stable: bool = False,
    name: Any = None,
) -> Tensor:
    """Returns the int32 positions that sort along `axis`. Ties always keep their order.

    >>> tf.argsort([30, 10, 20]).numpy().tolist()
    [1, 2, 0]
    """
    x, order, axis = _order(values, axis, direction)
    return layout.move_axis(cast(order, dtypes.int32), len(x.dims) - 1, axis)


@op("input")
def top_k(
    input: Any, k: Any = 1, sorted: bool = True, index_type: Any = dtypes.int32, name: Any = None
) -> TopKV2:
    """Returns the `k` largest values along the last axis, and their indices.

    They always come in descending order, and among ties the lowest index comes first.

    >>> tf.nn.top_k([1, 5, 3], 2).indices.numpy().tolist()
    [1, 2]
    """
    x, order, last = _order(input, -1, "DESCENDING")
    best = layout.narrow(order, last, 0, *to_shape([k]))
    return TopKV2(take_last(x, best), cast(best, dtypes.as_dtype(index_type)))


@op("targets", "predictions", "k")
def in_top_k(targets: Any, predictions: Any, k: Any, name: Any = None) -> Tensor:
    """Returns for each row of `predictions` whether fewer than `k` classes beat its target.

    It is False where the target is out of range or a prediction is not finite.
    """
    labels, scores = cast(to_indices(targets, "targets"), dtypes.int64), to_tensor(predictions)
    if (len(labels.dims), len(scores.dims)) != (1, 2):
        raise ShapeError("expected a vector of targets and a matrix of predictions")
    valid = bitwise_and(less_equal(0, labels), less(labels, int(scores.dims[1])))
    own = take_last(scores, layout.insert_axes(select(valid, labels, 0), [1]))
    if scores.dtype.is_floating:
        valid = bitwise_and(valid, reduce_min(less(absolute(scores), float("inf")), [1]))
    better = reduce_sum(cast(less(own, scores), dtypes.int64), [1])
    return bitwise_and(valid, less(better, cast(to_scalar(k, "k"), dtypes.int64)))


@op("sorted_sequence", "values")
def searchsorted(
    sorted_sequence: Any,
    values: Any,
    side: str = "left",
    out_type: Any = dtypes.int32,
    name: Any = None,
) -> Tensor:
    """Returns where in each sorted row the values of the same row would be inserted.

    `side` says whether a value goes to the "left" or "right" of the elements that equal it.

    >>> tf.searchsorted([1, 3, 3, 5], [3, 6]).numpy().tolist()
    [1, 4]
    """
    if side not in ("left", "right"):
        raise ShapeError(f'side must be "left" or "right", not {side!r}')
    rows, x = to_tensors(sorted_sequence, values)
    if not rows.dims or not x.dims:
        raise ShapeError("neither operand may be a scalar")
    merge_dims(rows.dims[:-1], x.dims[:-1])
    length, passed = int(rows.dims[-1]), layout.full(x.dims, 0, dtypes.int64)
    # A binary search, which settles one bit of the answer in each step.
    for bit in reversed(range(length.bit_length())):
        further = minimum(add(passed, 1 << bit), length)
        pivot = take_last(rows, sub(further, 1))
        passed = select(
            less(pivot, x) if side == "left" else invert(less(x, pivot)), further, passed
        )
    return cast(passed, dtypes.as_dtype(out_type))


def _count(bins: Tensor, length: Any, dtype: Any) -> Tensor:
    """How often each number below `length` occurs."""
    return scatter(layout.full([length], 0, dtype), bins, layout.full(bins.dims, 1, dtype), "add")


@op("x")
def unique_with_counts(x: Any, out_idx: Any = dtypes.int32, name: Any = None) -> UniqueWithCounts:
    """Returns what `unique` does, and how often each distinct element occurs."""
    x, dtype = to_tensor(x), dtypes.as_dtype(out_idx)
    if len(x.dims) != 1:
        raise ShapeError("expected a vector")
    length, order = int(x.dims[0]), sorting.argsort(x)
    ordered, place = gather(x, order), iota(length, dtypes.int64)
    opens = bitwise_or(
        equal(place, 0), not_equal(ordered, gather(ordered, maximum(sub(place, 1), 0)))
    )
    return _distinct(x, order, true_positions(opens), dtype)


@op("x", "order", "starts")
def _distinct(x: Any, order: Any, starts: Any, dtype: Any) -> UniqueWithCounts:
    """`order` sorts `x`, and a run of equal elements begins at each of `starts` in that order."""
    firsts = gather(order, starts)
    by_appearance = sorting.argsort(firsts)
    runs = sub(searchsorted(starts, iota(x.dims[0], dtypes.int64), "right", dtypes.int64), 1)
    ids = scatter(order, order, gather(sorting.argsort(by_appearance), runs), "set")
    distinct = gather(x, gather(firsts, by_appearance))
    return UniqueWithCounts(distinct, cast(ids, dtype), _count(ids, starts.dims[0], dtype))


@op("x")
def unique(x: Any, out_idx: Any = dtypes.int32, name: Any = None) -> Unique:
    """Returns a vector's distinct elements as they first appear, and where each of `x` is in them.

    >>> [part.numpy().tolist() for part in tf.unique([7, 2, 7, 5])]
    [[7, 2, 5], [0, 1, 0, 2]]
    """
    return Unique(*unique_with_counts(x, out_idx)[:2])


@op("values", "value_range")
def histogram_fixed_width(
    values: Any, value_range: Any, nbins: Any = 100, dtype: Any = dtypes.int32, name: Any = None
) -> Tensor:
    """Counts the values in `nbins` equal bins. Those outside `value_range` go to the end bins.

    >>> tf.histogram_fixed_width([-1.0, 0.5, 1.5, 1.7], [0.0, 2.0], 2).numpy().tolist()
    [2, 2]
    """
    x, ends = (cast(v, dtypes.float64) for v in to_tensors(values, value_range))
    merge_dims(ends.dims, (2,))
    if nbins < 1:
        raise ShapeError(f"nbins must be positive, not {nbins}")
    low, high = (layout.reshape(layout.narrow(ends, 0, i, 1), ()) for i in (0, 1))
    scaled = div(mul(sub(x, low), nbins), sub(high, low))
    bins = cast(minimum(maximum(scaled, 0), nbins - 1), dtypes.int64)
    check(less(low, high), "histogram_fixed_width: value_range must increase, but is ", ends)
    check(equal(x, x), "histogram_fixed_width: a value is NaN")
    return _count(bins, nbins, dtypes.as_dtype(dtype))
