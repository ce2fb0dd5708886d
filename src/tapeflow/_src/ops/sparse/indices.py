"""The coordinates of sparse entries: checking them, sorting them and finding equal ones.

Where the dense shape is an operand, nothing is multiplied by it, so it may be of any size.
"""

from __future__ import annotations

from collections.abc import Sequence

from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import merge, merge_dims, to_shape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.runs import INDEX
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    bitwise_and,
    bitwise_or,
    equal,
    less,
    less_equal,
    mul,
    not_equal,
    sub,
)
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.cumulative import cumsum, delay
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import reduce_max
from tapeflow._src.primitives.sorting import argsort
from tapeflow._src.util.errors import ShapeError


@op("indices", "values", "dense_shape")
def check_entries(indices: Tensor, values: Tensor, dense_shape: Tensor) -> Tensor:
    """Returns the indices, once the components are seen to agree and to be in range."""
    if (len(indices.dims), len(values.dims), len(dense_shape.dims)) != (2, 1, 1):
        raise ShapeError("the indices must be a matrix, and values and dense_shape vectors")
    merge_dims(indices.dims, (*values.dims, *dense_shape.dims))
    inside = bitwise_and(less_equal(0, indices), less(indices, dense_shape))
    check(inside, "a sparse index is out of range for shape ", dense_shape, ", among\n", indices)
    return indices


@op("indices")
def column(indices: Tensor, axis: int) -> Tensor:
    """The coordinate of each entry along one axis."""
    return layout.reshape(layout.narrow(indices, 1, axis, 1), indices.dims[:1])


@op("indices")
def columns(indices: Tensor, axes: Sequence[int | None]) -> Tensor:
    """The coordinates along some axes. None stands for a new axis of size 1."""
    count = indices.dims[0]
    parts = [
        layout.full((count, 1), 0, INDEX) if axis is None else layout.narrow(indices, 1, axis, 1)
        for axis in axes
    ]
    return layout.concat(parts, 1) if parts else layout.full((count, 0), 0, INDEX)


@op("*vectors")
def from_columns(vectors: Sequence[Tensor]) -> Tensor:
    return layout.concat([layout.insert_axes(x, [1]) for x in vectors], 1)


@op("indices", sizes=["dims"])
def flat_positions(indices: Tensor, dims: Sequence[IntLike]) -> Tensor:
    """Where each entry lies in the flattened dense tensor."""
    merge(indices.dims[1], len(dims), "the ranks")
    flat = layout.full(indices.dims[:1], 0, INDEX)
    for axis, size in enumerate(to_shape(dims)):
        flat = add(flat if axis == 0 else mul(flat, size), column(indices, axis))
    return flat


@op("indices")
def row_major_order(indices: Tensor) -> Tensor:
    """The permutation that sorts the entries. Those at one position keep their order."""
    order = iota(indices.dims[0], INDEX)
    for axis in reversed(range(indices.dims[1])):
        order = gather(order, argsort(gather(column(indices, axis), order)))
    return order


def _is_first(indices: Tensor) -> Tensor:
    return equal(iota(indices.dims[0], INDEX), 0)


@op("indices")
def groups(indices: Tensor) -> Tensor:
    """For each entry, the rank of its position among the distinct ones, in row-major order."""
    order = row_major_order(indices)
    ordered = gather(indices, order)
    differs = reduce_max(not_equal(ordered, delay(ordered, 0, 1, 0)), [1])
    ranks = sub(cumsum(cast(bitwise_or(_is_first(indices), differs), INDEX), 0), 1)
    return scatter(ranks, order, ranks, "set")


@op("indices", "ids", sizes=["count"])
def group_indices(indices: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    """The position of each of the `count` groups."""
    return scatter(layout.full(to_shape([count, indices.dims[1]]), 0, INDEX), ids, indices, "set")


def check_canonical(indices: Tensor) -> None:
    """Checks that the entries are in row-major order, and that no position comes twice."""
    before, later = delay(indices, 0, 1, 0), layout.full(indices.dims[:1], False, dtypes.bool)
    for axis in reversed(range(indices.dims[1])):
        a, b = column(before, axis), column(indices, axis)
        later = bitwise_or(less(a, b), bitwise_and(equal(a, b), later))
    problem = "a sparse index is repeated, or out of order, which tf.sparse.reorder mends, among\n"
    check(bitwise_or(_is_first(indices), later), problem, indices)
