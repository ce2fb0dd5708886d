"""Reducing nested rows. Each flat value is sent to a segment, and a segment op does the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import merge
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import runs, segments
from tapeflow._src.ops.array.runs import Extent, beside, take
from tapeflow._src.ops.math import arithmetic
from tapeflow._src.ops.math.factories import of_kind, widen
from tapeflow._src.ops.math.reductions import squared_magnitude
from tapeflow._src.ops.ragged.nested import Nested, Partition, expand_dims
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import div, equal, is_finite, less, maximum, sub
from tapeflow._src.primitives.elementwise import FLOATS, INEXACT, add, cast, select, stop_gradient
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.transcendental import exp, log, sqrt

# From rows, the segment of each and the number of segments to a row for each segment.
Combine: TypeAlias = Callable[[Tensor, Tensor, IntLike], Tensor]
_sum = segments.unsorted_segment_sum


class Segments(NamedTuple):
    """Where the items of one level go in the result."""

    ids: Tensor
    total: Extent
    partitions: tuple[Partition, ...]  # Those of the result, down to this level.

    def merging(self, x: Nested, level: int) -> Segments:
        """Goes down a level whose axis is reduced: all items of a row go where the row does."""
        return self._replace(ids=take(self.ids, x.row_ids(level)))

    def keeping(self, x: Nested, level: int) -> Segments:
        """Goes down a level whose axis stays: the rows of a segment are laid over each other."""
        old = x.partitions[level]
        if old.uniform is None:
            new = Partition.of_lengths(_longest(old.lengths, self.ids, self.total))
        else:
            new = Partition.even(self.total, old.uniform)
        ids = _overlaid(old.splits, new.splits, self.ids, x.items(level + 1))
        return Segments(ids, new.total, (*self.partitions, new))


@op("lengths", "ids", sizes=["count"])
def _longest(lengths: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    return maximum(segments.unsorted_segment_max(lengths, ids, count), 0)


@op("old", "new", "ids", sizes=["total"])
def _overlaid(old: Tensor, new: Tensor, ids: Tensor, total: IntLike) -> Tensor:
    """A row with a negative id is dropped, and so are its items."""
    merge(old.dims[0] - 1, ids.dims[0], "the numbers of rows and of segment ids")
    rows = runs.run_ids(old, total)
    owners = gather(ids, rows)
    places = add(gather(new, maximum(owners, 0)), runs.offsets_in(old, rows))
    return select(less(owners, 0), -1, places)


def _segments_for(x: Nested, axes: Collection[int]) -> Segments:
    """The segment of each slice of `flat`. At least one of the axes is partitioned, or is 0."""
    first = min(axes)
    if first == 0:
        found = Segments(runs.positions(x.items()) * 0, 1, ())
    else:
        found = Segments(x.row_ids(first - 1), x.items(first - 1), x.partitions[: first - 1])
    for level in range(first, x.depth):
        found = found.merging(x, level) if level + 1 in axes else found.keeping(x, level)
    return found


def reduce(x: Nested, axes: Sequence[int], keepdims: bool, combine: Combine) -> Nested:
    """Reduces sorted axes, of which the first is not a dense one of `flat`."""
    found = _segments_for(x, axes)
    inner = tuple(axis - x.depth for axis in axes if axis > x.depth)
    result = Nested(_combined(x.flat, found.ids, found.total, inner, combine), found.partitions)
    if axes[0] == 0:  # All went into one row.
        result = result.below() if result.partitions else Nested(result.flat[0])
    for axis in axes if keepdims else ():
        result = expand_dims(result, axis)
    return result


@op("flat", "ids", sizes=["count"])
def _combined(
    flat: Tensor, ids: Tensor, count: IntLike, inner: Sequence[int], combine: Combine
) -> Tensor:
    """The `inner` axes of `flat` are reduced too, as further rows of their segments."""
    kept = [axis for axis in range(1, len(flat.dims)) if axis not in inner]
    rows, rank = layout.permute(flat, [0, *inner, *kept]), 1 + len(inner)
    each = layout.broadcast(layout.insert_axes(ids, range(1, rank)), rows.dims[:rank])
    return combine(layout.flatten_axes(rows, 0, rank), layout.flatten_axes(each, 0, rank), count)


def by_segment(data: Nested, ids: Nested, count: Extent, combine: Combine) -> Nested:
    """An unsorted segment op. The ids have the shape of the leading axes of the data."""
    found = Segments(runs.as_index(ids.flat, "segment_ids"), count, ())
    for level in range(ids.depth, data.depth):
        found = found.keeping(data, level)
    return Nested(combine(data.flat, found.ids, found.total), found.partitions)


def as_float(x: Tensor) -> Tensor:
    """As in TensorFlow, the mean of ragged integers is what `/` gives."""
    return arithmetic.divide(x, 1) if x.dtype.is_integer else x


def _like(result: Tensor, rows: Tensor) -> Tensor:
    return cast(result, rows.dtype) if rows.dtype.is_floating else result


def mean(rows: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    totals = _sum(widen(rows), ids, count)
    return _like(div(totals, cast(beside(runs.tally(ids, count), totals), totals.dtype)), rows)


def _variance(wide: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    return mean(squared_magnitude(sub(wide, gather(mean(wide, ids, count), ids))), ids, count)


def variance(rows: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    return _like(_variance(widen(rows), ids, count), rows)


def std(rows: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    return _like(sqrt(_variance(widen(rows), ids, count)), rows)


def euclidean_norm(rows: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    squares = squared_magnitude(widen(of_kind(rows, INEXACT)))
    return cast(sqrt(_sum(squares, ids, count)), rows.dtype)


def any_true(rows: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    return less(0, _sum(cast(of_kind(rows, "b"), dtypes.int64), ids, count))


def all_true(rows: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    return ~any_true(~of_kind(rows, "b"), ids, count)


def logsumexp(rows: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    wide = widen(of_kind(rows, FLOATS))
    peaks = segments.unsorted_segment_max(stop_gradient(wide), ids, count)
    peaks = select(is_finite(peaks), peaks, 0)
    totals = _sum(exp(sub(wide, gather(peaks, ids))), ids, count)
    # The largest term is 1, so the bound only keeps the logarithm of no terms from a pole.
    return _like(select(equal(totals, 0), -math.inf, add(log(maximum(0.5, totals)), peaks)), rows)


def softmax(x: Nested, axis: int, logarithm: bool) -> Nested:
    found = _segments_for(x, [axis])
    return x.with_flat(segments.segment_softmax(x.flat, found.ids, found.total, logarithm))
