"""Arithmetic on sparse tensors. Entries at one position count as their sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import merge_dims, to_axes, to_shape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import creation, runs, segments, shapes
from tapeflow._src.ops.array.runs import Extent, as_extent, check_equal_sizes, size_of
from tapeflow._src.ops.array.segments import unsorted_segment_sum
from tapeflow._src.ops.math import arithmetic
from tapeflow._src.ops.sparse.indices import (
    check_entries,
    columns,
    flat_positions,
    group_indices,
    groups,
)
from tapeflow._src.ops.sparse.rearrange import retain, static_axes
from tapeflow._src.ops.sparse.tensor import SparseTensor, assembled, to_sparse
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import equal
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import select
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError

_Combine = Callable[[Tensor, Tensor, IntLike], Tensor]
_group_count = op("ids")(segments.id_count)


def _distinct(indices: Tensor) -> tuple[Tensor, Tensor, Extent]:
    """The distinct positions in row-major order, that of each entry, and how many there are."""
    ids = groups(indices)
    count = as_extent(_group_count(ids))
    return group_indices(indices, ids, count), ids, count


def _union(a: SparseTensor, b: SparseTensor) -> tuple[SparseTensor, Tensor, Tensor]:
    """On the positions that either has: `a`, the values of `b`, and where both have an entry."""
    if a._rank != b._rank:
        raise ShapeError(f"the shapes {a.shape} and {b.shape} differ")
    for axis, pair in enumerate(zip(a._sizes(), b._sizes(), strict=True)):
        check_equal_sizes(*pair, f"the sizes of axis {axis}")
    indices, ids, count = _distinct(shapes.concat([a._checked_indices(), b._checked_indices()], 0))
    left, right, both = _spread(a.values, b.values, ids, count)
    return assembled(indices, left, a._sizes()), right, both


@op("a", "b", "ids", sizes=["count"])
def _spread(a: Tensor, b: Tensor, ids: Tensor, count: IntLike) -> tuple[Tensor, Tensor, Tensor]:
    own = layout.narrow(ids, 0, 0, a.dims[0]), layout.narrow(ids, 0, a.dims[0], b.dims[0])
    both = (runs.tally(own[0], count) > 0) & (runs.tally(own[1], count) > 0)
    return unsorted_segment_sum(a, own[0], count), unsorted_segment_sum(b, own[1], count), both


def add(
    a: SparseTensor | TensorLike, b: SparseTensor | TensorLike, threshold: TensorLike = 0
) -> Any:
    """Adds two tensors of one shape, of which at least one is sparse.

    Args:
        a: A SparseTensor, or a dense tensor.
        b: A SparseTensor, or a dense tensor. It does not broadcast.
        threshold: Where both have an entry, a sum whose magnitude is below this is left out.

    Returns:
        A SparseTensor in row-major order if both are sparse, and otherwise a dense tensor.

    Examples:
        >>> tf.sparse.add(tf.sparse.eye(2), tf.ones([2, 2])).numpy().tolist()
        [[2.0, 1.0], [1.0, 2.0]]
    """
    x, other = (a, b) if isinstance(a, SparseTensor) else (to_sparse(b, "a or b"), a)
    if not isinstance(other, SparseTensor):
        return _added(other, x.indices, x.values, x.dense_shape)
    left, right, both = _union(x, other)
    total = left.with_values(left.values + right)
    if isinstance(threshold, int | float) and threshold <= 0:
        return total
    limit = creation.to_scalar(threshold, "threshold", x.dtype.real_dtype)
    return retain(total, ~(both & (arithmetic.abs(total.values) < limit)))


@op("dense", "indices", "values", "dense_shape")
def _added(dense: TensorLike, indices: Tensor, values: Tensor, dense_shape: Tensor) -> Tensor:
    x = to_tensor(dense, values.dtype)
    merge_dims(dense_shape.dims, (len(x.dims),))
    own = runs.shape_vector(x.dims)
    check(equal(own, dense_shape), "the shapes ", own, " and ", dense_shape, " differ")
    check_entries(indices, values, dense_shape)
    return x + _scattered(indices, values, x.dims, unsorted_segment_sum)


@op("indices", "values", sizes=["sizes"])
def _scattered(
    indices: Tensor, values: Tensor, sizes: Sequence[IntLike], combine: _Combine
) -> Tensor:
    dims = to_shape(sizes)
    return layout.reshape(combine(values, flat_positions(indices, dims), math.prod(dims)), dims)


def maximum(sp_a: SparseTensor, sp_b: SparseTensor, name: str | None = None) -> SparseTensor:
    """Takes the larger of two sparse tensors at each position. A missing entry counts as 0.

    Args:
        sp_a: A SparseTensor.
        sp_b: A SparseTensor of the same shape and dtype.
        name: Ignored.

    Returns:
        A SparseTensor in row-major order, with an entry wherever either has one.
    """
    left, right, _ = _union(to_sparse(sp_a, "sp_a"), to_sparse(sp_b, "sp_b"))
    return left.with_values(arithmetic.maximum(left.values, right))


def minimum(sp_a: SparseTensor, sp_b: SparseTensor, name: str | None = None) -> SparseTensor:
    """Takes the smaller of two sparse tensors at each position. A missing entry counts as 0.

    Args:
        sp_a: A SparseTensor.
        sp_b: A SparseTensor of the same shape and dtype.
        name: Ignored.

    Returns:
        A SparseTensor in row-major order, with an entry wherever either has one.
    """
    left, right, _ = _union(to_sparse(sp_a, "sp_a"), to_sparse(sp_b, "sp_b"))
    return left.with_values(arithmetic.minimum(left.values, right))


def map_values(op: Callable[..., Any], *args: object, **kwargs: object) -> SparseTensor:
    """Applies a function to the values of sparse tensors. The zeros between them stay zeros.

    Args:
        op: A function that returns a vector with a value for each entry.
        *args: Its arguments. The sparse tensors in them, at any depth, must have the same indices
            and shape.
        **kwargs: Its keyword arguments, likewise.

    Returns:
        A SparseTensor with those indices.

    Examples:
        >>> tf.sparse.to_dense(tf.sparse.map_values(tf.add, tf.sparse.eye(2), 4)).numpy().tolist()
        [[5.0, 0.0], [0.0, 5.0]]
    """
    leaves, structure = nest.split((args, kwargs))
    first = next((x for x in leaves if isinstance(x, SparseTensor)), None)
    if first is None:
        raise ValueError("map_values needs a SparseTensor among its arguments")
    values = [first._entries_of(x) if isinstance(x, SparseTensor) else x for x in leaves]
    args, kwargs = structure.unflatten(values)
    return first.with_values(op(*args, **kwargs))


def _reduced(
    x: SparseTensor, axis: TensorLike | None, keepdims: bool, sparse: bool, combine: _Combine
) -> Tensor | SparseTensor:
    axes = to_axes(None if axis is None else static_axes(axis, "axis"), x._rank)
    kept = [None if i in axes else i for i in range(x._rank) if keepdims or i not in axes]
    indices, whole = columns(x._checked_indices(), kept), x._sizes()
    sizes = [1 if i is None else whole[i] for i in kept]
    if not sparse:
        return _scattered(indices, x.values, sizes, combine)
    distinct, ids, count = _distinct(indices)
    return assembled(distinct, combine(x.values, ids, count), sizes)


def reduce_sum(
    sp_input: SparseTensor,
    axis: TensorLike | None = None,
    keepdims: bool | None = None,
    output_is_sparse: bool = False,
    name: str | None = None,
) -> Any:
    """Sums the entries over some axes.

    Args:
        sp_input: A SparseTensor.
        axis: An axis, or a list of them. None stands for all.
        keepdims: Whether the reduced axes stay, with size 1.
        output_is_sparse: Whether to return a SparseTensor.
        name: Ignored.

    Returns:
        A dense tensor, or a SparseTensor in row-major order.

    Examples:
        >>> tf.sparse.reduce_sum(tf.sparse.from_dense([[1, 0, 2], [0, 0, 0]]), 1).numpy().tolist()
        [3, 0]
    """
    x = to_sparse(sp_input)
    return _reduced(x, axis, bool(keepdims), output_is_sparse, unsorted_segment_sum)


@op("values", "ids", sizes=["count"])
def _largest_or_zero(values: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    found = segments.unsorted_segment_max(values, ids, count)
    return select(equal(runs.tally(ids, count), 0), 0, found)


def reduce_max(
    sp_input: SparseTensor,
    axis: TensorLike | None = None,
    keepdims: bool | None = None,
    output_is_sparse: bool = False,
    name: str | None = None,
) -> Any:
    """Takes the largest entry over some axes, or 0 where there is none.

    The zeros between the entries do not count, and each entry at one position counts by itself.

    Args:
        sp_input: A SparseTensor.
        axis: An axis, or a list of them. None stands for all.
        keepdims: Whether the reduced axes stay, with size 1.
        output_is_sparse: Whether to return a SparseTensor.
        name: Ignored.

    Returns:
        A dense tensor, or a SparseTensor in row-major order.
    """
    return _reduced(to_sparse(sp_input), axis, bool(keepdims), output_is_sparse, _largest_or_zero)


def softmax(sp_input: SparseTensor, name: str | None = None) -> SparseTensor:
    """Takes the softmax of the entries along the last axis. The zeros between them do not count.

    Args:
        sp_input: A SparseTensor of floats, with at least two axes.
        name: Ignored.

    Returns:
        A SparseTensor with the same indices.
    """
    x = to_sparse(sp_input)
    if x._rank < 2:
        raise ShapeError(f"softmax needs at least two axes, but the shape is {x.shape}")
    ids = groups(columns(x._checked_indices(), list(range(x._rank - 1))))
    return x.with_values(segments.segment_softmax(x.values, ids, size_of(x.values)))
