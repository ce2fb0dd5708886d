"""Picking from nested rows, by indices or by a mask."""

from __future__ import annotations

from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import to_axis
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import indexing, runs
from tapeflow._src.ops.array.masks import true_positions
from tapeflow._src.ops.array.runs import as_index, take
from tapeflow._src.ops.ragged import slicing
from tapeflow._src.ops.ragged.nested import (
    Nested,
    Partition,
    coordinates,
    expand_dims,
    shared_partitions,
    take_rows,
)
from tapeflow._src.ops.sparse.indices import column, from_columns
from tapeflow._src.primitives.arithmetic import bitwise_and, less, less_equal
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.indexing import gather as gather_primitive
from tapeflow._src.util.errors import DTypeError, ShapeError

_marked = op("mask")(true_positions)


def gather(params: Nested, indices: Nested, axis: int | None, batch_dims: int) -> Nested:
    batch = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    if not params.partitions and not batch and not axis:  # It needs no rank.
        return indices.with_flat(indexing.gather(params.flat, indices.flat))
    axis = to_axis(batch if axis is None else axis, params.rank)
    if not 0 <= batch <= min(axis, indices.rank):
        raise ShapeError(f"batch_dims is {batch_dims}, for axis {axis} and indices {indices.shape}")
    if not batch and not indices.partitions and axis > params.depth:
        dense = indexing.gather(params.flat, indices.flat, axis=axis - params.depth)
        return params.with_flat(dense)
    indices = indices.with_flat(as_index(indices.flat, "indices"))
    if axis == 0:
        return _rows_at(params, indices)
    params = params.deepened(axis)
    return _within_rows(params, _for_each_row(params, indices, axis, batch), axis - 1)


def _rows_at(params: Nested, indices: Nested) -> Nested:
    if indices.rank == 0:
        row = take_rows(params, indices.flat[None])
        return slicing.row(row, 0) if row.partitions else Nested(row.flat[0])
    indices = indices.deepened(indices.rank - 1)
    if not params.partitions:
        return indices.with_flat(indexing.gather(params.flat, indices.flat))
    return take_rows(params, indices.flat).under(*indices.partitions)


def _for_each_row(params: Nested, indices: Nested, axis: int, batch: int) -> Nested:
    """The indices for each item of the level above `axis`, which are those of its example."""
    if batch:
        indices = indices.deepened(batch - 1)
        shared_partitions([params, indices], batch - 1)
        indices = indices.below(batch - 1)
        runs.check_equal_sizes(params.items(batch - 1), indices.items(), "the batch sizes")
    else:
        indices = take_rows(expand_dims(indices, 0), runs.positions(params.items()) * 0)
    for level in range(max(batch - 1, 0), axis - 1):
        indices = take_rows(indices, params.row_ids(level))
    return indices


def _within_rows(params: Nested, indices: Nested, level: int) -> Nested:
    indices = indices.deepened(indices.rank - 1)
    places = _places(params.partitions[level].splits, coordinates(indices)[0], indices.flat)
    picked = take_rows(params.below(level + 1), places)
    return picked.under(*params.partitions[:level], *indices.partitions).shallowed(level)


@op("splits", "rows", "indices")
def _places(splits: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    """The position in the next level of item `indices[i]` of row `rows[i]`."""
    lengths = gather_primitive(runs.lengths_of(splits), rows)
    inside = bitwise_and(less_equal(0, indices), less(indices, lengths))
    check(inside, "the indices ", indices, " are not all within rows of the lengths ", lengths)
    return add(gather_primitive(splits, rows), indices)


def gather_nd(params: Nested, indices: Nested) -> Nested:
    """The last axis of `indices` is dense, and holds coordinates."""
    length = indices.shape[-1] if indices.rank else None
    if length is None or not 0 < length <= params.rank:
        raise ShapeError(f"indices of shape {indices.shape} are no coordinates in {params.shape}")
    if indices.rank == 1:
        return _rows_at(gather_nd(params, expand_dims(indices, 0)), Nested(as_index(0, "")))
    indices, params = indices.deepened(indices.rank - 2), params.deepened(length - 1)
    table = as_index(indices.shallowed(indices.rank - 2).flat, "indices")
    places = column(table, 0)
    for level in range(length - 1):
        places = _places(params.partitions[level].splits, places, column(table, level + 1))
    picked = take_rows(params.below(length - 1), places)
    return picked.under(*indices.partitions[: indices.rank - 2]).shallowed()


def boolean_mask(data: Nested, mask: Nested) -> Nested:
    """Drops items along the mask's last axis, and keeps all other axes."""
    if not mask.flat.dtype.is_bool:
        raise DTypeError(f"a mask must be bool, not {mask.flat.dtype.name}")
    if not 0 < mask.rank <= data.rank:
        raise ShapeError(f"a mask of shape {mask.shape} does not fit shape {data.shape}")
    level = mask.rank - 1
    data, mask = data.deepened(level), mask.deepened(level)
    outer = shared_partitions([data, mask], level)
    runs.check_equal_sizes(mask.items(level), data.items(level), "the sizes of mask and data")
    kept = take_rows(data.below(level), _marked(mask.flat))
    if not level:
        return kept
    lengths = runs.tally(mask.row_ids(level - 1), mask.items(level - 1), mask.flat)
    return kept.under(*outer[:-1], Partition.of_lengths(lengths))


def true_coordinates(x: Nested) -> Tensor:
    x = x.deepened(x.rank - 1)
    return take(from_columns(coordinates(x)), _marked(x.flat))
