"""Runs of consecutive items, given by their *splits*: where each starts, and the last ends.

Sparse and ragged tensors are built on these. Positions are int64. The Python above the ops here
also runs on shapes that are not known yet, so it handles sizes as an `Extent`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeAlias

from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.sizes import UNKNOWN, merge, to_shape
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_indices
from tapeflow._src.ops.array.shapes import concat, shape
from tapeflow._src.ops.math import arithmetic
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import maximum, sub
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.cumulative import cumsum
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import reduce_max
from tapeflow._src.util.errors import ShapeError

INDEX = dtypes.int64
# A size: a number, or an int64 scalar if it is not known while tracing.
Extent: TypeAlias = int | Tensor


def rank_of(x: Tensor, what: str = "values") -> int:
    if x.dims is None:
        raise ValueError(f"the rank of {what} must be known while tracing; use tf.ensure_shape")
    return len(x.dims)


def size_of(x: Tensor, axis: int = 0) -> Extent:
    if x.dims == ():
        raise ShapeError("a scalar has no axes")
    size = UNKNOWN if x.dims is None else x.dims[axis]
    return shape(x, INDEX)[axis] if size is UNKNOWN else size


def known(size: Extent) -> int | None:
    """A size as the static data of a composite tensor, in which it cannot stay symbolic."""
    return None if isinstance(size, Tensor) else operator.index(size)


def check_equal_sizes(a: Extent, b: Extent, what: str) -> None:
    """Checks now if both are known, and otherwise when the program runs."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        x, y = to_tensor(a, INDEX), to_tensor(b, INDEX)
        check(arithmetic.equal(x, y), f"{what} must be equal, but are ", x, " and ", y)
    else:
        merge(a, b, what)


def as_index(value: TensorLike, what: str) -> Tensor:
    """Integers of any dtype as int64."""
    x = to_tensor(value, hint=INDEX)
    if x.dims is None or 0 not in x.dims:  # An empty list has no dtype of its own.
        to_indices(x, what)
    return x if x.dtype is INDEX else arithmetic.cast(x, INDEX)


def as_extent(value: TensorLike, what: str = "a size") -> Extent:
    """An integer scalar, as a number if its value is known."""
    if type(value) is int or isinstance(value, SymbolicSize):
        return value
    x = as_index(value, what)
    if x.dims:
        raise ShapeError(f"{what} must be a scalar, not {x.type}")
    number = static_value(x)
    return x if number is None else int(number)


@op("*sizes")
def _vector(sizes: Sequence[Extent]) -> Tensor:
    return layout.concat([layout.reshape(to_tensor(n, INDEX), [1]) for n in sizes], 0)


def vector_of(sizes: Sequence[Extent]) -> Tensor:
    if any(isinstance(n, Tensor) for n in sizes):
        return _vector(sizes)
    return shape_vector(sizes)


@op(sizes=["sizes"])
def shape_vector(sizes: Sequence[IntLike]) -> Tensor:
    """Static sizes as a vector."""
    return layout.constant_of_sizes(to_shape(sizes), INDEX)


@op(sizes=["count"])
def positions(count: IntLike) -> Tensor:
    """0, 1, ..., count - 1."""
    return iota(to_shape([count])[0], INDEX)


@op("x")
def largest(x: Tensor) -> Tensor:
    """The largest of some sizes along the first axis, or 0 if there are none."""
    return maximum(reduce_max(x, [0]), 0)


@op("splits")
def starts_of(splits: Tensor) -> Tensor:
    return layout.narrow(splits, 0, 0, splits.dims[0] - 1)


@op("splits")
def limits_of(splits: Tensor) -> Tensor:
    return layout.narrow(splits, 0, 1, splits.dims[0] - 1)


@op("splits")
def lengths_of(splits: Tensor) -> Tensor:
    return sub(limits_of(splits), starts_of(splits))


@op("lengths")
def splits_of(lengths: Tensor) -> Tensor:
    return layout.pad(cumsum(lengths, 0), [lengths.dims[0] + 1], [1])


def total_of(splits: Tensor) -> Extent:
    """The number of items in all runs. Where it can, use a shape, which depends on no data."""
    return as_extent(splits[-1])


@op("ids", "amounts", sizes=["count"])
def tally(ids: Tensor, count: IntLike, amounts: Tensor | None = None) -> Tensor:
    """For each number below `count`, how often it is among `ids`, or the sum of its `amounts`."""
    each = layout.full(ids.dims, 1, INDEX) if amounts is None else cast(amounts, INDEX)
    return scatter(layout.full(to_shape([count]), 0, INDEX), ids, each, "add")


@op("splits", sizes=["total"])
def run_ids(splits: Tensor, total: IntLike) -> Tensor:
    """For each of the `total` items, the number of its run."""
    (count,) = to_shape([total])
    return cumsum(layout.narrow(tally(limits_of(splits), count + 1), 0, 0, count), 0)


@op("splits", "ids")
def offsets_in(splits: Tensor, ids: Tensor) -> Tensor:
    """For each item, its position in its run, given the `run_ids`."""
    return sub(iota(ids.dims[0], INDEX), gather(splits, ids))


@op("splits", "starts", sizes=["total"])
def laid_from(splits: Tensor, starts: Tensor, total: IntLike) -> Tensor:
    """For each item, its position if each run is moved to begin at its number in `starts`."""
    merge(splits.dims[0] - 1, starts.dims[0], "the numbers of rows")
    ids = run_ids(splits, total)
    return add(gather(starts, ids), offsets_in(splits, ids))


def end_to_end(parts: Sequence[Tensor]) -> Tensor:
    """Joins tensors along their first axis.

    Eagerly that goes two at a time, since each list of many sizes would need a program of its own.
    """
    if len(parts) <= 2 or current_trace():
        return concat(list(parts), 0)
    half = len(parts) // 2
    return concat([end_to_end(parts[:half]), end_to_end(parts[half:])], 0)


@op("table", "ids")
def take(table: Tensor, ids: Tensor) -> Tensor:
    """Rows of a table. Unlike that of `tf.gather`, its gradient is dense."""
    return gather(table, ids)


@op("x", "start", sizes=["count"])
def window(x: Tensor, start: Extent, count: IntLike) -> Tensor:
    """`count` rows from `start` on. Unlike a slice, one program serves all starts and counts."""
    return gather(x, add(positions(count), to_tensor(start, INDEX)))


@op("per_row", "rows")
def beside(per_row: Tensor, rows: Tensor) -> Tensor:
    """A vector with an element for each of `rows`, in a shape that broadcasts with them."""
    merge(per_row.dims[0], rows.dims[0], "the numbers of rows")
    return layout.insert_axes(per_row, range(1, len(rows.dims)))


@op("x", sizes=["sizes"])
def refolded(x: Tensor, start: int, stop: int, sizes: Sequence[IntLike] | None = None) -> Tensor:
    """`x` with `sizes` in place of its axes from `start` to `stop`, or else with one axis."""
    if len(x.dims) < stop:
        raise ShapeError(f"expected at least {stop} axes")
    if sizes is None:
        return layout.flatten_axes(x, start, stop)
    return layout.reshape(x, (*x.dims[:start], *to_shape(sizes), *x.dims[stop:]))
