"""Concatenating and stacking nested rows."""

from __future__ import annotations

from collections.abc import Sequence

from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import merge, to_axis
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import runs, shapes
from tapeflow._src.ops.ragged.nested import (
    Nested,
    Partition,
    expand_dims,
    shared_partitions,
    take_rows,
)
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.constants import iota
from tapeflow._src.util.errors import ShapeError


def _common_rank(parts: Sequence[Nested]) -> int:
    if len({x.rank for x in parts}) != 1:
        raise ShapeError(f"cannot join the shapes {', '.join(str(x.shape) for x in parts)}")
    return parts[0].rank


def concat(parts: Sequence[Nested], axis: int) -> Nested:
    axis, depth = to_axis(axis, _common_rank(parts)), max(x.depth for x in parts)
    parts = [x.deepened(depth) for x in parts]
    if axis == 0:
        return _end_to_end(parts)
    outer = shared_partitions(parts, min(axis - 1, depth))
    if axis > depth:
        return Nested(shapes.concat([x.flat for x in parts], axis - depth), outer)
    return _row_by_row([x.below(axis - 1) for x in parts]).under(*outer)


def _end_to_end(parts: Sequence[Nested]) -> Nested:
    partitions = []
    for level in zip(*(x.partitions for x in parts), strict=True):
        uniform = level[0].uniform if len({p.uniform for p in level}) == 1 else None
        lengths = runs.end_to_end([p.lengths for p in level])
        partitions.append(Partition.of_lengths(lengths, uniform))
    return Nested(runs.end_to_end([x.flat for x in parts]), tuple(partitions))


def _row_by_row(parts: Sequence[Nested]) -> Nested:
    order = _interleaving([x.partitions[0].splits for x in parts])
    rows = take_rows(_end_to_end(parts), order, permutes=True)
    lengths = [n for x in parts if (n := x.partitions[0].uniform) is not None]
    uniform = sum(lengths) if len(lengths) == len(parts) else None
    return rows.below().under(Partition(rows.partitions[0].splits[:: len(parts)], uniform))


@op("*splits")
def _interleaving(splits: Sequence[Tensor]) -> Tensor:
    """The order that takes the first row of each part, then the second of each, and so on."""
    count = splits[0].dims[0] - 1
    for other in splits:
        count = merge(count, other.dims[0] - 1, "the numbers of rows")
    table = layout.reshape(iota(len(splits) * count, runs.INDEX), (len(splits), count))
    return layout.flatten_axes(layout.permute(table, (1, 0)), 0, 2)


def stack(parts: Sequence[Nested], axis: int) -> Nested:
    """The parts may differ in the sizes of their first two axes, even if they are dense."""
    rank = _common_rank(parts)
    axis = to_axis(axis, rank + 1)
    alike = all(not x.partitions and x.shape.is_compatible_with(parts[0].shape) for x in parts)
    if alike and axis >= min(rank, max(rank - 1, 1)):
        return Nested(shapes.stack([x.flat for x in parts], axis))
    ragged = [_loosened(x.deepened(1)) if rank > 1 and not x.partitions else x for x in parts]
    grown = [expand_dims(x, axis).deepened(1) for x in ragged]
    return _loosened(concat(grown, axis)) if axis == 0 else concat(grown, axis)


def _loosened(x: Nested) -> Nested:
    """`x` with a ragged second axis, so that the result's type does not depend on the sizes."""
    return x.below().under(Partition(x.partitions[0].splits))
